"""The pages for contributors match the tree, and their kernel runs."""

import re
import tomllib

import numpy as np
import pytest

from convolt import codegen, runtime
from convolt.errors import ShapeError
from convolt.kernels.epilogue import mapped
from convolt.lower import registry
from convolt.plan import builder, values
from convolt.plan.store import WeightStore
from tests.docs.test_docs import ROOT, blocks
from tests.support.guarded import given

ARCHITECTURE, CONTRIBUTING = ROOT / "docs" / "architecture.md", ROOT / "CONTRIBUTING.md"


def quoted(text):
    return re.findall(r"`([^`\s]+)`", text)


def test_the_layers_are_those_that_lint_enforces():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    enforced = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    section = ARCHITECTURE.read_text("utf-8").split("## Layers")[1].split("##")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    listed = [" | ".join(re.sub(r"/|\.py", "", name) for name in quoted(cell)) for cell in cells]
    assert listed == enforced


@pytest.mark.parametrize("page", [ARCHITECTURE, CONTRIBUTING], ids=lambda page: page.stem)
def test_paths_exist(page):
    paths = [name for name in quoted(page.read_text("utf-8")) if name.endswith(("/", ".py"))]
    roots = ROOT, ROOT / "src" / "convolt"
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_example_lowering_runs_the_example_kernel(setup, rng, monkeypatch):
    monkeypatch.setattr(registry, "LOWERINGS", {})
    names = {"ShapeError": ShapeError, "lowering": registry.lowering}
    for module in (codegen, runtime, mapped, builder, values):
        names |= {name: value for name, value in vars(module).items() if name[0] != "_"}
    exec("\n".join(code for code in blocks(CONTRIBUTING, "python") if "double" in code), names)
    (lowering,) = registry.LOWERINGS["Double"]
    x = rng.standard_normal((3, setup.lanes() + 1), np.float32)
    b, out = builder.PlanBuilder(setup, WeightStore(setup), frozenset()), np.empty_like(x)
    lowering.lower(b, given(x)).written(mapped.Formula().then("Relu"), runtime.Tensor.wrap(out))
    runtime.run_once(*b.steps[0].calls)
    np.testing.assert_array_equal(out, np.maximum(2 * x, 0))

"""Models past the limits, and mutated models, must be refused cleanly."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import convolt
from tests.support.graphs import parsed

HUGE = "int64[2] s = {1000000, 1000000}"
DOUBLING = "".join(
    f'<domain: "f", opset_import: ["": 17, "f": 1]> F{n}(a) => (c) '
    f"{{ b = f.F{n + 1}(a)  c = f.F{n + 1}(b) }}"
    for n in range(30)
)
ENDLESS = '<domain: "f", opset_import: ["": 17, "f": 1]> F0(a) => (b) { b = f.F0(a) }'


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1] x) => (y) { y = f.F0(x) }" + DOUBLING, "number of nodes"),
        ("(float[1] x) => (y) { y = f.F0(x) }" + ENDLESS, "nesting"),
        (f"(float{[1] * 17} x) => (y) {{ y = Relu(x) }}", "rank"),
        (
            f"(float[1] x) => (y) <{HUGE}> {{ c = ConstantOfShape(s)  y = Add(x, c) }}",
            "folded constants",
        ),
        (f"(float[1] x) => (y) <{HUGE}> {{ e = Expand(x, s)  y = ReduceSum(e) }}", "memory limit"),
        (
            f"(float[N] x) => (y) <{HUGE}> "
            f"{{ n = Shape(x)  m = Mul(n, s)  y = ConstantOfShape(m) }}",
            "memory limit",
        ),
        (
            "(float[1] x) => (y) <int64[1] s = {10000000000}> { y = Resize(x, , , s) }",
            "memory limit",
        ),
        ("(float[1, 1, N] x) => (y) { y = MaxPool<kernel_shape = [2000000]>(x) }", "kernel"),
    ],
    ids=lambda value: value[-24:],
)
def test_past_a_limit(text, message):
    model = parsed(f"g {text}", '"": 17, "f": 1')
    with pytest.raises(convolt.LimitError, match=message):
        convolt.InferenceSession(model).run(None, {"x": np.ones(1, np.float32)})


def test_the_memory_limit_can_be_set(monkeypatch):
    monkeypatch.setenv("CONVOLT_MAX_MEMORY", "1000000")
    session = convolt.InferenceSession(parsed("g (float[N] x) => (y) { y = Relu(x) }"))
    assert session.run(None, {"x": np.ones(100_000, np.float32)})[0].all()
    with pytest.raises(convolt.LimitError, match="above the memory limit of 1,000,000"):
        session.run(None, {"x": np.ones(200_000, np.float32)})


def test_mutated_models():
    """For a long run, set CONVOLT_FUZZ_MODELS, or call the module with a range of seeds."""
    command = [
        sys.executable,
        "-m",
        "tests.support.fuzz",
        "0",
        os.environ.get("CONVOLT_FUZZ_MODELS", "500"),
    ]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]

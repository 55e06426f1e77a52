"""The README's and the manual's examples run, and what is generated from the source is current."""

import doctest
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

import convolt
from convolt.cli import main
from convolt.graph import nodes, rules
from tests.inference.conftest import replace  # noqa: F401 (a fixture)
from tests.support.graphs import Graph, parsed

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Examples with these need what a test run lacks, so only their syntax is checked.
NEEDS = ("cuda", "rapidocr", "ray.data")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line.startswith("convolt ")]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    """Put small stand-ins for the files that the examples name in the current folder."""
    monkeypatch.chdir(tmp_path)
    g = Graph()
    x = g.input(1, 3, 8, 8, dynamic=[2, 3])
    classifier = g.model(g.op("Flatten", g.op("GlobalAveragePool", x)))
    for name in ("model", "resnet50"):
        onnx.save(classifier, f"{name}.onnx")
    onnx.save(g.model(g.op("Relu", x)), "upscaler.onnx")
    answers = np.array([[[9, -1, -1, 4]]], np.float32), np.full((1, 1, 4), 0.5, np.float32)
    onnx.save(g.model(*(g.op("Identity", answer) for answer in answers)), "detector.onnx")
    Path("two_inputs.onnx").write_bytes(parsed("g (float[2] a, float[2] b) => (y) {y = Add(a, b)}"))
    Path("config.json").write_text(json.dumps({"id2label": dict(enumerate("abc"))}))
    Path("cases.json").write_text('[{"op": "conv2d", "x": [1, 2, 4, 4], "weight": [2, 2, 1, 1]}]')
    Path("photos").mkdir()
    for name in ("photo", "cat", "page", "photos/1"):
        Image.new("RGB", (8, 8), "red").save(f"{name}.png")
    for name in ("left", "right"):
        np.save(name, np.ones(2, np.float32))


def given_names(code):
    """Return what an example takes for granted."""
    x, weights = np.ones((1, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3), np.float32)
    names = {"convolt": convolt, "ir": ir, "folder": ".", "photo": np.ones((9, 9, 3), np.uint8)}
    names |= {"image": x, "x": x, "weights": weights, "bias": np.ones(4, np.float32)}
    names |= {"dy": np.ones((1, 4, 4, 4), np.float32)}
    if "Verdict" in code:
        names |= vars(nodes) | vars(rules) | {"Facts": sys.modules["convolt.graph.infer"].Facts}
    if "torch" in code:
        import torch

        class Model(torch.nn.Conv2d):
            def forward(self, x):
                return super().forward(x).cumsum(1)

        names |= {"torch": torch, "model": Model(3, 4, 1), "x": torch.from_numpy(x)}
    return names


@pytest.mark.usefixtures("replace")
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"), 1)
    ],
)
def test_python_examples(code):
    if code.startswith(">>>"):
        session = doctest.DocTestParser().get_doctest(code, given_names(code), "example", None, 0)
        assert doctest.DocTestRunner(verbose=False).run(session).failed == 0
        return
    program = compile(code, "example", "exec")
    if not any(word in code for word in NEEDS):
        exec(program, given_names(code))


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words[1:], id=" ".join(words[1:]))
        for words in dict.fromkeys(tuple(words) for page in PAGES for words in commands(page))
        if not set(words) & set(NEEDS)
    ],
)
def test_commands(words, monkeypatch):
    if words[0] in ("cache", "warm"):
        monkeypatch.setenv("CONVOLT_CACHE", "code")
    if words[0] == "warm":  # this process has the kernels already, and would write none
        subprocess.run([sys.executable, "-m", "convolt", *words], check=True)
        return
    briefly = ["--rounds", "1", "--seconds", "0"] if words[0] in ("bench", "tune") else []
    with pytest.raises(SystemExit) as stop:
        main([*words, *briefly])
    assert stop.value.code == 0


@pytest.mark.parametrize("page", PAGES, ids=[page.stem for page in PAGES])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_api_reference_is_current():
    maker = SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_api.py")))
    assert maker.PAGE.read_text("utf-8") == maker.reference(), "run `make docs`"


def test_the_chart_reads_the_benchmarks_tables(capsys):
    tables, chart = (
        SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / name)))
        for name in ("tables.py", "chart.py")
    )
    for threads, model in [(1, "unet"), (2, "unet"), (4, "another")]:
        tables.start(f"Milliseconds {tables.on_threads(threads)}", "model", "convolt", "speed-up")
        tables.row(model, "9.00", f"{threads}.50x")
        tables.row("**geometric mean**", "", "**0.75x**")
    assert chart.read_speedups(capsys.readouterr().out) == {
        "one thread": {"unet": 1.5, "geometric mean": 0.75},
        "2 threads": {"unet": 2.5, "geometric mean": 0.75},
    }

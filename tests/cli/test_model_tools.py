"""The commands that show, rewrite and prepare a model."""

import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import convolt
from convolt.testing import on_onnxruntime
from tests.support.graphs import Graph


def test_demo(convolt_says):
    text = convolt_says("demo")
    assert all(
        words in text for words in ("seeded", "OK: convolt matches", "winograd", "depthwise")
    )
    assert "known faults" not in text


def test_version(convolt_says):
    assert convolt_says("--version") == f"convolt {convolt.__version__}\n"


def test_profile_adds_up_each_algorithm(convolt_says):
    g = Graph()
    hidden = g.op("Relu", g.conv(g.input(1, 8, 4, 4), 8, 8, 1, 1))
    onnx.save(g.model(g.conv(hidden, 8, 8, 1, 1)), "two.onnx")
    steps, totals = convolt_says("profile two.onnx --runs 1").split("total by algorithm")
    times = re.findall(r"pointwise .*1x8x4x4 +([\d.]+)", steps)
    count, total = re.findall(r"pointwise +(\d+) +([\d.]+)", totals)[0]
    assert (int(count), float(total)) == (2, pytest.approx(sum(map(float, times)), abs=0.16))


def test_inspect(convolt_says):
    report = json.loads(convolt_says("inspect colour.onnx --json"))
    assert [(step["algorithm"], step["native"], step["flops"]) for step in report["steps"]] == [
        ("reduce", True, 288)
    ]
    assert "remove_identity x1" in convolt_says("inspect colour.onnx")


def awkward_model():
    """Return a shuffle, and a resize to the size of another input, under hostile names."""
    g = Graph()
    x = g.regroup(g.input(1, 4, 3, 3, dynamic=[0]), (0, 2, 2, 3, 3), (0, 2, 1, 3, 4), (0, 4, 3, 3))
    like = g.feed(g.random(1, 4, 6, 6), name="<b>like</b>", dynamic=[2, 3])
    y = g.op("Resize", x, "", "", g.op("Shape", like))
    g.nodes[-1].name = '"]; x -> y [label="&amp; \\N\x00\\'
    onnx.save(g.model(y), "awkward.onnx")
    return g, y


def test_optimize_writes_a_file_that_other_engines_run(convolt_says):
    g, y = awkward_model()
    assert "detect_channel_shuffle x1" in convolt_says("optimize awkward.onnx new.onnx")
    model = onnx.load("new.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == ["ChannelShuffle", "Shape", "Resize"]
    assert list(model.graph.input) == g.inputs
    np.testing.assert_array_equal(
        on_onnxruntime().run(model.SerializeToString(), g.feeds), g.by_onnxruntime(y)
    )
    assert "detect_channel_shuffle x1" in convolt_says("inspect new.onnx")
    assert "Rewrites: none" in convolt_says(
        "optimize awkward.onnx new.onnx --disable detect_channel_shuffle"
    )
    assert "no rewrite is named 'x'" in convolt_says(
        "optimize awkward.onnx new.onnx --disable x", status=1
    )


def test_plot_marks_edges_that_carry_only_a_shape(convolt_says, tmp_path):
    awkward_model()
    convolt_says("plot awkward.onnx -o after.dot")
    convolt_says("plot awkward.onnx -o before.dot --before")
    after, before = ((tmp_path / name).read_text() for name in ("after.dot", "before.dot"))
    assert ("ChannelShuffle" in after, "ChannelShuffle" in before) == (True, False)
    dashed = [
        line.split()[0]
        for line in after.splitlines()
        if line.split()[1:2] == ["->"] and "dashed" in line
    ]
    assert dashed == ["input1", "node1"]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")
def test_plot_shows_names_as_text(convolt_says):
    awkward_model()
    convolt_says("plot awkward.onnx -o graph.svg")
    texts = [
        element.text
        for element in ElementTree.parse("graph.svg").iter()
        if element.tag.endswith("text")
    ]
    assert "<b>like</b>" in texts
    assert '"]; x -> y [label="&amp; \\N\\x00\\' in texts


def test_warm_and_cache(convolt_says, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    g = Graph()
    onnx.save(g.model(g.op("LeakyRelu", g.input(3), alpha=0.123)), "new.onnx")
    assert " 0 kernels" in convolt_says("cache info")
    assert " 0 kernels" not in convolt_says("warm new.onnx")
    convolt_says("cache clear")
    assert " 0 kernels" in convolt_says("cache info")
    assert (tmp_path / "new.onnx").exists()


def test_profile(convolt_says, tmp_path):
    assert "reduce" in convolt_says("profile colour.onnx --trace trace.json --runs 3")
    (event,) = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (event["name"], event["ph"], event["ts"]) == ("reduce", "X", 0)
    assert event["dur"] > 0

"""`convolt verify`."""

import re

import numpy as np
import onnx

from tests.support.graphs import Graph


def test_verify(convolt_says, monkeypatch):
    assert "OK: convolt matches ONNX Runtime" in convolt_says("verify colour.onnx red.png")
    monkeypatch.setattr("convolt.cli.verify.is_installed", lambda module: False)
    assert "OK: convolt matches onnx.reference" in convolt_says("verify pair.onnx")
    monkeypatch.setattr("convolt.InferenceSession.run", lambda self, names, feeds: [feeds["x0"]])
    text = convolt_says("verify pair.onnx", status=1)
    assert "FAILED" in text
    assert "onnx.reference has known faults" in text


def test_verify_names_what_has_no_independent_oracle(convolt_says, monkeypatch):
    g = Graph()
    mel = g.op("MelWeightMatrix", *map(np.array, (4, 16, 8192, np.float32(0), np.float32(4000))))
    onnx.save(g.model(g.op("MatMul", g.input(2, 9), mel)), "mel.onnx")
    assert "OK: convolt matches ONNX Runtime" in convolt_says("verify mel.onnx")
    monkeypatch.setattr("convolt.cli.verify.is_installed", lambda module: False)
    text = convolt_says("verify mel.onnx")
    assert "no independent oracle for MelWeightMatrix node 'melweightmatrix0'" in text
    assert "OK" not in text


def test_the_fast_precision(convolt_says):
    g = Graph()
    x = g.conv(g.op("Relu", g.conv(g.input(1, 3, 8, 12), 128, 3, 1, 1)), 128, 128, 1, 1)
    onnx.save(g.model(g.op("Flatten", g.op("GlobalMaxPool", x))), "wide.onnx")
    text = convolt_says("verify wide.onnx red.png --precision fast")
    error = float(
        re.search(r"relative error is (\S+), and the speed-up", " ".join(text.split()))[1]
    )
    assert 1e-5 < error < 1e-3
    assert "top-1 1/1" in text
    assert "int16" in convolt_says("inspect wide.onnx --precision fast")
    assert "must be 'float32' or 'fast'" in convolt_says(
        "run wide.onnx red.png --precision half", 1
    )
    convolt_says("run wide.onnx red.png --out results")
    assert "other" in convolt_says("run wide.onnx red.png --out results --precision fast", 1)

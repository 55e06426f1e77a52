"""The fixture through which these tests run commands."""

import json

import onnx
import pytest
from PIL import Image

from convolt.cli import main
from tests.support.graphs import Graph

COLOURS = ["red [bold]", "green\x1b[2J", "blue"]


@pytest.fixture
def convolt_says(capsys, tmp_path, monkeypatch):
    """Run a command in a folder with a few models and images. Return all that it prints."""
    monkeypatch.chdir(tmp_path)
    g = Graph()
    x = g.op("Identity", g.input(1, 3, 8, 12))
    onnx.save(g.model(x), "same.onnx")
    model = g.model(g.op("Flatten", g.op("GlobalAveragePool", x)))
    onnx.helper.set_model_props(model, {"labels": json.dumps(COLOURS)})
    onnx.save(model, "colour.onnx")
    onnx.save(g.model(g.op("Sub", x, g.input(1, 3, 8, 12))), "pair.onnx")
    Image.new("RGB", (30, 20), (255, 0, 51)).save("red.png")

    def run(command, status=0):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed.out + printed.err

    return run

"""`convolt run` on detectors. Each model here returns a fixed answer, in one of the layouts."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.graphs import Graph

NAMES = "{0: 'cat', 1: 'dog'}"
YOLO5 = {"stride": "32", "names": NAMES}
YOLO8 = YOLO5 | {"task": "detect"}
# The models take 40x40 and the photo is 160 wide and 80 high. The dog fills its top right quarter.
DOG = {"class": 1, "label": "dog", "score": 0.9, "box": [80, 0, 160, 40]}
LETTERBOXED_DOG, STRETCHED_DOG, FRACTIONAL_DOG = [30, 15, 20, 10], [20, 0, 40, 20], [0.5, 0, 1, 0.5]
CENTRED_DOG = [0.75, 0.25, 0.5, 0.5]


def floats(*rows):
    return np.array([rows], np.float32)


def save_detector(outputs, metadata=None):
    g = Graph()
    g.input(1, 3, 40, 40)
    model = g.model(*(g.op("Identity", output) for output in outputs.values()))
    for node, declared, name in zip(model.graph.node, model.graph.output, outputs, strict=True):
        node.output[0] = declared.name = name
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, "detector.onnx")
    Image.new("RGB", (160, 80), "white").save("photo.png")
    Path("names.txt").write_text("cat\ndog\n")


def yolo8(*extras):
    """The dog, a worse duplicate of it, and anchors with nothing."""
    rows = [[30.5, 15, 20, 10, 0, 0.8], [*LETTERBOXED_DOG, 0.2, 0.9], *[[5, 5, 2, 2, 0.1, 0.3]] * 9]
    return {"y": floats(*([*row, *extras] for row in rows)).swapaxes(1, 2)}


def detr(*logits):
    return {"a": floats(*logits), "b": floats(CENTRED_DOG, [0.5] * 4, [0.5] * 4)}


LAYOUTS = {
    "yolo8": (yolo8(), YOLO8, ""),
    "yolo8 with masks": (yolo8(7.5, -3), YOLO8 | {"task": "segment"}, ""),
    "yolo8 without metadata": (yolo8(), {}, "--task detect --letterbox --labels names.txt"),
    "yolo5": (
        {"y": floats([*LETTERBOXED_DOG, 0.9375, 0.1, 0.96], *[[5, 5, 2, 2, 0.1, 0.9, 0]] * 9)},
        YOLO5,
        "",
    ),
    "final rows": ({"y": floats([20, 10, 40, 20, 0.9, 1], [0] * 6)}, YOLO8, ""),
    "ultralytics' detr": (
        {"y": floats([*CENTRED_DOG, 0.9, 1], [0] * 6)},
        YOLO8 | {"head": "RTDETRDecoder"},
        "",
    ),
    "detr": (detr(np.log([1, 18, 1]), [0, 0, 9], [1, 0, 7]), {}, "--labels names.txt"),
    "rt-detr": (detr([1, np.log(9)], [-4, -3], [-5, -1]), {}, "--labels names.txt"),
    "torchvision": (
        {"a": floats([1, 1, 3, 3], STRETCHED_DOG)[0], "b": np.arange(2), "c": floats(0.2, 0.9)[0]},
        {"labels": NAMES},
        "",
    ),
    "fractions": (
        {"a": np.array([[1]]), "b": floats(FRACTIONAL_DOG), "c": floats(0.9)},
        {"labels": NAMES},
        "",
    ),
    "mmdeploy": ({"a": floats([*STRETCHED_DOG, 0.9]), "b": np.array([[1]])}, {"labels": NAMES}, ""),
    "tensorflow": (
        {
            "detection_boxes": floats([0, 0.5, 0.5, 1]),
            "detection_classes": floats(1),
            "detection_scores": floats(0.9),
        },
        {"labels": NAMES},
        "",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_are_in_the_photos_pixels(convolt_says, layout):
    outputs, metadata, options = LAYOUTS[layout]
    save_detector(outputs, metadata)
    text = convolt_says(f"run detector.onnx photo.png --out boxes.json {options}")
    assert json.loads(Path("boxes.json").read_text()) == [DOG]
    assert text.splitlines()[-2].split() == ["1", "dog", "90.0%", "80", "0", "160", "40"]


def test_boxes_are_drawn_on_the_photo(convolt_says):
    save_detector(yolo8(), YOLO8)
    text = convolt_says("run detector.onnx photo.png --out boxes.png")
    assert "letterboxed, RGB, channels first, pixels in 0..1, mean 0, 0, 0, std 1, 1, 1" in text
    with Image.open("boxes.png") as picture:
        is_drawn = (np.asarray(picture) < 255).any(axis=2)
    assert is_drawn.shape == (80, 160)
    assert is_drawn[:41, 80].all()
    assert is_drawn[40, 80:].all()
    assert not is_drawn[41:].any()
    assert not is_drawn[:, :80].any()


def test_the_threshold_chooses_boxes(convolt_says):
    save_detector(yolo8(), YOLO8)
    assert convolt_says("run detector.onnx photo.png --threshold 0.25").count("dog") == 2
    assert "No box" in convolt_says("run detector.onnx photo.png --threshold 0.95 --out y.json")
    assert json.loads(Path("y.json").read_text()) == []


def test_a_folder_of_boxes_keeps_to_one_threshold(convolt_says):
    save_detector(yolo8(), YOLO8)
    command = "run detector.onnx photo.png --out found --boxes"
    convolt_says(command)
    assert json.loads(Path("found/photo.png.json").read_text()) == [DOG]
    assert "1 already there" in convolt_says(command)
    assert "other options" in convolt_says(f"{command} --threshold 0.1", status=1)


@pytest.mark.parametrize(
    ("outputs", "metadata", "options", "message"),
    [
        (yolo8(), {}, "--out y.png", "give --task detect"),
        (yolo8(), {}, "--out y.json", "needs --task detect"),
        (yolo8(7.5, -3), {}, "--task detect", "no known layout"),
        (yolo8(0.5), YOLO8 | {"task": "obb"}, "--out y.json", "no known layout"),
        (detr([0, 1], [1, 0], [0.5, 0.5]), {}, "--out y.json", "no known layout"),
        (
            detr(*[[0, 0, 0, 9]] * 3),
            {},
            "--labels names.txt",
            "has 2 names, but the model scores 3",
        ),
    ],
)
def test_nothing_is_guessed(convolt_says, outputs, metadata, options, message):
    save_detector(outputs, metadata)
    assert message in convolt_says(f"run detector.onnx photo.png {options}", status=1)

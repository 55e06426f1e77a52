"""`convolt run`: labels, results and errors."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.graphs import Graph, parsed


def test_run_names_classes_and_says_what_it_used(convolt_says):
    text = convolt_says("run colour.onnx red.png")
    assert "size 8x12" in text
    assert "mean 0.485, 0.456, 0.406" in text
    assert text.index("red [bold]") < text.index("blue") < text.index(r"green\x1b[2J")


@pytest.mark.parametrize(
    "content",
    [
        b"rot\ngr\xc3\xbcn\nblau",
        b"\xef\xbb\xbfrot \r\ngr\xc3\xbcn\r\n\r\nblau\r\n\r\n",
        b'{"2": "blau", "0": "rot", "1": "gr\\u00fcn"}',
        b'{"hidden_size": 8, "id2label": {"2": "blau", "0": "rot", "1": "gr\\u00fcn"}}',
        b"{0: 'rot',\n 1: 'gr\xc3\xbcn',\n 2: 'blau'}",
    ],
)
def test_label_files(convolt_says, tmp_path, content):
    (tmp_path / "names").write_bytes(content)
    rows = convolt_says("run colour.onnx red.png --labels names").splitlines()[-3:]
    assert [row.split()[1] for row in rows] == ["rot", "blau", "grün"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("names.txt", '["rot",\n"grün"\n"blau"]', "line 3: Expecting ','"),
        ("names.json", "rot\ngrün\nblau", "line 1"),
        ("config.json", '{"hidden_size": 8}', "there is no 'id2label'"),
        ("names.txt", '[{"id": 1, "name": "rot"}]', 'class 0 has {"id": 1'),
        ("names.json", '["rot", null, "blau"]', "class 1 has null"),
        ("names.txt", "\n", "holds no names"),
    ],
)
def test_bad_label_files(convolt_says, name, content, message):
    Path(name).write_text(content, encoding="utf-8")
    assert message in convolt_says(f"run colour.onnx red.png --labels {name}", status=1)


def test_names_may_start_with_a_bracket(convolt_says):
    Path("names").write_text("[PAD]\n{\n]")
    assert "[PAD]" in convolt_says("run colour.onnx red.png --labels names")


@pytest.mark.parametrize("options", ["", "--bgr --mean 0.1,0.2,0.3 --std 0.5", "--letterbox"])
def test_an_image_is_saved_in_its_colours(convolt_says, options):
    Image.new("RGB", (24, 8), (200, 100, 7)).save("wide.png")
    convolt_says(f"run same.onnx wide.png --task image --out y.png {options}")
    with Image.open("y.png") as saved:
        height = 4 if "letterbox" in options else 8
        assert np.asarray(saved).tolist() == [[[200, 100, 7]] * 12] * height


def test_three_channels_need_a_task_or_three_labels(convolt_says):
    command = "run same.onnx red.png --out y.png"
    assert "give --task image or segment" in convolt_says(command, status=1)
    Path("names").write_text("a\nb\nc")
    convolt_says(f"{command} --labels names")
    with Image.open("y.png") as saved:
        assert saved.mode == "P"


def test_letterbox_and_bgr(convolt_says):
    Image.new("RGB", (24, 8), (255, 0, 51)).save("wide.png")
    convolt_says("run same.onnx wide.png --letterbox --bgr --mean 0,0,1 --std 1 --out y.npy")
    grey, red = 114 / 255 - np.array([0, 0, 1]), [0.2, 0, 0]
    expected = [grey] * 2 + [red] * 4 + [grey] * 2
    np.testing.assert_allclose(np.load("y.npy")[0, :, :, 0].T, expected, atol=1e-6)


@pytest.mark.parametrize("command", ["verify", "profile --runs 1", "bench --rounds 1 --seconds 0"])
def test_every_command_takes_the_options_for_images(convolt_says, command):
    options = "--size 8x12 --mean 0.5 --std 2 --letterbox --bgr"
    options += " --engine convolt" * command.startswith("bench")
    text = convolt_says(f"{command} colour.onnx red.png {options}")
    assert "letterboxed, BGR, channels first, pixels in 0..1, mean 0.5, std 2" in text


def test_a_free_size_is_said_in_words(convolt_says):
    Path("free.onnx").write_bytes(parsed("g (float[1, 3, h, w] x) => (y) { y = Identity(x) }"))
    assert "'x': each image's own size, RGB" in convolt_says("run free.onnx red.png")


def test_run_saves_arrays(convolt_says):
    convolt_says("run same.onnx red.png --mean 0.5 --std 0.5,1,0.1 --out y.npy")
    np.testing.assert_allclose(np.load("y.npy")[0, :, 3, 3], [1, -0.5, -3], rtol=1e-6)
    np.savez("both.npz", x1=np.load("y.npy"), x0=3 * np.load("y.npy"))
    convolt_says("run pair.onnx both.npz --out z.npz")
    np.testing.assert_allclose(np.load("z.npz")["sub3"], 2 * np.load("y.npy"), rtol=1e-6)
    assert "max 0" in convolt_says("run pair.onnx y.npy y.npy")


def test_run_draws_a_segmentation(convolt_says):
    picture = Image.new("RGB", (12, 8), "lime")
    picture.paste("blue", (0, 0, 6, 8))
    picture.save("halves.png")
    convolt_says("run same.onnx halves.png --task segment --out classes.png")
    with Image.open("classes.png") as saved:
        assert np.asarray(saved).tolist() == [[2] * 6 + [1] * 6] * 8


@pytest.mark.parametrize("size", [(8, 12), (16, 8)])
@pytest.mark.parametrize("perm", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_picture_of_many_classes(convolt_says, size, perm):
    g, weights = Graph(), np.zeros((300, 3, 1, 1), np.float32)
    weights[299] = 1
    scores = g.op("Transpose", g.op("Conv", g.input(1, 3, *size), weights), perm=perm)
    onnx.save(g.model(scores), "many.onnx")
    convolt_says("run many.onnx red.png --mean 0 --std 1 --out classes.png")
    with Image.open("classes.png") as saved:
        assert np.asarray(saved).tolist() == np.full(size, 299).tolist()


@pytest.mark.parametrize("number", [-1, 65536])
def test_a_class_that_no_picture_holds(convolt_says, number):
    Path("pass.onnx").write_bytes(parsed("g (int64[1, 2, 2] x) => (y) { y = Identity(x) }"))
    np.save("x.npy", np.full((1, 2, 2), number))
    assert f"got {number} to" in convolt_says("run pass.onnx x.npy --out y.png", status=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.onnx red.png", "cannot read absent.onnx"),
        ("run red.png red.png", "not an ONNX"),
        ("run same.onnx absent.png", "cannot read absent.png"),
        ("run same.onnx absent.npy", "absent.npy: No such file"),
        ("run same.onnx same.onnx", "as an image"),
        ("run same.onnx red.png --size 9", "9x9 does not fit"),
        ("run same.onnx red.png --size big", "--size must be"),
        ("run same.onnx red.png --std 0", "std must not be 0"),
        ("run same.onnx red.png --mean 1,2", "mean must be 1 or 3"),
        ("run same.onnx red.png --out red.png", "overwrite an input"),
        ("run same.onnx red.png --out y.csv", "--out must be"),
        ("run same.onnx red.png red.png --out y.npy", "give --out a folder"),
        ("run colour.onnx red.png --labels red.png", "not UTF-8"),
        ("profile same.onnx --bgr", "need some files"),
        ("run pair.onnx red.png", "one file for each"),
        ("verify same.onnx --shape q=1,2", "matches none"),
    ],
)
def test_errors_are_one_line(convolt_says, command, message):
    (line,) = [
        line
        for line in convolt_says(command, status=1).splitlines()
        if not line.startswith("Images for")
    ]
    assert line.startswith("error: ")
    assert message in line


def test_a_failed_save_keeps_the_old_file(convolt_says, tmp_path):
    (tmp_path / "old.png").write_bytes(b"precious")
    assert "a picture needs" in convolt_says("run colour.onnx red.png --out old.png", status=1)
    assert (tmp_path / "old.png").read_bytes() == b"precious"
    assert not list(tmp_path.glob(".*"))

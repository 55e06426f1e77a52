import copy
import hashlib
import json
import os
import random
import shutil
import struct
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image

from convolt.cli import main
from convolt.testing import on_onnxruntime
from tests.support.graphs import Graph, parsed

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


def test_demo(convolt_says):
    text = convolt_says("demo")
    assert all(words in text for words in ("seeded", "OK: convolt matches", "winograd", "resize"))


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
    ],
)
def test_label_files(convolt_says, tmp_path, content):
    (tmp_path / "names").write_bytes(content)
    rows = convolt_says("run colour.onnx red.png --labels names").splitlines()[-3:]
    assert [row.split()[1] for row in rows] == ["rot", "blau", "grün"]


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
    convolt_says("run same.onnx halves.png --out classes.png")
    with Image.open("classes.png") as saved:
        assert np.asarray(saved).tolist() == [[2] * 6 + [1] * 6] * 8


def grey_as(mode):
    if mode == "I;16":
        return Image.fromarray(np.full((8, 12), 102 * 257, np.uint16))
    return Image.new("RGB", (12, 8), (102,) * 3).convert(mode)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_kinds_of_image(convolt_says, mode):
    grey_as(mode).save("grey.tiff")
    convolt_says("run same.onnx grey.tiff --mean 0 --std 1 --out y.npy")
    np.testing.assert_allclose(np.load("y.npy"), 0.4, rtol=1e-6)


def test_exif_rotation_and_transparency(convolt_says):
    picture, exif = Image.new("RGBA", (8, 12), (0, 0, 0, 0)), Image.Exif()
    picture.putpixel((0, 0), (0, 0, 0, 255))
    exif[0x0112] = 6  # turn clockwise to view
    picture.save("turned.png", exif=exif)
    convolt_says("run same.onnx turned.png --mean 0 --std 1 --out y.npy")
    assert np.argwhere(np.load("y.npy")[0, 0] < 1).tolist() == [[0, 11]]


def test_a_folder_resumes_and_passes_over_bad_files(convolt_says, tmp_path):
    (tmp_path / "in" / "deep").mkdir(parents=True)
    for name in ("a.png", "deep/a.png", "a.jpg"):
        grey_as("RGB").save(tmp_path / "in" / name)
    (tmp_path / "in" / "broken.png").write_bytes(b"junk")
    text = convolt_says("run same.onnx in --out out", status=1)
    assert "skipped in/broken.png" in text
    assert "3 saved in out, 0 already there, 1 failed" in text
    (tmp_path / "in" / "broken.png").unlink()
    (tmp_path / "out" / "deep" / "a.png.npz").unlink()
    assert "1 saved in out, 2 already there, 0 failed" in convolt_says("run same.onnx in --out out")
    assert "another model" in convolt_says("run colour.onnx in --out out", status=1)


@pytest.mark.parametrize(("maximum", "level"), [(65535, 26214), (1000, 400)])
def test_a_deep_pgm(convolt_says, maximum, level):
    Path("grey.pgm").write_bytes(b"P5 12 8 %d\n" % maximum + struct.pack(">H", level) * 96)
    convolt_says("run same.onnx grey.pgm --mean 0 --std 1 --out y.npy")
    np.testing.assert_allclose(np.load("y.npy"), 0.4, rtol=1e-6)


def test_deep_grey_with_transparency(convolt_says):
    grey_as("I;16").save("grey.png", transparency=102 * 257)
    convolt_says("run same.onnx grey.png --mean 0 --std 1 --out y.npy")
    np.testing.assert_allclose(np.load("y.npy"), 1)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize("is_turned", [False, True])
def test_damaged_exif(convolt_says, suffix, is_turned):
    # An orientation, and a resolution that holds text.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 3, 0x11A, 2, 4, b"abc", 0)
    exif = b"Exif\0\0" + (b"II*\0\x08\0\0\0" + tags if is_turned else b"no header")
    picture = Image.new("L", (12, 8))
    picture.paste(255, (0, 0, 6, 8))
    picture.save(f"half.{suffix}", exif=exif)
    convolt_says(f"run same.onnx half.{suffix} --mean 0 --std 1 --out y.npy")
    assert np.load("y.npy")[0, 0, 4, [0, -1]].round().tolist() == [not is_turned, is_turned]


@pytest.mark.parametrize("suffix", ["tiff", "gif", "png", "webp"])
def test_later_pages_are_mentioned(convolt_says, suffix):
    first, *rest = (Image.new("RGB", (12, 8), colour) for colour in ("red", "lime", "blue"))
    first.save(f"book.{suffix}", save_all=True, append_images=rest)
    text = convolt_says(f"run same.onnx book.{suffix} --out y.npy")
    assert f"warning: book.{suffix} has 3 pages or frames; only the first is used" in text
    assert np.load("y.npy")[0, :, 0, 0].argmax() == 0
    assert "warning" not in convolt_says("run same.onnx red.png")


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


def paint(path, colour, date=1000):
    Path(path).parent.mkdir(exist_ok=True)
    Image.new("RGB", (12, 8), colour).save(path)
    os.utime(path, (date, date))


def colour_in(path):
    with np.load(path) as arrays:
        return ("red", "lime", "blue")[next(iter(arrays.values())).argmax()]


@pytest.mark.parametrize("date", [1000, 2**32])
def test_a_second_folder_is_not_taken_for_the_first(convolt_says, date):
    paint("monday/1.bmp", "red")
    paint("tuesday/1.bmp", "blue", date)
    convolt_says("run colour.onnx monday --out o")
    text = convolt_says("run colour.onnx tuesday --out o", status=1)
    assert "o/1.bmp.npz is the result of another file, ../monday/1.bmp" in text
    assert colour_in("o/1.bmp.npz") == "red"
    Path("monday").rename("archive")
    assert "0 saved in o, 1 already there" in convolt_says("run colour.onnx archive --out o")


def test_a_changed_file_of_the_same_size_and_date_is_redone(convolt_says):
    for colour in ("red", "blue"):
        paint("in/1.bmp", colour)
        text = convolt_says("run colour.onnx in --out o")
        assert colour_in("o/1.bmp.npz") == colour
        with Path("o/.convolt-sources.jsonl").open("a") as journal:
            journal.write('\n{"torn')
    assert "replaced o/1.bmp.npz, because in/1.bmp has changed" in text


def test_other_external_weights_are_another_model(convolt_says):
    g = Graph()
    model = g.model(g.conv(g.input(1, 3, 8, 12), 2, 3, 1, 1))
    onnx.save(model, "split.onnx", save_as_external_data=True, location="w", size_threshold=0)
    convolt_says("run split.onnx red.png --out o")
    Path("w").write_bytes(bytes(Path("w").stat().st_size))
    assert "another model" in convolt_says("run split.onnx red.png --out o", status=1)


def folder_of_the_first_release(model):
    """Write the record as convolt 0.1 did. It kept nothing else but the results."""
    digest = hashlib.sha256(Path(model).read_bytes()).hexdigest()
    Path("o").mkdir()
    Path("o/.convolt-run.json").write_text(
        f'{{"model": "{digest}", "size": null, "mean": "0", "std": "1"}}'
    )
    return f"run {model} in --out o --mean 0 --std 1"


def test_a_folder_of_the_first_release_resumes(convolt_says, monkeypatch):
    command = folder_of_the_first_release("colour.onnx")
    paint("in/1.bmp", "red")
    paint("in/2.bmp", "blue")
    np.savez("o/1.bmp.npz", flatten2=np.float32([[1 - 1e-6, 0, 0]]))
    before = Path("o/1.bmp.npz").read_bytes()
    assert "1 saved in o, 1 already there, 0 failed" in convolt_says(command)
    assert Path("o/1.bmp.npz").read_bytes() == before
    monkeypatch.setattr("convolt.InferenceSession.run", None)
    assert "0 saved in o, 2 already there, 0 failed" in convolt_says(command)


def test_pictures_of_the_first_release_resume(convolt_says):
    command = folder_of_the_first_release("same.onnx")
    for name, colour in (("1", "lime"), ("2", "blue")):
        paint(f"in/{name}.bmp", colour)
        Image.new("P", (12, 8), 1).save(f"o/{name}.bmp.png", bits=8)
    assert "0 saved in o, 1 already there, 1 failed" in convolt_says(f"{command} --pictures", 1)


def test_a_result_of_unknown_origin_is_never_lost(convolt_says):
    command = folder_of_the_first_release("colour.onnx")
    np.savez("o/1.bmp.npz", flatten2=np.float32([[1, 0, 0]]))
    paint("in/1.bmp", "blue")
    assert "is the result of something else" in convolt_says(command, status=1)
    paint("in/1.bmp", "blue", date=2**32)
    assert "is kept as o/1.bmp.npz.old" in convolt_says(command)
    assert (colour_in("o/1.bmp.npz"), colour_in("o/1.bmp.npz.old")) == ("blue", "red")


def damaged_archive():
    np.savez_compressed("in/0.npz", x0=np.random.default_rng(0).random((1, 3, 8, 12), np.float32))
    data = Path("in/0.npz").read_bytes()
    Path("in/0.npz").write_bytes(data[:56] + b"\xff" * 10 + data[66:])


def array_with_header(text):
    Path("in/0.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text)


BAD_FILES = {
    "archive": damaged_archive,
    "header": lambda: array_with_header(b"{'descr': (\n"),
    "huge": lambda: array_with_header(
        b"{'descr': '<f4', 'fortran_order': False, 'shape': (%d,)}" % 2**58
    ),
    "link": lambda: Path("in/0.png").symlink_to("absent"),
    "long name": lambda: paint(f"in/{'0' * 250}.png", "red"),
    "folder in the way": lambda: (
        paint("in/0.png", "red"),
        Path("o/0.png.npz").mkdir(parents=True),
    ),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_no_file_ends_a_folder_run(convolt_says, kind):
    paint("in/1.png", "blue")
    BAD_FILES[kind]()
    text = convolt_says("run colour.onnx in --out o", status=1)
    assert "skipped in/0" in text
    assert "1 saved in o, 0 already there, 1 failed" in text


def test_a_bad_file_does_not_end_a_run_that_only_prints(convolt_says):
    paint("in/1.png", "blue")
    damaged_archive()
    assert "in/1.png: [1, 3, 8, 12]" in convolt_says("run colour.onnx in", status=1)


def test_a_full_disk_ends_a_folder_run(convolt_says, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", fail)
    assert "error: o/red.png.npz: No space" in convolt_says("run colour.onnx red.png --out o", 1)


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


def test_verify(convolt_says, monkeypatch):
    assert "OK: convolt matches ONNX Runtime" in convolt_says("verify colour.onnx red.png")
    monkeypatch.setattr("convolt.cli.verify.is_installed", lambda module: False)
    assert "OK: convolt matches onnx.reference" in convolt_says("verify pair.onnx")
    monkeypatch.setattr("convolt.InferenceSession.run", lambda self, names, feeds: [feeds["x0"]])
    assert "FAILED" in convolt_says("verify pair.onnx", status=1)


def test_verify_names_what_has_no_independent_oracle(convolt_says, monkeypatch):
    g = Graph()
    mel = g.op("MelWeightMatrix", *map(np.array, (4, 16, 8192, np.float32(0), np.float32(4000))))
    onnx.save(g.model(g.op("MatMul", g.input(2, 9), mel)), "mel.onnx")
    assert "OK: convolt matches ONNX Runtime" in convolt_says("verify mel.onnx")
    monkeypatch.setattr("convolt.cli.verify.is_installed", lambda module: False)
    text = convolt_says("verify mel.onnx")
    assert "no independent oracle for MelWeightMatrix node 'melweightmatrix0'" in text
    assert "onnx.reference has known faults" in text
    assert "OK" not in text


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


QUICK = "--rounds 1 --seconds 0"
CASES = [
    {"op": "interp_bilinear", "x": [-1, 3, 9, 9], "size": [5, 20], "scale_factor": 2},
    {"op": "interp_nearest", "x": [1, 4, 4, 3], "scale_factor": 2, "data_format": "NHWC"},
    {"op": "interp_bicubic", "x": [1, 3, 9, 9], "size": 12, "align_corners": True},
    {"op": "conv2d", "x": [1, 9, 9, 4], "weight": [6, 2, 3, 3], "groups": 2, "data_format": "NHWC"},
    {"op": "conv3d", "x": [1, 2, 4, 5, 5], "weight": [3, 2, 2, 2, 2], "stride": 2},
    {
        "op": "conv2d_transpose",
        "x": [1, 4, 5, 5],
        "weight": [4, 3, 3, 3],
        "stride": 2,
        "output_padding": 1,
    },
    {"op": "unfold", "x": [1, 6, 6, 2], "kernel_sizes": 3, "paddings": 1, "data_format": "NHWC"},
    {"op": "unfold_fractal", "x": [1, 2, 6, 6, 16], "kernel_sizes": 3, "dtype": "float16"},
    {"op": "channel_shuffle", "x": [1, 6, 4, 4], "groups": 2},
]


def records(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def paddle_case(shape="[-1L, 3L, 9L, 9L]", size="(4L, 5L)"):
    info = {"x": {"dtype": "float32", "shape": shape, "type": "Variable"}, "size": {"value": size}}
    info |= {"align_corners": {"value": "True"}, "scale_factor": {"value": "None"}}
    return {"op": "interp_bilinear", "param_info": info}


@pytest.mark.parametrize("backward", ["", "--backward"])
def test_bench_every_operator(convolt_says, tmp_path, backward):
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    found = records(convolt_says(f"bench cases.json --json --unknown-dim 2 {QUICK} {backward}"))
    assert all(record["consistent"] and record["ms"] > 0 for record in found)
    assert [r["case"] for r in found if r["engine"] == "convolt"] == list(range(len(CASES)))
    assert [r["case"] for r in found if r["engine"] == "torch"] == [0, 1, 2, 3, 4, 5, 6, 8]
    assert any(record["engine"] == "onnxruntime" for record in found) != bool(backward)
    assert found[0]["bytes"] == 4 * 6 * (81 + 100) * (2 if backward else 1)


def test_bench_reports_bad_cases_and_runs_the_others(convolt_says, tmp_path):
    cases = [
        paddle_case("[-1L, 3L"),
        paddle_case(),
        paddle_case(size="__import__('os')"),
        paddle_case("[9999, 9999, 999, 999]"),
    ]
    text = json.dumps(
        [*cases, {"op": "conv2d", "x": [1, 3, 9, 9]}, CASES[0] | {"sise": 3}], indent=3
    )
    (tmp_path / "cases.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    printed = convolt_says(f"bench cases.json --json --engine torch {QUICK}", status=1)
    assert [(r["case"], r["config"]["x"]) for r in records(printed)] == [(1, [16, 3, 9, 9])] * 2
    for words in (
        "0: field 'x': cannot read",
        "2: size must be",
        "3: field 'x': the case needs",
        "4: field 'weight'",
        "5: field 'sise'",
    ):
        assert f"error: case {words}" in printed


def test_bench_notices_a_wrong_result(convolt_says, tmp_path, monkeypatch):
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    monkeypatch.setattr("convolt.ops.channel_shuffle_grad", lambda dy, *_, **__: dy)
    printed = convolt_says(f"bench cases.json --json --backward --config-id 8 {QUICK}", status=1)
    assert [(r["engine"], r["consistent"]) for r in records(printed)] == [
        ("torch", True),
        ("convolt", False),
    ]


def test_bench_a_model_against_a_baseline_with_a_picture(convolt_says, tmp_path):
    found = records(convolt_says(f"bench colour.onnx --json {QUICK}"))
    assert [record["engine"] for record in found] == ["onnxruntime", "openvino", "convolt"]
    for factor, status in ((1e6, 0), (1e-6, 1)):
        (tmp_path / "old").write_text(
            "\n".join(json.dumps(r | {"ms": r["ms"] * factor}) for r in found)
        )
        printed = convolt_says(f"bench colour.onnx --baseline old --plot roof.png {QUICK}", status)
        assert ("regression" in printed) == bool(status)
    with Image.open("roof.png") as picture:
        assert len(picture.getcolors(2**20)) > 10


def test_tune(convolt_says, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    assert "Schedule(" in convolt_says(f"tune cases.json --config-id 3 {QUICK}")


def test_no_mutated_case_escapes_as_a_traceback(convolt_says, tmp_path):
    dice, junk = (
        random.Random(0),
        [None, -1, 0, 2.5, "x", "(", [], [[1]], [0, 1], {}, True, 10**30, "[1L, 2L]"],
    )
    cases = []
    for _ in range(300):
        case = copy.deepcopy(dice.choice([*CASES, paddle_case(), paddle_case()]))
        part = dice.choice(
            [case, *case.get("param_info", {}).values(), case.get("param_info", case)]
        )
        part[dice.choice(list(part))] = dice.choice(junk)
        cases.append(case)
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    printed = convolt_says(f"bench cases.json --json --engine convolt {QUICK}", status=1)
    assert len(records(printed)) + printed.count("error: case") == len(cases)

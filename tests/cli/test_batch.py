"""`convolt run` on folders: resuming, and passing over bad files."""

import hashlib
import os
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.graphs import Graph
from tests.support.pictures import grey_as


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
    text = convolt_says(f"{command} --pictures --task segment", 1)
    assert "0 saved in o, 1 already there, 1 failed" in text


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

"""The kinds of image that `convolt run` reads."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.pictures import grey_as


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

"""Turn results into pictures: boxes on the input, a map of classes, or an image."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from convolt.cli.detections import sigmoid
from convolt.errors import InputError
from convolt.text import printable

_GOLDEN_RATIO = 0.618034  # steps of this around the colour wheel never crowd
_PALETTE_SIZE = 256
_LONGEST_CAPTION = 40


class Box(NamedTuple):
    number: int
    label: str
    score: float
    corners: list[float]
    """Left, top, right and bottom, in pixels of the upright image."""


def with_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """Draw boxes, and then their captions, so that the best one ends up on top."""
    picture, unit = image.convert("RGB"), max(1.0, max(image.size) / 600)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(round(14 * unit))
    for box in reversed(boxes):
        pen.rectangle(box.corners, outline=_colour(box.number), width=round(2 * unit))
    for box in reversed(boxes):
        caption = f"{printable(box.label[:_LONGEST_CAPTION]) or box.number} {box.score:.0%}"
        width, height = font.getlength(caption) + 6 * unit, 18 * unit
        left = max(0, min(box.corners[0], picture.width - width))
        top = max(0, box.corners[1] - height)
        pen.rectangle((left, top, left + width, top + height), fill=_colour(box.number))
        pen.text((left + 3 * unit, top), caption, fill="black", font=font)
    return picture


def of_classes(maps: NDArray[Any]) -> Image.Image:
    """Colour [height, width, classes] by the best. A single map of scores gives shades of grey."""
    if maps.shape[2] == 1 and maps.dtype.kind == "f":
        is_probability = maps.min() >= 0 and maps.max() <= 1
        return of_pixels(maps if is_probability else sigmoid(maps))
    classes = maps[..., 0] if maps.shape[2] == 1 else maps.argmax(axis=2)
    lowest, highest = int(classes.min()), int(classes.max())
    if lowest < 0 or highest > np.iinfo(np.uint16).max:
        raise InputError(
            f"a picture holds the classes 0 to 65535, got {lowest} to {highest}; save .npz"
        )
    if highest >= _PALETTE_SIZE:
        return Image.fromarray(classes.astype(np.uint16))
    picture = Image.fromarray(classes.astype(np.uint8))
    colours = [(0, 0, 0), *map(_colour, range(1, _PALETTE_SIZE))]
    picture.putpalette([level for colour in colours for level in colour])
    return picture


def of_pixels(pixels: NDArray[Any]) -> Image.Image:
    """Make a picture of [height, width, channels] in 0..1."""
    levels = np.rint(255 * np.nan_to_num(pixels.astype(np.float32)).clip(0, 1)).astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _colour(number: int) -> tuple[int, ...]:
    shares = colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.7, 1)
    return tuple(round(255 * share) for share in shares)

"""Show and save what a model returns."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt.accuracy import compare
from convolt.cli.feeds import Feeds, read_arrays
from convolt.cli.terminal import say, show_table
from convolt.errors import InputError
from convolt.files import save_arrays, writing

Outputs = Mapping[str, Any]
Result = Outputs | NDArray[Any] | Image.Image
"""The contents of a .npz, .npy or .png file."""

SUFFIXES = (".npz", ".npy", ".png")
_GOLDEN_RATIO = 0.618034  # steps of this around the colour wheel never crowd
_PALETTE_SIZE = 256
_SHARE_OF_TIES = 1e-4  # of the pixels, whose best class rounding may decide


def show(outputs: Outputs, labels: Sequence[str], top: int) -> None:
    """Print the top classes of each output that scores classes, and a summary of the others."""
    for name, output in outputs.items():
        if not isinstance(output, np.ndarray) or output.dtype.kind not in "fiub" or not output.size:
            say(
                f"{name}: "
                f"{np.shape(output) if isinstance(output, np.ndarray) else type(output).__name__}"
            )
        elif class_count(output):
            for scores in output.reshape(len(output), -1):
                _show_classes(name, scores, labels if len(labels) == len(scores) else (), top)
        else:
            statistics = (
                f"min {output.min():.4g}, mean "
                f"{output.mean(dtype=np.float64):.4g}, max {output.max():.4g}"
            )
            say(f"{name}: {output.dtype}{list(output.shape)}, {statistics}")


def class_count(output: Any) -> int:
    """Return how many classes an output scores, or 0 if it does not look like scores."""
    is_floats = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    is_scores = (
        is_floats and output.ndim >= 2 and output.shape[1] > 1 and set(output.shape[2:]) <= {1}
    )
    return int(output.shape[1]) if is_scores else 0


def as_saved(outputs: Outputs, feeds: Feeds, path: Path) -> Result:
    """Return all outputs for .npz, the only one for .npy, or a picture of the first for .png."""
    suffix, first = path.suffix.lower(), next(iter(outputs.values()))
    if suffix == ".npy" and len(outputs) > 1:
        raise InputError(
            f"the model has {len(outputs)} outputs, which need a .npz file, not {path}"
        )
    if not all(
        isinstance(output, np.ndarray) and output.dtype != object for output in outputs.values()
    ):
        raise InputError("only outputs that are arrays of numbers can be saved")
    if suffix == ".npz":
        return outputs
    return _picture(first, feeds) if suffix == ".png" else np.asarray(first)


def save(result: Result, path: Path) -> None:
    if isinstance(result, Mapping):
        save_arrays(result, path)
        return
    with writing(path) as file:
        if isinstance(result, Image.Image):
            result.save(file, "PNG")
        else:
            np.save(file, result)


def is_in(result: Result, path: Path) -> bool:
    """Return whether a file holds this result, but for another CPU's or version's rounding."""
    if isinstance(result, Image.Image):
        try:
            with Image.open(path) as picture:
                if (picture.size, picture.mode) != (result.size, result.mode):
                    return False
                errors = np.abs(np.asarray(picture, np.int32) - np.asarray(result))
        except (OSError, SyntaxError):
            return False
        return bool(np.mean(errors > (1 if result.mode == "L" else 0)) <= _SHARE_OF_TIES)
    arrays = result if isinstance(result, Mapping) else {"arr_0": result}
    try:
        found = read_arrays(path)
    except InputError:
        return False
    return found.keys() == arrays.keys() and all(
        compare(found[name], array).problem is None for name, array in arrays.items()
    )


def _show_classes(name: str, scores: NDArray[Any], labels: Sequence[str], top: int) -> None:
    shares = scores.astype(np.float64)
    if shares.min() < 0 or not np.isclose(shares.sum(), 1, atol=1e-2):
        shares = np.exp(shares - shares.max())
        shares /= shares.sum()
    best = np.argsort(-shares, kind="stable")[:top]
    rows = [(i, labels[i] if labels else "", f"{scores[i]:.4g}", f"{shares[i]:.1%}") for i in best]
    show_table((">class", "label", f">{name}", ">probability"), rows)


def _picture(output: NDArray[Any], feeds: Feeds) -> Image.Image:
    """Colour each pixel by its best class. A single map of scores becomes shades of grey."""
    if output.ndim not in (3, 4) or len(output) != 1 or not output.size:
        raise InputError(
            "a picture needs a map for one image, but the output is "
            f"{list(output.shape)}; save .npz"
        )
    maps = output[0].reshape(-1, *output.shape[-2:])
    if output.ndim == 4 and _has_classes_last(maps.shape, feeds):
        maps = np.moveaxis(maps, -1, 0)
    if len(maps) == 1 and maps.dtype.kind == "f":
        is_probability = maps.min() >= 0 and maps.max() <= 1
        shades = maps[0] if is_probability else (1 + np.tanh(maps[0] / 2)) / 2
        return Image.fromarray(np.rint(255 * np.nan_to_num(shades)).astype(np.uint8))
    classes = maps[0] if len(maps) == 1 else maps.argmax(axis=0)
    lowest, highest = int(classes.min()), int(classes.max())
    if lowest < 0 or highest > np.iinfo(np.uint16).max:
        raise InputError(
            f"a picture holds the classes 0 to 65535, got {lowest} to {highest}; save .npz"
        )
    if highest >= _PALETTE_SIZE:
        return Image.fromarray(classes.astype(np.uint16))
    picture = Image.fromarray(classes.astype(np.uint8))
    colours = [
        colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.7, number > 0)
        for number in range(_PALETTE_SIZE)
    ]
    picture.putpalette([round(255 * level) for colour in colours for level in colour])
    return picture


def _has_classes_last(shape: tuple[int, ...], feeds: Feeds) -> bool:
    """Tell [H, W, classes] from [classes, H, W]: by the image's proportions, if those decide."""
    image = next((feed.shape for feed in feeds.values() if feed.ndim == 4), None)
    if image is not None:
        height, width = image[1:3] if image[3] < image[1] else image[2:]
        fits_last, fits_first = (
            abs(rows * width - columns * height) < max(height, width)  # to within a pixel
            for rows, columns in (shape[:2], shape[1:])
        )
        if fits_last != fits_first:
            return bool(fits_last)
    return shape[2] < min(shape[:2]) and shape[0] > 2 * shape[2]

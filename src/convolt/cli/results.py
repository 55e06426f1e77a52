"""Show and save what a model returns."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt.accuracy import compare
from convolt.cli.detections import softmax
from convolt.cli.feeds import Reading, read_arrays
from convolt.cli.meaning import Meaning, Outputs
from convolt.cli.pictures import Box
from convolt.cli.terminal import say, show_table
from convolt.errors import InputError
from convolt.files import save_arrays, writing

Result = Outputs | NDArray[Any] | Image.Image | list[dict[str, object]]
"""The contents of a .npz, .npy, .png or .json file."""

SUFFIXES = (".npz", ".npy", ".png", ".json")
_SHARE_OF_TIES = 1e-4  # of the pixels, whose best class rounding may decide


def show_boxes(boxes: Sequence[Box], threshold: float) -> None:
    if not boxes:
        say(f"No box scores {threshold:g} or more. --threshold lowers that.")
        return
    rows = [
        (box.number, box.label, f"{box.score:.1%}", *(f"{corner:.0f}" for corner in box.corners))
        for box in boxes
    ]
    show_table((">class", "label", ">score", ">left", ">top", ">right", ">bottom"), rows)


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


def as_saved(outputs: Outputs, reading: Reading, meaning: Meaning, path: Path) -> Result:
    """Return all outputs for .npz, the only one for .npy, boxes for .json, or else a picture."""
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
    if suffix == ".json":
        return meaning.listed(outputs, reading)
    return meaning.picture(outputs, reading) if suffix == ".png" else np.asarray(first)


def save(result: Result, path: Path) -> None:
    if isinstance(result, Mapping):
        save_arrays(result, path)
        return
    with writing(path) as file:
        if isinstance(result, Image.Image):
            result.save(file, "PNG")
        elif isinstance(result, list):
            file.write(_as_json(result))
        else:
            np.save(file, result)


def is_in(result: Result, path: Path) -> bool:
    """Return whether a file holds this result, but for another CPU's or version's rounding."""
    if isinstance(result, list):
        return path.read_bytes() == _as_json(result)
    if isinstance(result, Image.Image):
        try:
            with Image.open(path) as picture:
                if (picture.size, picture.mode) != (result.size, result.mode):
                    return False
                errors = np.abs(np.asarray(picture, np.int32) - np.asarray(result))
        except (OSError, SyntaxError):
            return False
        return bool(np.mean(errors > (0 if result.mode in ("P", "I;16") else 1)) <= _SHARE_OF_TIES)
    arrays = result if isinstance(result, Mapping) else {"arr_0": result}
    try:
        found = read_arrays(path)
    except InputError:
        return False
    return found.keys() == arrays.keys() and all(
        compare(found[name], array).problem is None for name, array in arrays.items()
    )


def _as_json(boxes: Sequence[object]) -> bytes:
    """Write a list with one box on each line."""
    return ("[" + ",".join(f"\n  {json.dumps(box)}" for box in boxes) + "\n]\n").encode()


def _show_classes(name: str, scores: NDArray[Any], labels: Sequence[str], top: int) -> None:
    shares = scores.astype(np.float64)
    if shares.min() < 0 or not np.isclose(shares.sum(), 1, atol=1e-2):
        shares = softmax(shares)
    best = np.argsort(-shares, kind="stable")[:top]
    rows = [(i, labels[i] if labels else "", f"{scores[i]:.4g}", f"{shares[i]:.1%}") for i in best]
    show_table((">class", "label", f">{name}", ">probability"), rows)

"""What a model's outputs mean for one input: classes, boxes, a map of classes, or an image."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt.cli import pictures
from convolt.cli.detections import find_detections
from convolt.cli.feeds import Reading
from convolt.cli.pictures import Box
from convolt.errors import InputError

Outputs = Mapping[str, Any]

USUAL_THRESHOLD = 0.5
_IMAGE_CHANNELS = (1, 3, 4)


class Task(enum.StrEnum):
    detect = "detect"
    segment = "segment"
    image = "image"


@dataclass(frozen=True)
class Meaning:
    """What the user and the model's metadata say about its outputs."""

    metadata: Mapping[str, str]
    labels: Sequence[str]
    are_labels_given: bool
    task: Task | None
    threshold: float

    def check_labels(self, counts: Sequence[int]) -> None:
        """Refuse a file of labels that fits none of these numbers of classes."""
        if self.are_labels_given and counts and len(self.labels) not in counts:
            raise InputError(
                f"--labels has {len(self.labels)} names, but the model scores {counts[0]} classes"
            )

    def boxes(self, outputs: Outputs, reading: Reading) -> list[Box] | None:
        """Return what a detector found, or None for any other model."""
        if self.task not in (None, Task.detect):
            return None
        is_certain = self.task is Task.detect
        found = find_detections(outputs, self.metadata, len(self.labels), is_certain=is_certain)
        if found is None:
            if is_certain:
                raise _no_boxes(outputs)
            return None
        corners, classes, scores, *_ = found.best(self.threshold)
        self.check_labels([found.known] if found.known else [])
        if found.is_fractional:
            corners = corners * np.tile((reading.sides or (1, 1))[::-1], 2)
        if reading.framed is not None:
            corners = reading.framed.in_original(corners)
        corners = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        return list(map(self._box, classes.tolist(), scores.tolist(), corners.tolist()))

    def listed(self, outputs: Outputs, reading: Reading) -> list[dict[str, object]]:
        """Return a detector's boxes as JSON has them."""
        boxes = self.boxes(outputs, reading)
        if boxes is None:
            raise _no_boxes(outputs)
        return [dict(zip(("class", "label", "score", "box"), box, strict=True)) for box in boxes]

    def picture(self, outputs: Outputs, reading: Reading) -> Image.Image:
        framed, boxes = reading.framed, self.boxes(outputs, reading)
        if boxes is not None:
            if framed is None:
                raise InputError("boxes are drawn on an image, but the input is none; save .json")
            return pictures.with_boxes(framed.original, boxes)
        maps = self._maps(next(iter(outputs.values())), reading.sides)
        maps = maps if framed is None else framed.without_padding(maps)
        if not self._is_image(maps):
            return pictures.of_classes(maps)
        if maps.dtype.kind != "f":
            maps = maps / 255
        elif framed is not None:
            maps = framed.preparation.denormalised(maps)
        return pictures.of_pixels(maps if framed is None else framed.preparation.swapped(maps))

    def _box(self, number: int, score: float, corners: list[float]) -> Box:
        if number >= len(self.labels):
            self.check_labels([number + 1])
        label = self.labels[number] if 0 <= number < len(self.labels) else ""
        return Box(number, label, round(score, 4), [round(corner, 2) for corner in corners])

    def _maps(self, output: NDArray[Any], sides: tuple[int, int] | None) -> NDArray[Any]:
        """Return an output as [height, width, channels]."""
        if output.ndim not in (3, 4) or len(output) != 1 or not output.size:
            raise InputError(
                "a picture needs a map for one image, but the output is "
                f"{list(output.shape)}; save .npz"
            )
        if output.ndim == 4:
            is_last = _has_channels_last(output.shape[1:], sides)
            return np.asarray(output[0] if is_last else np.moveaxis(output[0], 0, -1))
        is_doubtful = self.task is None and output.dtype.kind == "f"
        if is_doubtful and sides is not None and not _has_proportions(output.shape[1:], sides):
            raise InputError(
                f"the output {list(output.shape)} may be a table of boxes or a map; "
                "give --task detect, segment or image"
            )
        return np.asarray(output[0, ..., None])

    def _is_image(self, maps: NDArray[Any]) -> bool:
        channels = maps.shape[2]
        if self.task is Task.image and channels not in _IMAGE_CHANNELS:
            raise InputError(f"the output has {channels} channels, which no image has")
        if self.task is not None or channels != 3 or len(self.labels) == 3:
            return self.task is Task.image
        if maps.dtype != np.uint8:
            raise InputError(
                "the output's 3 channels may be colours or classes; give --task image or segment"
            )
        return True


def _no_boxes(outputs: Outputs) -> InputError:
    shapes = ", ".join(str(list(getattr(output, "shape", []))) for output in outputs.values())
    return InputError(
        f"the outputs {shapes} are in no known layout of one image's boxes. "
        "A YOLO head without metadata needs --task detect; for others, save .npz"
    )


def _has_proportions(shape: Sequence[int], sides: tuple[int, int]) -> bool:
    """Return whether rows and columns are as an image's height and width, to within a pixel."""
    return abs(shape[0] * sides[1] - shape[1] * sides[0]) < max(sides)


def _has_channels_last(shape: tuple[int, ...], sides: tuple[int, int] | None) -> bool:
    """Tell [H, W, classes] from [classes, H, W]: by the image's proportions, if those decide."""
    if sides and _has_proportions(shape[:2], sides) != _has_proportions(shape[1:], sides):
        return _has_proportions(shape[:2], sides)
    return shape[2] < min(shape[:2]) and shape[0] > 2 * shape[2]

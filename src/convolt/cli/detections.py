"""Read a detector's outputs, in the usual layouts, as boxes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.cli import ultralytics
from convolt.cli.labels import stored_labels
from convolt.host.suppression import non_max_suppression

Array = NDArray[Any]

_MOST_OVERLAP, _MOST_PER_CLASS = 0.7, 300  # as Ultralytics suppresses
_TENSORFLOW = ("detection_boxes", "detection_classes", "detection_scores")
_LARGEST_FRACTION = 2  # boxes with no larger coordinate are in fractions of the image


class Detections(NamedTuple):
    corners: Array
    """Left, top, right and bottom of each box."""
    classes: Array
    scores: Array
    is_fractional: bool = False
    """Whether the corners are fractions of the model's input, and not its pixels."""
    has_duplicates: bool = False
    known: int = 0
    """How many classes the model knows, if its outputs tell."""

    def best(self, threshold: float) -> Detections:
        """Return those that score at least this, without duplicates, the best first."""
        picks = np.flatnonzero((self.scores >= threshold) & np.isfinite(self.corners).all(axis=1))
        if self.has_duplicates and picks.size:
            picks = picks[_unsuppressed(self._picked(picks))]
        return self._picked(picks[np.argsort(-self.scores[picks], kind="stable")])

    def _picked(self, picks: Array) -> Detections:
        corners, classes, scores = (column[picks] for column in self[:3])
        return self._replace(corners=corners, classes=classes, scores=scores)


def find_detections(
    outputs: Mapping[str, Any], metadata: Mapping[str, str], labels: int, *, is_certain: bool
) -> Detections | None:
    """Return the boxes of one image, if the outputs have a known layout.

    Labels is how many classes have names, or 0. One table could be anything, so it counts only if
    the metadata, or else is_certain, says that the model is a detector.
    """
    named = {
        name: x.astype(np.float32) if x.dtype.kind == "f" else x
        for name, x in outputs.items()
        if isinstance(x, np.ndarray) and x.dtype.kind in "fiu"
    }
    arrays = list(named.values())
    if ultralytics.has_rotated_boxes(metadata) or not arrays:
        return None
    found = _from_tensorflow(named) or _from_columns(arrays) or _from_queries(arrays)
    if found is None and (is_certain or ultralytics.is_detector(metadata)):
        return _from_table(arrays[0], metadata, labels)
    return found


def _from_tensorflow(named: Mapping[str, Array]) -> Detections | None:
    """The Object Detection API names its outputs, and gives top, left, bottom and right."""
    plain = {name.removesuffix(":0"): x for name, x in named.items()}
    if not all(name in plain and plain[name].shape[:1] == (1,) for name in _TENSORFLOW):
        return None
    boxes, classes, scores = (plain[name][0] for name in _TENSORFLOW)
    return Detections(boxes[:, [1, 0, 3, 2]], classes.astype(np.int64), scores, is_fractional=True)


def _from_columns(arrays: list[Array]) -> Detections | None:
    """Boxes, integer labels and scores, as from torchvision. MMDeploy's boxes hold their scores."""
    floats = [x for x in arrays if x.dtype.kind == "f"]
    for classes in (x for x in arrays if x.dtype.kind != "f" and x.ndim in (1, 2)):
        if classes.shape[:-1] not in ((), (1,)):
            continue
        boxes, scores, both = (
            [x for x in floats if x.shape == (*classes.shape, *tail)] for tail in ((4,), (), (5,))
        )
        if both:
            boxes, scores = [both[0][..., :4]], [both[0][..., 4]]
        if len(boxes) == len(scores) == 1 and _are_shares(scores[0]):
            corners = boxes[0].reshape(-1, 4)
            is_fractional = not (corners > _LARGEST_FRACTION).any()
            return Detections(corners, classes.ravel(), scores[0].ravel(), is_fractional)
    return None


def _from_queries(arrays: list[Array]) -> Detections | None:
    """DETR's logits and boxes, in either order."""
    tables = [x[0] for x in arrays[:2] if x.ndim == 3 and len(x) == 1 and x.size]
    if len(tables) != 2 or len(tables[0]) != len(tables[1]):
        return None
    boxes, logits = sorted(tables, key=lambda table: not _are_shares(table))
    if boxes.shape[1] != 4 or not _are_shares(boxes) or _are_shares(logits):
        return None
    # The first DETR has a softmax, and a last class for "nothing", which most queries choose.
    # Its successors have a sigmoid for each class.
    has_nothing = logits.shape[1] > 1 and np.median(logits[:, -1]) > 0
    shares = softmax(logits)[:, :-1] if has_nothing else sigmoid(logits)
    return _of_best_classes(boxes, shares)._replace(is_fractional=True)


def _from_table(output: Array, metadata: Mapping[str, str], labels: int) -> Detections | None:
    """A YOLO head. What follows the classes, such as masks and keypoints, is left out."""
    if output.ndim != 3 or len(output) != 1 or min(output.shape[1:]) < 1:
        return None
    table, is_detr = output[0], ultralytics.is_detr(metadata)
    if table.shape[1] >= 6 and _are_shares(table[:, 4]) and not (table[:, 5] % 1).any():
        # Final rows: a box, its score and its class.
        corners = _corners(table[:, :4]) if is_detr else table[:, :4]
        return Detections(corners, table[:, 5].astype(np.int64), table[:, 4], is_detr)
    is_by_column = not is_detr and ("task" in metadata or len(table) < table.shape[1])
    rows = table.T if is_by_column else table
    has_objectness = not (is_by_column or is_detr or rows.shape[1] == 4 + labels)  # as YOLOv5
    shares = rows[:, 4 + has_objectness :][:, : len(stored_labels(metadata)) or None]
    if has_objectness:
        shares = shares * rows[:, 4:5]
    if not shares.size or not _are_shares(shares):
        return None
    found = _of_best_classes(rows[:, :4], shares)
    return found._replace(is_fractional=is_detr, has_duplicates=not is_detr)


def _of_best_classes(centred: Array, shares: Array) -> Detections:
    return Detections(_corners(centred), shares.argmax(1), shares.max(1), known=shares.shape[1])


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def _are_shares(x: Array) -> bool:
    return not ((x < 0) | (x > 1)).any()


def _corners(centred: Array) -> Array:
    centres, halves = centred[:, :2], centred[:, 2:] / 2
    return np.hstack([centres - halves, centres + halves])


def _unsuppressed(found: Detections) -> Array:
    """Return which boxes no better one of their class overlaps much."""
    scores = np.where(found.classes == np.unique(found.classes)[:, None], found.scores, -1)
    limits = map(np.array, (_MOST_PER_CLASS, _MOST_OVERLAP, -1.0))
    return non_max_suppression(found.corners[None], scores[None], *limits)[:, 2]

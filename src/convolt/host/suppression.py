"""NonMaxSuppression. Short lists take one direct call, and long ones are first ranked by NumPy."""

from __future__ import annotations

from typing import Literal

import numpy as np

from convolt.codegen import current_target
from convolt.errors import InputError, ShapeError
from convolt.host.arrays import Array
from convolt.host.registry import host_operator
from convolt.kernels.detection.few_boxes import suppress_few
from convolt.kernels.detection.suppression import suppress
from convolt.runtime import Setup, Tensor, run_once

_WORTH_CLUSTERING = 2000  # boxes that may be kept


@host_operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ShapeError(f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}")
    most, overlap = int(_first(max_boxes) or 0), _first(iou_threshold) or 0
    least = _first(score_threshold)
    if not 0 <= overlap <= 1:
        raise InputError(f"iou_threshold must be from 0 to 1, got {overlap:g}")
    rows = suppress_few(current_target(), boxes, scores, center_point_box, most, overlap, least)
    if rows is None:
        return _suppress_many(_corners(boxes, bool(center_point_box)), scores, most, overlap, least)
    return rows


def _first(limit: Array | None) -> float | None:
    return limit.item(0) if limit is not None and limit.size else None


def _suppress_many(
    corners: Array, scores: Array, most: int, overlap: float, least: float | None
) -> Array:
    images, classes, count = scores.shape
    ranked = _best_first(scores, least)
    edges = np.searchsorted(ranked // count, np.arange(images * classes + 1))
    order = ranked if classes == 1 else ranked // (classes * count) * count + ranked % count
    most = min(most, len(order))
    if len(edges) == 2 and most > _WORTH_CLUSTERING:
        kept = _survivors_by_cluster(corners, order, overlap, most)
    else:
        kept = _survivors(corners, order, edges, overlap, most)
    return np.stack(np.unravel_index(ranked[kept], scores.shape), axis=1)


def _best_first(scores: Array, least: float | None) -> Array:
    """Return the flat indices of the candidates, by class and score. Of equals the first leads."""
    places = np.arange(scores.size) if least is None else np.flatnonzero(scores > least)
    costs = 0 - scores.ravel()[places].astype(np.float32, copy=False)
    # One integer that holds both the score and the position sorts many times faster than two keys.
    bits = np.where(np.isnan(costs), np.float32(np.nan), costs).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(places))
    ranked = places[np.sort(keys) & 0xFFFFFFFF]
    return ranked if scores.size == scores.shape[2] else ranked[_grouped(ranked // scores.shape[2])]


def _grouped(labels: Array) -> Array:
    """Return the stable order of whole numbers. NumPy sorts the small types by radix."""
    return np.argsort(labels.astype(np.min_scalar_type(labels.max(initial=0))), kind="stable")


def _corners(boxes: Array, is_centred: bool) -> Array:
    """Return a column for each box, with its lowest corner and its highest."""
    first, second = np.ascontiguousarray(boxes.reshape(-1, 4).T, np.float32).reshape(
        2, 2, boxes.size // 4
    )
    if is_centred:
        return np.concatenate([first - second / 2, first + second / 2])
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)])


def _survivors(corners: Array, order: Array, edges: Array, overlap: float, most: int) -> Array:
    """Return the positions in order of the candidates that are kept."""
    is_kept = np.zeros(len(order), np.int8)
    arrays = corners, order, edges, np.array([overlap], np.float32), is_kept
    table, picks, ends, limit, out = map(Tensor.wrap, arrays)
    run_once(suppress(Setup(current_target()), table, picks, ends, limit, most, out))
    return np.flatnonzero(is_kept)


def _survivors_by_cluster(corners: Array, order: Array, overlap: float, most: int) -> Array:
    """Exporters move each class's boxes apart, to pass them as one list. Those never meet."""
    lows, highs = corners[0].take(order), corners[2].take(order)
    by_low, clusters = np.argsort(lows), np.zeros(len(order), np.int64)
    clusters[by_low[1:]] = np.cumsum(lows[by_low[1:]] > np.fmax.accumulate(highs[by_low[:-1]]))
    positions = _grouped(clusters)
    edges = np.append(0, np.cumsum(np.bincount(clusters)))
    return np.sort(positions[_survivors(corners, order[positions], edges, overlap, most)])[:most]

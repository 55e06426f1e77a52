"""Pool the features inside boxes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from convolt.errors import InputError
from convolt.geometry.grid import region_shape
from convolt.host.arrays import Array, check_range, check_size, expect_shape, filled
from convolt.host.registry import host_operator

_SAMPLES_AT_ONCE = 2**18  # times the channels, so that the temporaries stay in cache


@host_operator("RoiAlign", since=16, grows=True)
def roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    bins = (output_height, output_width)
    _check_regions(x, boxes, images, bins)
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = boxes.reshape(-1, 2, 2)[..., ::-1] * spatial_scale - 0.5 * is_centred
    starts, sides = corners[:, 0], corners[:, 1] - corners[:, 0]
    steps = (sides if is_centred else np.maximum(sides, 1)) / np.array(bins, x.dtype)
    ratios = np.full(steps.shape, sampling_ratio) if sampling_ratio > 0 else np.ceil(steps)
    pixels = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if len(boxes) else x
    result = filled((len(boxes), *bins, x.shape[1]), 0, x.dtype)
    # Boxes that take as many samples are pooled together. One without area takes none.
    for ratio in np.unique(ratios[(ratios > 0).all(1)], axis=0):
        members, (down, across) = np.flatnonzero((ratios == ratio).all(1)), map(int, ratio)
        samples = (output_height * down, output_width * across, x.shape[1])
        check_size(samples, np.float64)
        share = max(1, _SAMPLES_AT_ONCE // max(1, int(np.prod(samples))))
        for picks in np.split(members, range(share, len(members), share)):
            rows, columns = (
                _taps(starts[picks, axis], steps[picks, axis], bins[axis], n, x.shape[2 + axis])
                for axis, n in enumerate((down, across))
            )
            result[picks] = _pooled(pixels, images[picks], rows, columns, mode)
    return np.moveaxis(result, -1, 1)


@host_operator("RoiAlign", before=16, grows=True, forwards_to=roi_align)
def roi_align_unshifted(*inputs: Array, **attributes: Any) -> Array:
    return roi_align(*inputs, coordinate_transformation_mode="output_half_pixel", **attributes)


_Taps = list[tuple[Array, Array]]


def _taps(starts: Array, steps: Array, bins: int, ratio: int, size: int) -> _Taps:
    """Return the indices and weights of both neighbours, as [boxes, bins, samples]."""
    starts, steps = starts[:, None, None], steps[:, None, None]
    edges = starts + np.arange(bins, dtype=steps.dtype)[:, None] * steps
    places = edges + (np.arange(ratio, dtype=steps.dtype) + 0.5) * steps / ratio
    is_near, places = (places >= -1) & (places <= size), np.clip(places, 0, size - 1)
    low, fraction = np.floor(places).astype(np.intp), places - np.floor(places)
    return [(low, (1 - fraction) * is_near), (np.minimum(low + 1, size - 1), fraction * is_near)]


def _pooled(pixels: Array, images: Array, rows: _Taps, columns: _Taps, mode: str) -> Array:
    """As in ONNX Runtime, the maximum is over the weighted neighbours, not their sums."""
    parts = []
    for (y, down), (x, across) in itertools.product(rows, columns):
        seen = pixels[images.reshape(-1, 1, 1, 1, 1), y[..., None, None], x[:, None, None]]
        seen *= (down[..., None, None] * across[:, None, None])[..., None]
        parts.append(seen.max((2, 4)) if mode == "max" else seen.mean((2, 4)))
    return np.max(parts, 0) if mode == "max" else np.sum(parts, 0)


@host_operator("MaxRoiPool", grows=True)
def max_roi_pool(
    x: Array, regions: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    expect_shape("rois", regions, (*regions.shape[:1], 5))
    images = regions[:, 0].astype(np.int64)
    _check_regions(x, regions[:, 1:], images, pooled_shape)
    scaled = regions[:, 1:].reshape(-1, 2, 2)[..., ::-1] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled))
    result = filled((len(regions), x.shape[1], *pooled_shape), 0, x.dtype)
    for pooled, image, (first, last) in zip(result, images, corners, strict=True):
        part = x[image]
        for axis, bins in enumerate(pooled_shape):
            step = np.maximum(last[axis] - first[axis] + 1, 1) / bins
            edges = np.arange(bins + 1, dtype=x.dtype) * step
            ends = np.stack([np.floor(edges[:-1]), np.ceil(edges[1:])], 1) + first[axis]
            part = _maxima(part, 1 + axis, np.clip(ends, 0, x.shape[2 + axis]).astype(np.intp))
        pooled[...] = part
    return result


def _maxima(x: Array, axis: int, ends: Array) -> Array:
    """Return the maximum from each start to each stop along an axis, or 0 if they meet."""
    longest = max(1, (ends[:, 1] - ends[:, 0]).max())
    picks = np.minimum(ends[:, :1] + np.arange(longest), ends[:, 1:] - 1)
    is_empty = (ends[:, 0] >= ends[:, 1]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return np.where(is_empty, 0, x.take(picks, axis).max(axis + 1))


def _check_regions(x: Array, boxes: Array, images: Array, bins: Sequence[int]) -> None:
    region_shape(x.shape, boxes.shape, images.shape, bins)
    check_range("a batch index", images, 0, len(x) - 1)
    if not np.isfinite(boxes).all():
        raise InputError(
            f"rois must be finite, got {boxes[~np.isfinite(boxes).all(1)][0].tolist()}"
        )

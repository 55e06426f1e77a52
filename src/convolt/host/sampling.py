"""Operators that read an image at places that are themselves data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import filter_window, place_windows
from convolt.geometry.grid import (
    CUBIC_COEFFICIENT,
    FARTHEST,
    GridSampling,
    check_deformable,
    sampled_shape,
    undeformed_places,
)
from convolt.geometry.resize import cubic_weights
from convolt.host.arrays import Array, check_size
from convolt.host.conv import mixed, starting_from
from convolt.host.registry import host_operator


@host_operator("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    check_size(sampled_shape(x.shape, grid.shape), x.dtype)
    # The grid lists the last axis first.
    units = np.moveaxis(grid, -1, 0)[::-1]
    places = [
        (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        for unit, size in zip(units, x.shape[2:], strict=True)
    ]
    sampling = GridSampling.of(mode, padding_mode, align_corners)
    return _sampled(x, places, sampling).astype(x.dtype, copy=False)


@host_operator("DeformConv")
def deform_conv(
    x: Array,
    filters: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = filter_window(filters.shape, kernel_shape, strides, dilations)
    before, _, counts = place_windows(x.shape[2:], window, pads)
    (batch, channels), rank = x.shape[:2], len(counts)
    bias_shape, mask_shape = (None if value is None else value.shape for value in (bias, mask))
    check_deformable(
        x.shape, filters.shape, counts, offsets.shape, bias_shape, mask_shape, (group, offset_group)
    )
    # Channels that share their offsets are sampled as an image of their own.
    images = x.reshape(batch * offset_group, channels // offset_group, *x.shape[2:])
    offsets = offsets.reshape(len(images), window.taps, rank, *counts)
    by_group = filters.reshape(group, -1, filters.shape[1], window.taps)
    starts = undeformed_places(window, before, counts).reshape(offsets.shape[1:])
    result = starting_from(bias, (batch, len(filters), *counts), x)
    for number, tap in enumerate(starts):
        places = [start + offsets[:, number, axis] for axis, start in enumerate(tap)]
        seen = _sampled(images, places, GridSampling("linear", "zeros"))
        if mask is not None:
            seen = seen * mask.reshape(len(images), window.taps, *counts)[:, number, None]
        result += mixed(by_group[..., number], seen.reshape(batch, channels, *counts))
    return result


def _sampled(x: Array, places: Sequence[Array], sampling: GridSampling) -> Array:
    """Interpolate each image at its own places, which are in pixels, one array per axis."""
    sizes, shape = x.shape[2:], (*x.shape[:2], *places[0].shape[1:])
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if 0 in sizes:
        raise ShapeError(f"an image of shape {list(x.shape)} has no pixels to sample")
    planes, count = x.reshape(*x.shape[:2], -1), math.prod(shape[2:])
    per_axis = [
        _taps(place.reshape(len(x), 1, count), size, sampling)
        for place, size in zip(places, sizes, strict=True)
    ]
    total = None
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        numbers = np.ravel_multi_index(indices, sizes, mode="clip")
        seen = np.stack([image.take(n[0], 1) for image, n in zip(planes, numbers, strict=True)])
        if sampling.padding == "zeros":
            is_outside = functools.reduce(np.logical_or, [index < 0 for index in indices])
            np.copyto(seen, np.zeros((), x.dtype), where=is_outside)
        seen = seen if sampling.mode == "nearest" else seen * math.prod(weights)
        total = seen if total is None else total + seen
    return np.asarray(total).reshape(shape)


def _taps(place: Array, size: int, sampling: GridSampling) -> list[tuple[Array, Array]]:
    """Return the indices and weights along one axis. An index of -1 reads a zero."""
    place, (mode, padding, *_) = np.clip(place, -FARTHEST, FARTHEST), sampling
    base = np.rint(place) if mode == "nearest" else np.floor(place)
    first, fraction, taps = np.nan_to_num(base).astype(np.int64), place - base, []
    for step in sampling.steps:
        distance = np.abs(fraction - step)
        weights = cubic_weights(distance, CUBIC_COEFFICIENT) if mode == "cubic" else 1 - distance
        taps.append((_inside(first + step, size, padding), weights))
    return taps


def _inside(indices: Array, size: int, padding: str) -> Array:
    if padding == "zeros":
        return np.where((indices < 0) | (indices >= size), -1, indices)
    if padding == "border":
        return np.clip(indices, 0, size - 1)
    period = 2 * size if padding == "reflection" else max(1, 2 * size - 2)
    phase = indices % period
    return np.where(phase < size, phase, period - phase - (padding == "reflection"))

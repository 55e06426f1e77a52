"""Pooling over windows of any rank."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Placement, Window, place_windows, taps_inside
from convolt.geometry.indexing import unpooled_shape
from convolt.host.arrays import (
    Array,
    AutoPad,
    check_range,
    extremes,
    filled,
)
from convolt.host.registry import host_operator
from convolt.host.taps import each_tap


@host_operator("MaxPool", grows=True)
def max_pool(
    x: Array,
    *,
    output_count: int,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: Sequence[int] | None = None,
) -> tuple[Array, ...]:
    """An index counts over the whole input, and is that of the window's first best value."""
    window = Window.checked(kernel_shape, strides, dilations)
    before, _, counts = place_windows(
        x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode)
    )
    best = filled((*x.shape[:2], *counts), extremes(x.dtype)[0], x.dtype)
    for _, windows, pixels in each_tap(x.shape[2:], counts, window, before):
        np.maximum(best[windows], x[pixels], out=best[windows])
    if output_count == 1:
        return (best,)
    numbers = np.arange(x.size).reshape(x.shape)
    if storage_order:
        backwards = numbers.reshape(*x.shape[:2], *x.shape[:1:-1])
        numbers = backwards.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    indices = filled(best.shape, -1, np.int64)
    for _, windows, pixels in each_tap(x.shape[2:], counts, window, before):
        is_best = (x[pixels] == best[windows]) | np.isnan(x[pixels])
        np.copyto(indices[windows], numbers[pixels], where=is_best & (indices[windows] < 0))
    return best, indices


@host_operator("AveragePool", grows=True)
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    sums = _window_sums(x, window, placement)
    counts = [
        taps_inside(size, axis, window, placement, count_padding=bool(count_include_pad))
        for axis, size in enumerate(x.shape[2:])
    ]
    return (sums / np.maximum(functools.reduce(np.multiply.outer, counts), 1)).astype(x.dtype)


@host_operator("LpPool", grows=True)
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    if p < 1:
        raise ShapeError(f"p must be at least 1, got {p}")
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    powers = np.abs(x, dtype=np.float64) ** p
    return (_window_sums(powers, window, placement) ** (1 / p)).astype(x.dtype)


@host_operator("MaxUnpool", grows=True)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    """The indices count over the result, as those of MaxPool count over its input."""
    window = Window.checked(kernel_shape, strides)
    shape = unpooled_shape(x.shape, indices.shape, output_shape, window, pads)
    result = filled(shape, 0, x.dtype)
    check_range("indices", indices, 0, math.prod(shape) - 1)
    result.ravel()[indices] = x
    return result


def _window_sums(x: Array, window: Window, placement: Placement) -> Array:
    sums = filled((*x.shape[:2], *placement.output), 0, np.float64)
    for _, windows, pixels in each_tap(x.shape[2:], placement.output, window, placement.before):
        sums[windows] += x[pixels]
    return sums

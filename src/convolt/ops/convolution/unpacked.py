"""Convolve by a product that reads the call's weights where they lie. Each plan may decline."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.kernels.conv.planar_stem import planar_stem, suits_planar_stem
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.gathered import DEEPEST_SLAB, gathered_product
from convolt.kernels.products import Problem, ranked
from convolt.ops.convolution.operands import window_view
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Tensor

_MOST_IDLE_LANES = 0.2
_FEW_PATCHES = 64
_MOVE_CYCLES = 6  # to transpose a vector


def unpacked(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Sequence[int], out: Mapped
) -> bool:
    """Return whether a plan took the layer."""
    groups, _, inputs, *_ = filters.shape
    if groups > 1 or inputs * window.taps > DEEPEST_SLAB or not (out.tensor.size and inputs):
        return False
    plans = (_as_planes, _as_planar_stem, _as_patches)
    return any(plan(b, x, filters, window, pads, out) for plan in plans)


def _as_planes(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Sequence[int], out: Mapped
) -> bool:
    """A pointwise layer on planar images needs no other layout."""
    batch, outputs, *sizes = out.shape
    pixels, lanes = math.prod(sizes), b.setup.lanes()
    is_planar = x.strides[-1] == 1 and out.tensor.is_contiguous
    is_full = pixels >= (1 - _MOST_IDLE_LANES) * ceil_div(pixels, lanes) * lanes
    if not (window.taps == 1 and is_planar and (is_full or batch == 1) and pixels >= lanes):
        return False
    if _pays_to_convert(b, filters, batch * pixels, ceil_div(pixels, lanes) * lanes / pixels):
        return False
    planes = b.reshape(window_view(b, x, window, pads, tuple(sizes)), (*x.shape[:2], pixels))
    matrix = b.reshape(b.floats(filters), filters.shape[:3])
    result = out.viewed(lambda tensor: b.reshape(tensor, (1, batch, outputs, pixels)))
    left, right = matrix.broadcast_to((batch, *matrix.shape[1:])), b.floats(planes, adjacent=-1)
    b.emit("pointwise", [x, filters], out, gathered_product(b.setup, left, 1, right, result))
    return True


def _pays_to_convert(b: PlanBuilder, filters: Tensor, pixels: int, waste: float) -> bool:
    """Return whether a product on packed weights gains more than moving the channels costs."""
    (_, outputs, inputs, *_), lanes = filters.shape, b.setup.lanes()
    is_fixed = filters.is_constant
    problem = Problem(inputs, outputs, pixels, is_fixed, inputs, uses=0 if is_fixed else pixels)
    (packed, _), *_ = ranked(b.setup, problem, b.disabled)
    moving = _MOVE_CYCLES * (ceil_div(inputs, lanes) + ceil_div(outputs, lanes))
    return packed + moving < waste * inputs * outputs / lanes / 2


def _as_planar_stem(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Sequence[int], out: Mapped
) -> bool:
    """A first layer is so shallow that moving its result's channels would take as long again."""
    is_planar = x.strides[-1] == out.tensor.strides[-1] == 1
    if not (is_planar and suits_planar_stem(b.setup, window, x.shape[1], out.shape[-1])):
        return False
    shape = (out.shape[1], x.shape[1] * window.taps)
    matrix = b.floats(b.reshape(filters, shape), adjacent=-1)
    b.emit("first layer", [x, filters], out, planar_stem(b.setup, x, matrix, out, window, pads))
    return True


def _as_patches(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Sequence[int], out: Mapped
) -> bool:
    """Where a thin image's windows do not overlap, they are the rows of a matrix already."""
    batch, outputs, *sizes = out.shape
    is_thin = x.shape[1] < b.setup.lanes() // 2 and window.taps >= b.setup.lanes()
    if not (is_thin and window.kernel == window.strides == window.spans and not any(pads)):
        return False
    windows, rank = window_view(b, x, window, pads, tuple(sizes)), len(sizes)
    depth = sorted(range(1, 2 + rank), key=lambda axis: -windows.strides[axis])
    left = windows.permute([0, *range(2 + rank, windows.rank), *depth])
    weights = filters.permute([0, *(axis + 1 for axis in depth), 1])
    right = b.copy(weights, Tensor.empty(weights.shape, b.setup.dtype))
    pixels, sums = math.prod(sizes), out
    if batch > 1 and pixels < _FEW_PATCHES:  # the images then share each copy of the weights
        sums = Formula().over(b.new_image(out.shape))
        left, rank, batch, pixels = left.with_axis(0), 1 + rank, 1, batch * pixels
    result = sums.viewed(lambda t: b.reshape(t.move_axis(1, -1), (1, batch, pixels, outputs)))
    call = gathered_product(
        b.setup, left, rank, right.broadcast_to((batch, *right.shape[1:])), result
    )
    b.emit("patches", [x, filters], sums, call)
    if sums is not out:
        b.map([sums.tensor], out)
    return True

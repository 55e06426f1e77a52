"""Operators that go through a matrix of windows: Col2Im and DeformConv."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from convolt.geometry import Window, filter_window, folded_shape, place_windows
from convolt.geometry.grid import GridSampling, check_deformable, undeformed_places
from convolt.kernels.detection.grid_sample import grid_sample
from convolt.kernels.epilogue.mapped import Formula
from convolt.limits import check_memory
from convolt.lower.operators.matmul import multiply
from convolt.lower.registry import lowering
from convolt.plan.bands import Band
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Planned, Static, integers, last_channels
from convolt.plan.windows import sum_windows
from convolt.runtime import Setup, Tensor

_IN_PIXELS = GridSampling("linear", "zeros", is_in_pixels=True)
_COLUMN_BYTES = 2**22  # sampled at a time, so that the product finds them in a cache


@lowering("Col2Im")
def columns_to_image(
    b: PlanBuilder,
    columns: Planned,
    image_shape: Static,
    block_shape: Static,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    sizes, window = (
        tuple(integers(image_shape)),
        Window.checked(integers(block_shape), strides, dilations),
    )
    placement = place_windows(sizes, window, pads)
    shape = folded_shape(columns.shape, sizes, window, placement)
    elements = math.prod(n or 1 for n in shape)
    check_memory(f"a tensor of shape {list(shape)}", b.setup.itemsize * elements)
    windows, out = (
        b.reshape(columns, (*shape[:2], *window.kernel, *placement.output)),
        Tensor.empty(shape),
    )
    sum_windows(b, b.floats(windows), window, placement.before, out, along=-1)
    return out


@lowering("DeformConv", condition=lambda node: len(node.outputs[0].shape or ()) == 4)
def deform_conv(
    b: PlanBuilder,
    x: Planned,
    filters: Planned,
    offsets: Planned,
    bias: Planned | None = None,
    mask: Planned | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Sample each output pixel's taps into a row, and multiply the rows by the filters."""
    window = filter_window(filters.shape, kernel_shape, strides, dilations)
    before, _, counts = place_windows(x.shape[2:], window, pads)
    bias_shape, mask_shape = (None if value is None else value.shape for value in (bias, mask))
    check_deformable(
        x.shape, filters.shape, counts, offsets.shape, bias_shape, mask_shape, (group, offset_group)
    )
    batch, taps, pixels, outputs = x.shape[0], window.taps, math.prod(counts), filters.shape[0]
    image = last_channels(b.floats(x, adjacent=1))
    # These have the pixels on axis 1, to be cut into the same bands as the result.
    shifts = b.reshape(offsets, (batch, offset_group, taps, 2, pixels))
    starts = Formula().then("Add", b.tensor(undeformed_places(window, before, counts)))
    places = b.map([shifts], starts.over(Tensor.empty(shifts.shape))).move_axis(-1, 1)
    gains = (
        None
        if mask is None
        else b.reshape(mask, (batch, offset_group, taps, 1, pixels)).move_axis(-1, 1)
    )
    biased = Formula() if bias is None else Formula().then("Add", b.tensor(bias))
    out = biased.over(Tensor.empty((batch, pixels, outputs)))
    weights, share = b.tensor(filters), outputs // group
    matrices = [_as_matrix(b, weights.slice(0, number * share, share)) for number in range(group)]
    step = max(1, _COLUMN_BYTES // max(1, b.setup.itemsize * taps * x.shape[1]))
    for number, start in itertools.product(range(batch), range(0, pixels, step)):
        cut = functools.partial(
            Band(range(number, number + 1), range(pixels)[start : start + step]).of, axis=1
        )
        rows = _sampled(b, image.slice(0, number, 1), cut(places), gains and cut(gains))
        for part, matrix in enumerate(matrices):
            own = rows.slice(-1, part * filters.shape[1], filters.shape[1])
            result = out.viewed(cut).sliced(2, part * share, share)
            multiply(b, b.reshape(own, (*result.shape[:2], matrix.shape[0])), matrix, result)
    return b.reshape(out.tensor.move_axis(2, 1), (batch, outputs, *counts))


def _sampled(b: PlanBuilder, image: Tensor, places: Tensor, gains: Tensor | None) -> Tensor:
    """Return [pixels, taps, channels] of one image. Places are [1, pixels, groups, taps, 2]."""
    _, pixels, groups, taps, _ = places.shape
    rows, share = Tensor.empty((pixels, taps, image.shape[-1])), image.shape[-1] // groups
    calls = []
    for group in range(groups):
        # The kernel's batch is the taps, which read the same image. It lists the last axis first.
        by_tap = functools.partial(_by_tap, group=group)
        source = image.slice(-1, group * share, share).broadcast_to(
            (taps, *image.shape[1:-1], share)
        )
        scaled = Formula() if gains is None else Formula().then("Mul", by_tap(gains))
        out = scaled.over(rows.slice(-1, group * share, share).move_axis(1, 0))
        calls.append(
            grid_sample(b.setup, _IN_PIXELS, source, by_tap(places).slice(-1, 1, 2, -1), out)
        )
    return b.emit("grid sample", [image], Formula().over(rows), *calls, flops=8 * rows.size)


def _by_tap(x: Tensor, group: int) -> Tensor:
    """View one group of [1, pixels, groups, taps, values] as [taps, pixels, values]."""
    part = x.slice(2, group, 1).permute((0, 2, 3, 1, 4))
    return part.view(part.shape[2:], part.strides[2:])


def _as_matrix(b: PlanBuilder, filters: Tensor) -> Tensor:
    """Return [taps * channels, filters]. Weights are rearranged once, for all plans."""
    moved = filters.permute((2, 3, 1, 0))
    shape = math.prod(moved.shape[:-1]), moved.shape[-1]
    return b.reshape(b.packed(_rearranged, moved) if moved.is_weight else moved, shape)


def _rearranged(setup: Setup, x: Tensor) -> Tensor:
    return Tensor.wrap(np.ascontiguousarray(x.contents()))

"""Plans that spread an image into its windows, and that sum windows back into an image.

An image is [*lead, *spatial], and its windows are [*lead, *kernel, *output].
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt.codegen import ceil_div
from convolt.geometry import Taps, Window
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import as_bits
from convolt.kernels.movement.interleaving import interleaving
from convolt.kernels.movement.planar_fold import planar_fold, suits_planar_fold
from convolt.kernels.sums import RUN
from convolt.plan.builder import PlanBuilder
from convolt.plan.padding import padded_with
from convolt.plan.resampling import resample_into
from convolt.runtime import Shape, Tensor, coalesce


def windows_of(
    b: PlanBuilder, x: Tensor, window: Window, pads: Sequence[int], output: Shape, along: int | None
) -> Tensor:
    """Return a view of the windows: if need be, of a padded copy whose axis along is adjacent.

    Without that axis, a copy is laid out as `new_like` does it.
    """
    lead, margins = x.rank - len(output), {}
    for axis, (pad, count, stride, span) in enumerate(
        zip(pads, output, window.strides, window.spans, strict=True), lead
    ):
        reach, size = (count - 1) * stride + span, x.shape[axis]
        start = min(size, max(0, -pad))
        kept = max(0, min(size, reach - pad) - start)
        x, before = x.slice(axis, start, kept), min(reach, max(0, pad))
        margins[axis] = before, reach - before - kept
    is_apart = along is not None and window.taps > 1 and x.strides[along] != 1
    if is_apart or any(map(any, margins.values())):
        order = None if along is None else sorted(range(x.rank), key=(along % x.rank).__eq__)
        x = padded_with(b, x, margins, b.tensor(np.zeros((), x.dtype)), order)
    return _window_view(x, window, output)


def _window_view(x: Tensor, window: Window, output: Shape) -> Tensor:
    lead = x.rank - len(output)
    steps = x.strides[lead:]
    within, between = (
        [f * step for f, step in zip(factors, steps, strict=True)]
        for factors in (window.dilations, window.strides)
    )
    return x.view(
        (*x.shape[:lead], *window.kernel, *output), (*x.strides[:lead], *within, *between)
    )


def rearrange(b: PlanBuilder, x: Tensor, out: Tensor) -> Tensor:
    """Copy x to out, where one may interleave a few planes of the other, as patches do."""
    is_plain = x.size and x.dtype == out.dtype and x.dtype.itemsize == b.setup.itemsize
    call = interleaving(b.setup, *coalesce([as_bits(x), as_bits(out)])) if is_plain else None
    return b.copy(x, out) if call is None else b.emit("copy", [x], Formula().over(out), call)


def sum_windows(
    b: PlanBuilder, windows: Tensor, window: Window, pads: Sequence[int], out: Tensor, along: int
) -> None:
    """Write the adjoint of `windows_of` into out, whose axis along is adjacent.

    The sums keep each phase of the stride together, so that every tap adds to adjacent elements.
    """
    rank, along = len(window.kernel), along % out.rank
    lead = out.rank - rank
    is_planar = out.rank == 4 and windows.strides[-1] == out.strides[-1] == 1 and along == 3
    if is_planar and suits_planar_fold(window):
        call = planar_fold(b.setup, windows, out, window, pads)
        b.emit("fold", [windows], Formula().over(out), call)
        return
    axes = zip(windows.shape[-rank:], window.spans, window.strides, out.shape[lead:], strict=True)
    are_apart = all(
        span <= stride and (n - 1) * stride + span <= size for n, span, stride, size in axes
    )
    if are_apart and not any(pads):
        if windows.size < out.size:
            b.copy(b.scalar(0), out)
        rearrange(b, windows, _window_view(out, window, windows.shape[-rank:]))
        return
    counts, tables, lengths = windows.shape[-rank:], {}, []
    for axis, (count, stride, span, pad) in enumerate(
        zip(counts, window.strides, window.spans, pads, strict=True), lead
    ):
        lengths.append(ceil_div(max((count - 1) * stride + span, pad + out.shape[axis]), stride))
        padded = np.arange(pad, pad + out.shape[axis])
        tables[axis] = Taps.picking((padded % stride * lengths[-1] + padded // stride).tolist())
    shape = (*out.shape[:lead], *map(math.prod, zip(lengths, window.strides, strict=True)))
    sums = b.copy(
        b.scalar(0),
        Tensor.empty(shape, b.setup.dtype, [*(a for a in range(out.rank) if a != along), along]),
    )
    earlier = None
    for number, tap in enumerate(np.ndindex(*window.kernel)):
        if number and number % RUN == 0:  # one running sum over all taps would drift
            earlier = _added(b, sums, earlier)
            sums = b.copy(b.scalar(0), Tensor.empty(shape, sums.dtype, sums.order))
        part, source = sums, windows
        for axis, (at, dilation, stride) in enumerate(
            zip(tap, window.dilations, window.strides, strict=True)
        ):
            offset, phase = divmod(at * dilation, stride)
            part = part.slice(lead + axis, phase * lengths[axis] + offset, counts[axis])
            source = source.slice(lead + axis, at, 1)
        b.map([b.reshape(source, part.shape)], Formula().then("Add", part).over(part))
    sums = _added(b, sums, earlier)
    if max(window.strides) > 1:
        resample_into(b, sums, tables, Formula().over(out), along)
        return
    for axis, pad in enumerate(pads, lead):
        sums = sums.slice(axis, pad, out.shape[axis])
    b.copy(sums, out)


def _added(b: PlanBuilder, sums: Tensor, earlier: Tensor | None) -> Tensor:
    return sums if earlier is None else b.map([earlier], Formula().then("Add", sums).over(sums))

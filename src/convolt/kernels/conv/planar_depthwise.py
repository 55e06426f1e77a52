"""Depthwise convolution on planar (NCHW) images, with vectors along the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.codegen import Array, Int, Mask, Pointer, Variable, Vec, ceil_div
from convolt.geometry import Window
from convolt.kernels.conv.sliding import readers
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_ROWS = 4
_BLOCK = 8 * _ROWS  # the rows of a task, which share their masks
_MOST_TAPS = 49


def suits_planar(setup: Setup, window: Window, channels: int, width: int) -> bool:
    """Return whether this kernel takes a window, and beats moving the channels last and back."""
    if not (len(window.kernel) == 2 and window.taps <= _MOST_TAPS and window.strides[1] <= 2):
        return False

    def per_element(cycles: float, count: int) -> float:
        return cycles * ceil_div(count, setup.lanes()) / max(1, count)

    shares_rows = window.dilations[0] == 1 and window.taps <= 25
    here = 6 + window.taps * window.strides[1] * (0.8 if shares_rows else 1.3)
    moved = 8 + 0.7 * window.taps + 7 * (1 + math.prod(window.strides))
    return per_element(here, width) < per_element(moved, channels)


def planar_depthwise(
    setup: Setup, x: Tensor, filters: Tensor, out: Mapped, window: Window, pads: Sequence[int]
) -> Call:
    """Convolve [batch, channels, height, width], with adjacent columns, by [channels, *kernel]."""
    batch, channels, height, width = out.shape
    vectors = batch * channels * height * ceil_div(width, setup.lanes())
    work = Work(batch * channels * ceil_div(height, _BLOCK), vectors * (4 + window.taps))
    return _planar_depthwise.call(
        setup, work, window, x=x, filters=filters, out=out.argument(fixed_axes=2), pads=tuple(pads)
    )


@Kernel
def _planar_depthwise(
    k: KernelBuilder,
    window: Window,
    /,
    *,
    x: Array,
    filters: Array,
    out: MappedArray,
    pads: Sequence[Int],
) -> None:
    batch, channels, height, width = out.shape
    (down, across), step = window.kernel, window.strides[1]
    downs = readers(_ROWS, down, window.strides[0], window.dilations[0])

    for image, channel, block in k.tasks(batch, channels, ceil_div(height, _BLOCK)):
        weights = {
            (i, j): filters.at(channel, i, j).broadcast().cast(k.dtype)
            for i in range(down)
            for j in range(across)
        }
        for offset in k.range(0, width, k.lanes):
            left, written = offset * step - pads[1], k.lanes_below(width - offset)
            starts = [left + j * window.dilations[1] for j in range(across)]
            for is_inside in k.either((left >= 0) & (starts[-1] + step * k.lanes <= x.shape[3])):
                masks = [
                    [None] * step if is_inside else columns_inside(k, start, step, x.shape[3])
                    for start in starts
                ]
                for first in k.range(block * _BLOCK, ((block + 1) * _BLOCK).at_most(height), _ROWS):
                    top = first * window.strides[0] - pads[0]
                    sums = [Variable(k.constant(0)) for _ in range(_ROWS)]
                    for shift, uses in downs.items():
                        with k.when((top + shift).within(x.shape[2])):
                            row = x.at(image, channel, top + shift)
                            (row + left + _BLOCK * window.strides[0] * x.strides[2]).prefetch(2)
                            for j, start in enumerate(starts):
                                value = spaced(k, row + start, masks[j])
                                for number, i in uses:
                                    sums[number].set(value.fma(weights[i, j], sums[number].get()))
                    lines = [(first + row).at_most(height - 1) for row in range(_ROWS)]
                    places = [out.at(image, channel, line) for line in lines]
                    column = out.column(places[0], offset, written)
                    column.store_tile(k, places, [total.get() for total in sums])


def columns_inside(k: KernelBuilder, start: Int, step: int, width: Int) -> list[Mask | None]:
    """Return the masks with which `spaced` reads zeros outside a row."""
    firsts = [start + part * k.lanes for part in range(step)]
    return [k.lanes_from(0 - first) & k.lanes_below(width - first) for first in firsts]


def spaced(k: KernelBuilder, start: Pointer, masks: Sequence[Mask | None]) -> Vec:
    """Read a vector of every pixel or, given two masks, of every second."""
    parts = [(start + i * k.lanes).load(mask).cast(k.dtype) for i, mask in enumerate(masks)]
    return parts[0] if len(parts) == 1 else parts[0].shuffle(range(0, 2 * k.lanes, 2), parts[1])

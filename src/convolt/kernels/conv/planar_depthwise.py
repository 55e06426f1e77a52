"""Depthwise convolution on planar (NCHW) images, with vectors along the rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from convolt.codegen import Array, Int, Pointer, Variable, Vec, ceil_div
from convolt.geometry import Window
from convolt.kernels.conv.sliding import readers
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_ROWS = 4
_MOST_TAPS = 49


def suits_planar(setup: Setup, window: Window, width: int) -> bool:
    """Return whether this kernel takes a window, and output rows are wide enough to pay."""
    is_small = len(window.kernel) == 2 and window.taps <= _MOST_TAPS and window.strides[1] <= 2
    return is_small and width >= 1.5 * setup.lanes()


def planar_depthwise(
    setup: Setup, x: Tensor, filters: Tensor, out: Mapped, window: Window, pads: Sequence[int]
) -> Call:
    """Convolve [batch, channels, height, width], with adjacent columns, by [channels, *kernel]."""
    batch, channels, height, width = out.shape
    tasks = batch * channels * ceil_div(height, _ROWS)
    work = Work(tasks, tasks * ceil_div(width, setup.lanes()) * _ROWS * (4 + window.taps))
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

    def load(row: Pointer, start: Int, length: Int, *, is_inside: bool) -> Vec:
        """Read every step-th pixel from start. Those outside the row's length are zero."""
        parts = []
        for first in (start + part * k.lanes for part in range(step)):
            mask = None if is_inside else k.lanes_from(0 - first) & k.lanes_below(length - first)
            parts.append((row + first).load(mask).cast(k.dtype))
        return parts[0] if step == 1 else parts[0].shuffle(range(0, 2 * k.lanes, 2), parts[1])

    for image, channel, band in k.tasks(batch, channels, ceil_div(height, _ROWS)):
        top = band * _ROWS * window.strides[0] - pads[0]
        weights = {
            (i, j): filters.at(channel, i, j).broadcast().cast(k.dtype)
            for i in range(down)
            for j in range(across)
        }
        places = [
            out.at(image, channel, (band * _ROWS + row).at_most(height - 1)) for row in range(_ROWS)
        ]
        for offset in k.range(0, width, k.lanes):
            left = offset * step - pads[1]
            sums = [Variable(k.constant(0)) for _ in places]
            for is_inside in k.either(
                (left >= 0) & (left + window.spans[1] - 1 + step * k.lanes <= x.shape[3])
            ):
                for shift, uses in downs.items():
                    with k.when((top + shift).within(x.shape[2])):
                        row = x.at(image, channel, top + shift)
                        (row + left + _ROWS * window.strides[0] * x.strides[2]).prefetch()
                        values = [
                            load(
                                row, left + j * window.dilations[1], x.shape[3], is_inside=is_inside
                            )
                            for j in range(across)
                        ]
                        for (number, i), (j, value) in itertools.product(uses, enumerate(values)):
                            sums[number].set(value.fma(weights[i, j], sums[number].get()))
            column = out.column(places[0], offset, k.lanes_below(width - offset))
            column.store_tile(k, places, [total.get() for total in sums])

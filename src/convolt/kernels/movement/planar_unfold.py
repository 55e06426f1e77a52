"""Spread planar (NCHW) images into their windows.

Rows can be much shorter than a vector. So each column of taps first gathers its rows end to end in
scratch. The planes of its taps overlap there, and each is then one long copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.codegen import Array, Int, Pointer, ceil_div
from convolt.geometry import Window
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_BAND_BYTES = 96 * 1024  # more than L1 holds, but shorter copies are slow to get going
_FEWEST_ROWS = 4  # of a band, for each that it shares with the next


def suits_planar_unfold(window: Window) -> bool:
    return len(window.kernel) == 2 and window.strides[1] <= 2


def planar_unfold(
    setup: Setup, x: Tensor, windows: Tensor, window: Window, pads: Sequence[int]
) -> Call:
    """Write [batch, channels, *kernel, *output], with dense planes, from adjacent columns."""
    batch, channels, down, across, rows, columns = windows.shape
    (row_step, step), lanes = window.strides, setup.lanes()
    # Taps that are a period apart read the same rows, one lagging behind the other.
    period = row_step // math.gcd(row_step, window.dilations[0])
    lag = period * window.dilations[0] // row_step
    shared = (down - 1) // period * lag
    fitting = _BAND_BYTES // (across * columns * setup.itemsize) - shared
    band = ceil_div(rows, ceil_div(rows, max(1, fitting, _FEWEST_ROWS * shared)))
    pitch = (ceil_div((band + shared) * columns, lanes) + 1) * lanes
    work = Work(
        batch * channels * ceil_div(rows, band),
        batch * channels * window.taps * (10 + 3 * rows * ceil_div(columns, lanes)),
        across * pitch * setup.itemsize,
    )
    geometry = (row_step, *window.dilations, *pads, period, lag)
    return _planar_unfold.call(
        setup, work, step, x=x, windows=windows, geometry=geometry, band=band, pitch=pitch
    )


@Kernel
def _planar_unfold(
    k: KernelBuilder,
    step: int,
    /,
    *,
    x: Array,
    windows: Array,
    geometry: Sequence[Int],
    band: Int,
    pitch: Int,
) -> None:
    batch, channels, down, across, rows, columns = windows.shape
    (height, width), vectors = x.shape[2:], ceil_div(columns, k.lanes)
    row_step, row_dilation, dilation, above, before, period, lag = geometry

    def gather(image: Pointer, top: Int, count: Int, left: Int, target: Pointer) -> None:
        # From right to left, so that what a last vector writes past its row is then overwritten.
        for number in k.range(vectors):
            offset = (vectors - 1 - number) * k.lanes
            starts = [left + offset * step + part * k.lanes for part in range(step)]
            masks = [k.lanes_from(0 - start) & k.lanes_below(width - start) for start in starts]
            for row in k.range(count):
                y = top + row * row_step
                for is_inside in k.either(y.within(height)):
                    value = k.constant(0)
                    if is_inside:
                        line = image + y * x.strides[2]
                        parts = [(line + s).load(m) for s, m in zip(starts, masks, strict=True)]
                        value = parts[0].shuffle(range(0, step * k.lanes, step), parts[-1])
                    (target + row * columns + offset).store(value)

    for image, channel, number in k.tasks(batch, channels, ceil_div(rows, band)):
        first = number * band
        count = (rows - first).at_most(band)
        for phase in k.range(period.at_most(down)):
            taps = ceil_div(down - phase, period)
            top = first * row_step + phase * row_dilation - above
            for j in k.range(across):
                lines, left = count + (taps - 1) * lag, j * dilation - before
                gather(x.at(image, channel), top, lines, left, k.scratch + j * pitch)
            for tap, j in k.grid([taps, across]):
                plane = windows.at(image, channel, phase + tap * period, j, first)
                _copy(k, k.scratch + j * pitch + tap * lag * columns, plane, count * columns)


def _copy(k: KernelBuilder, source: Pointer, target: Pointer, count: Int) -> None:
    """All stores but the first and the last are aligned."""
    for is_short in k.either(count < k.lanes):
        if is_short:
            target.store(source.load(), k.lanes_below(count))
        else:
            last, past = count - k.lanes, target.address() // target.dtype.itemsize % k.lanes
            target.store(source.load())
            for offset in k.range(k.lanes - past, last, k.lanes):
                (target + offset).store((source + offset).load())
            (target + last).store((source + last).load())

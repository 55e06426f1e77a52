"""Sum windows back into planar (NCHW) images: each vector of a row gathers its taps."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.codegen import Array, Variable, ceil_div
from convolt.geometry import Window
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_ROWS = 16  # of a task, which share their masks
_MOST_TAPS = 49


def suits_planar_fold(window: Window) -> bool:
    return len(window.kernel) == 2 and window.taps <= _MOST_TAPS and window.strides[1] <= 2


def planar_fold(
    setup: Setup, windows: Tensor, out: Tensor, window: Window, pads: Sequence[int]
) -> Call:
    """Sum [batch, channels, *kernel, *output] into an image. Both have adjacent columns."""
    batch, channels, height, width = out.shape
    vectors = batch * channels * height * ceil_div(width, setup.lanes())
    work = Work(batch * channels * ceil_div(height, _ROWS), vectors * (4 + window.taps))
    return _planar_fold.call(setup, work, window, tuple(pads), windows=windows, out=out)


@Kernel
def _planar_fold(
    k: KernelBuilder, window: Window, pads: Sequence[int], /, *, windows: Array, out: Array
) -> None:
    batch, channels, height, width = out.shape
    (down, across), (row_step, step), (rows, columns) = *window[:2], windows.shape[-2:]
    # A tap reaches every step-th column, from its phase on, and lags behind its window.
    lags, phases = zip(
        *(divmod(j * window.dilations[1] - pads[1], step) for j in range(across)), strict=True
    )
    for image, channel, block in k.tasks(batch, channels, ceil_div(height, _ROWS)):
        for offset in k.range(0, ceil_div(width, step), k.lanes):
            masks = [k.lanes_from(n - offset) & k.lanes_below(columns + n - offset) for n in lags]
            for y in k.range(block * _ROWS, ((block + 1) * _ROWS).at_most(height)):
                sums = [Variable(k.constant(0)) for _ in range(step)]
                for i in range(down):
                    place = y + (pads[0] - i * window.dilations[0])
                    with k.when(place.within(rows * row_step) & (place % row_step).equals(0)):
                        for j, (lag, phase) in enumerate(zip(lags, phases, strict=True)):
                            line = windows.at(image, channel, i, j, place // row_step)
                            value = (line + (offset - lag)).load(masks[j]).cast(k.dtype)
                            sums[phase].set(sums[phase].get() + value)
                first, last = sums[0].get(), sums[-1].get()
                for part in range(step):
                    pixels = range(part * k.lanes, (part + 1) * k.lanes)
                    joined = first.shuffle([n // step + n % step * k.lanes for n in pixels], last)
                    left = offset * step + part * k.lanes
                    target = out.at(image, channel, y) + left
                    target.store(joined.cast(target.dtype), k.lanes_below(width - left))

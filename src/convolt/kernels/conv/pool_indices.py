"""Max pooling that also says where each maximum lies."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt.codegen import INT32, Array, Int, Variable, ceil_div, every
from convolt.geometry import Window
from convolt.kernels.conv.sliding import lowest
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work


def max_pool_with_indices(
    setup: Setup,
    x: Tensor,
    out: Tensor,
    indices: Tensor,
    window: Window,
    pads: Sequence[int],
    steps: Sequence[int],
) -> Call:
    """Pool [batch, *spatial, channels], with adjacent channels in x and out.

    An index is the sum of x's coordinates, each times its step. It names the window's first NaN,
    else its first maximum, and is -1 if the window lies wholly in the padding.
    """
    *grid, channels = out.shape
    offsets = np.zeros((), np.int64)
    for taps, dilation, step in zip(window.kernel, window.dilations, steps[1:-1], strict=True):
        offsets = np.add.outer(offsets, np.arange(taps) * dilation * step)
    pixel_cycles = 3 * channels + 4 * window.taps * ceil_div(channels, setup.lanes())
    return _max_pool_with_indices.call(
        setup,
        Work(math.prod(grid), math.prod(grid) * pixel_cycles),
        x=x,
        out=out,
        indices=indices,
        axes=tuple(zip(*window, pads, strict=True)),
        steps=tuple(steps),
        offsets=Tensor.wrap(offsets.ravel()),
    )


@Kernel
def _max_pool_with_indices(
    k: KernelBuilder,
    /,
    *,
    x: Array,
    out: Array,
    indices: Array,
    axes: Sequence[tuple[Int, Int, Int, Int]],
    steps: Sequence[Int],
    offsets: Array,
) -> None:
    *grid, channels = out.shape
    kernel, strides, dilations, pads = zip(*axes, strict=True)
    winners = k.local(k.lanes, "int32")
    for image, *point in k.tasks(*grid):
        corner = [at * stride - pad for at, stride, pad in zip(point, strides, pads, strict=True)]
        origin = sum(at * step for at, step in zip((image, *corner), steps[:-1], strict=True))
        for channel, mask in k.vectors(channels):
            best, winner = (
                Variable(k.constant(lowest(out.pointer.dtype))),
                Variable(k.constant(-1, INT32)),
            )
            number = Variable(k.constant(0, INT32))
            for tap in k.grid(kernel):
                pixel = [c + t * d for c, t, d in zip(corner, tap, dilations, strict=True)]
                inside = (at.within(size) for at, size in zip(pixel, x.shape[1:-1], strict=True))
                with k.when(every(inside)):
                    value, held = (
                        (x.at(image, *pixel) + channel).load(mask).cast(k.dtype),
                        best.get(),
                    )
                    is_first_nan = value.is_nan() & held.equals(held)
                    wins = (value > held) | is_first_nan | (winner.get() < 0)
                    best.set(wins.select(value, held))
                    winner.set(wins.select(number.get(), winner.get()))
                number.set(number.get() + 1)
            (out.at(image, *point) + channel).store(best.get().cast(out.pointer.dtype), mask)
            winners.store(winner.get())
            for lane in k.range((channels - channel).at_most(k.lanes)):
                won = (winners + lane).read()
                index = offsets.at(won.at_least(0)).read() + origin + (channel + lane) * steps[-1]
                indices.at(image, *point, channel + lane).write((won < 0).select(won, index))

"""The weight gradient of a depthwise layer, or of one whose groups share a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt.codegen import Array, Int, Variable, ceil_div, every, product_of, unravel
from convolt.geometry import Window
from convolt.kernels.sums import RUN
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_VECTORS = 4  # as many sums as hide the time of a multiply-add
_ENOUGH_TASKS = 16
_FEWEST_PIXELS = 128  # of a slab


def shares_vectors(setup: Setup, groups: int, outputs: int, inputs: int) -> bool:
    """Return whether this kernel takes such groups."""
    is_narrow = inputs == 1 or (setup.lanes() % (2 * inputs) == 0 and setup.itemsize == 4)
    return groups > 1 and inputs == outputs and is_narrow


def slab_count(dy: Tensor) -> int:
    """Return in how many parts to sum. Dy is [batch, *spatial, channels]."""
    pixels, runs = math.prod(dy.shape[:-1]), _run_count(dy)
    wanted = ceil_div(_ENOUGH_TASKS, ceil_div(dy.shape[-1], 64))
    return max(1, min(wanted, pixels // _FEWEST_PIXELS, runs), ceil_div(runs, RUN))


def _run_count(dy: Tensor) -> int:
    return math.prod(dy.shape[:-2]) * ceil_div(dy.shape[-2], RUN)


def depthwise_gradient(
    setup: Setup, x: Tensor, dy: Tensor, out: Tensor, window: Window, pads: Sequence[int]
) -> Call:
    """Images have their channels last and adjacent. Out is [slabs, inputs, taps, channels]."""
    slabs, inputs, taps, channels = out.shape
    needed = ceil_div(channels, setup.lanes())
    vectors = ceil_div(needed, ceil_div(needed, _VECTORS))
    picks = np.arange(setup.lanes()) // inputs * inputs + np.arange(inputs)[:, None]
    return _depthwise_gradient.call(
        setup,
        Work(slabs * ceil_div(needed, vectors), dy.size // channels * needed * inputs * taps * 2),
        vectors,
        inputs > 1,
        x=x,
        dy=dy,
        out=out,
        picks=Tensor.wrap(picks.astype(np.int32)),
        window=tuple(map(tuple, (*window, pads))),
    )


@Kernel
def _depthwise_gradient(
    k: KernelBuilder,
    vectors: int,
    is_grouped: bool,
    /,
    *,
    x: Array,
    dy: Array,
    out: Array,
    picks: Array,
    window: Sequence[Sequence[Int]],
) -> None:
    slabs, inputs, taps, channels = out.shape
    kernel, strides, dilations, pads = window
    *lines, width, _ = dy.shape
    grid, span = (*lines, ceil_div(width, RUN)), vectors * k.lanes
    runs = product_of(grid)

    # For each tap of a row, the outputs that find it inside the image.
    def columns(tap: Int) -> tuple[Int, Int, Int]:
        shift, step = tap * dilations[-1] - pads[-1], strides[-1]
        first, stop = (ceil_div((edge - shift).at_least(0), step) for edge in (0, x.shape[-2]))
        return shift, first, stop.at_most(width)

    for slab, block in k.tasks(slabs, ceil_div(channels, span)):
        masks = {
            block * span + i * k.lanes: k.lanes_below(channels - block * span - i * k.lanes)
            for i in range(vectors)
        }
        for member, tap in k.grid((inputs, taps)):
            for channel, mask in masks.items():
                (out.at(slab, member, tap) + channel).store(k.constant(0), mask)
        for run in k.range(runs * slab // slabs, runs * (slab + 1) // slabs):
            image, *row, piece = unravel(run, grid)
            grads = dy.at(image, *row)
            for across in k.range(kernel[-1]):
                shift, first, stop = columns(across)
                first, stop = first.at_least(piece * RUN), stop.at_most((piece + 1) * RUN)
                for member, *outer in k.grid((inputs, *kernel[:-1])):
                    axes = zip(row, outer, strides, dilations, pads, strict=False)
                    place = [y * s + i * d - pad for y, i, s, d, pad in axes]
                    inside = [y.within(size) for y, size in zip(place, x.shape[1:], strict=False)]
                    with k.when(every([first < stop, *inside])):
                        pixels, lanes = x.at(image, *place, shift), picks.at(member).load()
                        totals = [Variable(k.constant(0)) for _ in masks]
                        for column in k.range(first, stop):
                            pixel = pixels + column * strides[-1] * x.strides[-2]
                            for (channel, mask), total in zip(masks.items(), totals, strict=True):
                                value = (pixel + channel).load(mask)
                                value = value.permute(lanes) if is_grouped else value
                                factor = (grads + column * dy.strides[-2] + channel).load(mask)
                                total.set(value.fma(factor, total.get()))
                        tap = k.integer(0)
                        for index, size in zip((*outer, across), kernel, strict=True):
                            tap = tap * size + index
                        for (channel, mask), total in zip(masks.items(), totals, strict=True):
                            kept = out.at(slab, member, tap) + channel
                            kept.store(kept.load(mask) + total.get(), mask)

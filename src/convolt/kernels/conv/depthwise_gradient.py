"""The weight gradient of a depthwise layer, or of one whose groups share a vector."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from convolt.codegen import (
    Array,
    Int,
    Pointer,
    Variable,
    Vec,
    ceil_div,
    product_of,
    unravel,
)
from convolt.geometry import Window
from convolt.kernels.conv.patch import as_volume, volume_pads
from convolt.kernels.conv.sliding import readers
from convolt.kernels.filler import filler
from convolt.kernels.sums import RUN
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_BLOCK = 4  # vectors of channels in a task
_COLUMNS = 4  # that share their loads
_ENOUGH_TASKS = 16
_FEWEST_PIXELS = 128  # of a slab


def shares_vectors(setup: Setup, groups: int, outputs: int, inputs: int) -> bool:
    """Return whether this kernel takes such groups."""
    is_narrow = inputs == 1 or (setup.lanes() % (2 * inputs) == 0 and setup.itemsize == 4)
    return groups > 1 and inputs == outputs and is_narrow


def slab_count(dy: Tensor, *, is_shared: bool) -> int:
    """Return in how many parts to sum [batch, *spatial, channels]: more, if threads share it."""
    pixels, runs = math.prod(dy.shape[:-1]), _run_count(dy)
    wanted = ceil_div(_ENOUGH_TASKS, ceil_div(dy.shape[-1], 64)) if is_shared else 1
    return max(1, min(wanted, pixels // _FEWEST_PIXELS, runs), ceil_div(runs, RUN))


def _run_count(dy: Tensor) -> int:
    return math.prod(dy.shape[:-2]) * ceil_div(dy.shape[-2], RUN)


def depthwise_gradient(
    setup: Setup, x: Tensor, dy: Tensor, out: Tensor, window: Window, pads: Sequence[int]
) -> Call:
    """Images have their channels last and adjacent. Out is [slabs, inputs, taps, channels]."""
    slabs, inputs, taps, channels = out.shape
    needed = ceil_div(channels, setup.lanes())
    most_sums = setup.target.registers - _COLUMNS - 3
    width = window.kernel[-1]
    across = ceil_div(width, ceil_div(width, most_sums // 2))
    height = window.lifted(3).kernel[1]
    down = height if height * across <= most_sums else 1
    picks = np.arange(setup.lanes()) // inputs * inputs + np.arange(inputs)[:, None]
    return _depthwise_gradient.call(
        setup,
        Work(slabs * ceil_div(needed, _BLOCK), dy.size // channels * needed * inputs * (2 + taps)),
        window.lifted(3),
        (down, across),
        inputs > 1,
        x=as_volume(x),
        dy=as_volume(dy),
        out=out,
        picks=Tensor.wrap(picks.astype(np.int32)),
        pads=volume_pads(pads),
        zeros=filler(setup.dtype, 0.0),
    )


@Kernel
def _depthwise_gradient(
    k: KernelBuilder,
    window: Window,
    held: tuple[int, int],
    is_grouped: bool,
    /,
    *,
    x: Array,
    dy: Array,
    out: Array,
    picks: Array,
    pads: Sequence[Int],
    zeros: Array,
) -> None:
    """Held is the taps, down and across, whose sums stay in registers along a run of pixels."""
    slabs, inputs, taps, channels = out.shape
    (kernel, strides, dilations), (down, across) = window, held
    *lines, width, _ = dy.shape
    grid, span = (*lines, ceil_div(width, RUN)), _BLOCK * k.lanes
    runs = product_of(grid)

    def add_columns(
        sums: list[list[Variable[Vec]]],
        count: int,
        grads: Pointer,
        corner: Sequence[Int],
        channel: Int,
        member: Int,
    ) -> None:
        """Add some pixels of dy, given where their first held tap lies in x."""
        (image, z, top, left), mask = corner, k.lanes_below(channels - channel)
        lanes = picks.at(member).load()
        factors = []
        for column in range(count):
            factors.append((grads + column * dy.strides[3]).load(mask))
            (grads + column * dy.strides[3] + dy.strides[2]).prefetch(2)
        for i, totals in enumerate(sums):
            y = top + i * dilations[1]
            with k.when(y.within(x.shape[2])):
                pixel, reached = x.at(image, z, y, left) + channel, 0
                for shift, uses in readers(count, across, strides[2], dilations[2]).items():
                    pixel, reached = (pixel + x.strides[3] * (shift - reached)).opaque(), shift
                    if i >= down - strides[1] and any(j < strides[2] for _, j in uses):
                        (pixel + strides[1] * x.strides[2]).prefetch(2)
                    value = (
                        (left + shift).within(x.shape[3]).select(pixel, zeros.pointer).load(mask)
                    )
                    value = value.permute(lanes) if is_grouped else value
                    for column, j in uses:
                        totals[j].set(value.fma(factors[column], totals[j].get()))

    for slab, block in k.tasks(slabs, ceil_div(channels, span)):
        vectors = block * span, ((block + 1) * span).at_most(channels), k.lanes
        for member, tap in k.grid((inputs, taps)):
            for channel in k.range(*vectors):
                kept = out.at(slab, member, tap) + channel
                kept.store(k.constant(0), k.lanes_below(channels - channel))
        for run in k.range(runs * slab // slabs, runs * (slab + 1) // slabs):
            image, *row, piece = unravel(run, grid)
            first, stop = piece * RUN, ((piece + 1) * RUN).at_most(width)
            whole = stop - (stop - first) % _COLUMNS
            for channel in k.range(*vectors):
                turns = kernel[0], kernel[1] // down, ceil_div(kernel[2], across)
                for member, deep, high, wide in k.grid((inputs, *turns)):
                    taken = deep, high * down, wide * across
                    axes = zip((*row, k.integer(0)), strides, taken, dilations, pads, strict=True)
                    z, top, left = (t * d - pad + at * s for at, s, t, d, pad in axes)
                    sums = [[Variable(k.constant(0)) for _ in range(across)] for _ in range(down)]
                    with k.when(z.within(x.shape[1])):
                        for start, end, count in ((first, whole, _COLUMNS), (whole, stop, 1)):
                            for column in k.range(start, end, count):
                                grads = dy.at(image, *row, column) + channel
                                corner = image, z, top, left + column * strides[2]
                                add_columns(sums, count, grads, corner, channel, member)
                    number = (deep * kernel[1] + taken[1]) * kernel[2] + taken[2]
                    kept = out.at(slab, member, number) + channel
                    for i, j in itertools.product(range(down), range(across)):
                        place = kept + (i * kernel[2] + j) * out.strides[2]
                        mask = k.lanes_below(channels - channel)
                        if kernel[2] % across:  # the last turn overhangs
                            mask &= k.lanes_below((kernel[2] - taken[2] - j) * k.lanes)
                        place.store(place.load(mask) + sums[i][j].get(), mask)

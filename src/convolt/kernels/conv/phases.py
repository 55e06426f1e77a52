"""Turn a planar image into a channels-last one of half the size, for layers with stride 2.

The four pixels of each square become its channels. A window with stride 2 on the image is then a
smaller window with stride 1, which Winograd's algorithm can take.
"""

from __future__ import annotations

import itertools
import math

from convolt.codegen import Array, ceil_div, transposed
from convolt.kernels.conv.patch import as_volume
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.filler import filler
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.sweeps import tile_sweep
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Shape, Tensor, Work, filled_by


def phased_taps(kernel: Shape, pads: Shape) -> int:
    """Return the side of the square window that stands for the last two axes of a kernel."""
    return max(
        ceil_div(taps + pad % 2, 2) for taps, pad in zip(kernel[-2:], pads[-2:], strict=True)
    )


def phased_filters(setup: Setup, filters: Tensor, pads: Shape) -> Tensor:
    """Rearrange [1, outputs, inputs, *kernel] for the image that `split_phases` makes.

    The outputs are adjacent in memory, which is quickest for the tiles that are computed directly.
    """
    _, outputs, inputs, *depth, height, width = filters.shape
    taps, top, left = phased_taps(filters.shape, pads), pads[-2] % 2, pads[-1] % 2
    joined = Tensor.empty((1, 4 * inputs, *depth, taps, taps, outputs), filters.dtype)
    zeros = filler(joined.dtype, 0.0).view(joined.shape, (0,) * joined.rank)
    calls = [elementwise(setup, zeros, Formula().over(joined))]
    for phase, firsts in enumerate(itertools.product(range(2), repeat=2)):
        source, place = filters.move_axis(1, -1), joined.slice(1, phase, inputs, 4)
        for axis, first, pad, size in zip(
            (-3, -2), firsts, (top, left), (height, width), strict=True
        ):
            own = range((first - pad) % 2, size, 2)
            source = source.slice(axis, own.start, len(own), 2)
            place = place.slice(axis, (own.start + pad) // 2, len(own))
        calls.append(elementwise(setup, source, Formula().over(place)))
    return filled_by(joined, *calls).move_axis(-1, 1)


def split_phases(setup: Setup, x: Tensor, out: Tensor) -> Call:
    """Both are [batch, *spatial, channels]. X has adjacent columns, and out whole vectors."""
    x, out = as_volume(x), as_volume(out)
    *lead, width, channels = out.shape
    work = Work(
        math.prod(lead),
        6 * out.size / channels * ceil_div(channels, setup.lanes()),
        sweep=lambda: tile_sweep(
            [x], Formula().over(out), 1, lambda rows: (2 * rows, 2 * rows + 1), (1, width)
        ),
    )
    return _split_phases.call(setup, work, x.shape[-1], x=x, out=out)


@Kernel
def _split_phases(k: KernelBuilder, channels: int, /, *, x: Array, out: Array) -> None:
    *lead, width, _ = out.shape
    for image, z, y in k.tasks(*lead):
        for left in k.range(0, width, k.lanes):
            phases = []
            for channel, down in itertools.product(range(channels), range(2)):
                line = x.at(image, z, 2 * y + down, 0, channel)
                length = (2 * y + down < x.shape[2]).select(x.shape[3], k.integer(0))
                starts = 2 * left, 2 * left + k.lanes
                first, second = ((line + at).load(k.lanes_below(length - at)) for at in starts)
                phases += [first.shuffle(range(at, 2 * k.lanes, 2), second) for at in (0, 1)]
            phases += [k.constant(0)] * (-len(phases) % k.lanes)
            for start in range(0, len(phases), k.lanes):
                pixels = transposed(phases[start : start + k.lanes])
                for offset in reversed(range(k.lanes)):  # a surplus pixel is then overwritten
                    place = out.at(image, z, y, (left + offset).at_most(width - 1))
                    (place + start).store(pixels[offset])

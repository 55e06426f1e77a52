"""A network's first convolution: few channels, read straight from a planar (NCHW) image.

The input rows under a stretch of one output row are copied, with their padding, into scratch.
Every tap of every pixel is then at a constant offset. Of bytes, a pixel's channels are
joined into words on the way.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convolt.codegen import Array, Int, ceil_div, stacked
from convolt.geometry import Window
from convolt.kernels.conv.patch import as_volume, volume_pads
from convolt.kernels.conv.pixels import prefetch_places
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.packing import pack_panels, pack_words
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN, Panels, Tile, tile_cycles, tile_rows
from convolt.kernels.sweeps import tile_sweep, window_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_MOST_CHANNELS = 4
_WIDEST_STEP = 64  # for the stride and the span, which size the scratch
_TILES_PER_STRETCH = 10


@dataclass(frozen=True)
class StemSchedule:
    rows: int
    panels: Panels
    line: int
    """The elements of scratch for one input row."""
    dot: Dot | None


def suits_stem(channels: int, window: Window) -> bool:
    is_shallow = channels <= _MOST_CHANNELS and channels * window.taps <= LONGEST_PLAIN_RUN
    return is_shallow and max(*window.strides, *window.spans) <= _WIDEST_STEP


def pack_stem(setup: Setup, panels: Panels, filters: Tensor, dot: Dot | None) -> Tensor:
    """Pack [1, channels, *kernel, outputs]."""
    if dot is None:
        return pack_panels(setup, panels, [filters])
    shape = (1, ceil_div(filters.shape[1], dot.value), *filters.shape[2:])
    return pack_words(setup, panels, shape, lambda: dot.words(filters.contents(), 1))


def stem(
    setup: Setup,
    x: Tensor,
    weights: Tensor,
    panels: Panels,
    out: Mapped,
    window: Window,
    pads: Sequence[int],
    dot: Dot | None = None,
    zero: Tensor | None = None,
) -> Call:
    """Convolve [batch, *spatial, channels], where x has adjacent columns and out adjacent channels.

    Bytes come with their zero point.
    """
    read = window_rows(window, pads)
    x, out, window = as_volume(x), out.viewed(as_volume), window.lifted(3)
    *lead, width, channels = out.shape
    rows = tile_rows(setup, panels, width, most=10)
    span = (rows * _TILES_PER_STRETCH - 1) * window.strides[2] + window.spans[2]
    line = ceil_div(span, panels.lanes) * panels.lanes
    lines = ceil_div(x.shape[-1], dot.value if dot else 1) * window.kernel[0] * window.kernel[1]
    tiles = math.prod(lead) * ceil_div(width, rows) * panels.count(channels)
    stretches = ceil_div(width, rows * _TILES_PER_STRETCH)
    work = Work(
        math.prod(lead) * stretches,
        tiles * (40 + weights.shape[2] * tile_cycles(rows, panels)),
        scratch_bytes=setup.itemsize * lines * line,
        sweep=read and (lambda: tile_sweep([x], out, stretches, read, (1, width))),
    )
    return _stem.call(
        setup,
        work,
        window,
        StemSchedule(rows, panels, line, dot),
        x=x,
        zeros=() if zero is None else (zero,),
        weights=weights,
        out=out.argument(),
        pads=volume_pads(pads),
        offsets=_tap_offsets(lines, line, window.kernel[2], window.dilations[2]),
    )


@functools.lru_cache(maxsize=64)
def _tap_offsets(lines: int, line: int, taps: int, dilation: int) -> Tensor:
    pairs = itertools.product(range(lines), range(taps))
    return Tensor.wrap(np.array([row * line + tap * dilation for row, tap in pairs], np.int64))


@Kernel
def _stem(
    k: KernelBuilder,
    window: Window,
    schedule: StemSchedule,
    /,
    *,
    x: Array,
    zeros: Sequence[Array],
    weights: Array,
    out: MappedArray,
    pads: Sequence[Int],
    offsets: Array,
) -> None:
    batch, depth, height, width, channels = out.shape
    rows, panel_width, stride = schedule.rows, schedule.panels.width, window.strides[2]
    stretch = rows * _TILES_PER_STRETCH
    for image, z, y, number in k.tasks(batch, depth, height, ceil_div(width, stretch)):
        left = number * stretch
        count = (width - left).at_most(stretch)
        corner = [
            at * s - pad for at, s, pad in zip((z, y, left), window.strides, pads, strict=True)
        ]
        _copy_lines(
            k, x, zeros, image, corner, (count - 1) * stride + window.spans[2], window, schedule
        )
        start = out.at(image, z, y)
        for panel in k.range(weights.shape[1]):
            for masks in schedule.panels.masks(k, channels - panel * panel_width):
                for first in k.range(0, count, rows):
                    channel, filters = panel * panel_width, weights.at(0, panel)
                    tile = Tile(k, rows, schedule.panels, masks, out.biases(start, channel, masks))
                    tile.start_from_bias()
                    places = [out.moved(start, 3, left + first + row) for row in range(rows)]
                    prefetch_places(out, places, channel, len(masks))
                    for tap in k.range(offsets.shape[0]):
                        inputs = k.scratch + first * stride + (offsets.pointer + tap).read()
                        tile.step(
                            [inputs + row * stride for row in range(rows)],
                            filters + tap * panel_width,
                            schedule.dot,
                        )
                    columns = [(left + first + row).at_most(width - 1) for row in range(rows)]
                    tile.store(out, [out.moved(start, 3, c) for c in columns], channel)


def _copy_lines(
    k: KernelBuilder,
    x: Array,
    zeros: Sequence[Array],
    image: Int,
    corner: Sequence[Int],
    length: Int,
    window: Window,
    schedule: StemSchedule,
) -> None:
    _, depth, height, width, channels = x.shape
    front, top, left = corner
    count = schedule.dot.value if schedule.dot else 1
    for word, i, j in k.grid((ceil_div(channels, count), *window.kernel[:2])):
        z, y = front + i * window.dilations[0], top + j * window.dilations[1]
        present = (z.within(depth) & y.within(height)).select(width, k.integer(0))
        planes = [(word * count + part).at_most(channels - 1) for part in range(count)]
        sources = [x.at(image, z, y, 0, plane) + left for plane in planes]
        line = k.scratch + ((word * window.kernel[0] + i) * window.kernel[1] + j) * schedule.line
        for offset in k.range(0, length, k.lanes):
            column = left + offset
            for source in sources:
                (source + offset + window.strides[1] * x.strides[2]).prefetch(2)
            for is_inside in k.either((column >= 0) & (column + k.lanes <= present)):
                mask = (
                    None
                    if is_inside
                    else k.lanes_from(0 - column) & k.lanes_below(present - column)
                )
                values = [(source + offset).load(mask) for source in sources]
                if zeros and mask is not None:
                    values = [mask.select(v, zeros[0].pointer.broadcast()) for v in values]
                (line + offset).store(stacked(values) if zeros else values[0].cast(k.dtype))

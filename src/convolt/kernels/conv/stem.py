"""A network's first convolution: few channels, read straight from a planar (NCHW) image.

The input rows under a stretch of one output row are copied, with their padding, into scratch.
Every tap of every pixel is then at a constant offset. Of bytes, a pixel's channels are
joined into words on the way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from convolt.codegen import Array, Int, Pointer, Vec, ceil_div, stacked
from convolt.geometry import Window
from convolt.kernels.conv.patch import as_volume, volume_pads
from convolt.kernels.conv.pixels import prefetch_places
from convolt.kernels.conv.sliding import readers
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.packing import pack_panels, pack_words
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN, Panels, Tile, tile_cycles, tile_rows
from convolt.kernels.sweeps import tile_sweep, window_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_MOST_CHANNELS = 4
_WIDEST_STEP = 64  # for the stride and the span, which size the scratch
_TILES_PER_STRETCH = 10
_MOST_UNROLLED = 7  # rows of a window


@dataclass(frozen=True)
class StemSchedule:
    rows: int
    panels: Panels
    line: int
    """The elements of scratch for one input row."""
    dot: Dot | None


def suits_stem(channels: int, window: Window, most_channels: int = _MOST_CHANNELS) -> bool:
    is_shallow = channels <= most_channels and channels * window.taps <= LONGEST_PLAIN_RUN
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
        lines=lines,
    )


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
    lines: Int,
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
                    _multiply(k, tile, k.scratch + first * stride, filters, lines, window, schedule)
                    columns = [(left + first + row).at_most(width - 1) for row in range(rows)]
                    tile.store(out, [out.moved(start, 3, c) for c in columns], channel)


def _multiply(
    k: KernelBuilder,
    tile: Tile,
    start: Pointer,
    filters: Pointer,
    lines: Int,
    window: Window,
    schedule: StemSchedule,
) -> None:
    """A short row of taps is straight-line code, whose pixels then share their loads."""
    taps, stride, dilation = (axis[2] for axis in window)
    fits = (taps + schedule.rows) * schedule.panels.vectors + 2 <= k.target.registers
    unrolled, width = taps if fits else 1, schedule.panels.width
    for line, first in k.grid((lines, taps // unrolled)):
        inputs = start + (line * schedule.line + first * dilation)
        weights = filters + (line * taps + first) * width
        loaded = [
            [
                (weights + (tap * width + index * k.lanes)).load()
                for index in range(len(tile.sums[0]))
            ]
            for tap in range(unrolled)
        ]
        for offset, uses in readers(schedule.rows, unrolled, stride, dilation).items():
            element = (inputs + offset).broadcast()
            for row, tap in uses:
                for vector, total in zip(loaded[tap], tile.sums[row], strict=True):
                    total.set((schedule.dot or Vec.fma)(element, vector, total.get()))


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
    padding = zeros[0].pointer.broadcast() if zeros else k.constant(0, x.pointer.dtype)
    for offset in k.range(0, length, k.lanes):
        column = left + offset
        for is_inside in k.either((column >= 0) & (column + k.lanes <= width)):
            mask = None if is_inside else k.lanes_from(0 - column) & k.lanes_below(width - column)
            for word, i in k.grid((ceil_div(channels, count), window.kernel[0])):
                z, first = front + i * window.dilations[0], word * window.kernel[0] + i
                planes = [(word * count + part).at_most(channels - 1) for part in range(count)]
                starts = [x.at(image, z, top, 0, plane) + column for plane in planes]
                present = z.within(depth).select(height, k.integer(0))
                down = window.kernel[1]
                for j in range(down) if down <= _MOST_UNROLLED else k.range(down):
                    line = k.scratch + offset + (first * down + j) * schedule.line
                    shift = j * window.dilations[1]
                    for has_row in k.either((top + shift).within(present)):
                        sources = [start + shift * x.strides[2] for start in starts]
                        values = [padding] * count
                        if has_row:
                            for source in sources:
                                (source + window.strides[1] * x.strides[2]).prefetch(2)
                            values = [source.load(mask) for source in sources]
                        if zeros and mask is not None:
                            values = [mask.select(value, padding) for value in values]
                        line.store(stacked(values) if zeros else values[0].cast(k.dtype))

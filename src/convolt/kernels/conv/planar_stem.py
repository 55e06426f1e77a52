"""A first layer whose result is planar (NCHW) too, with vectors along the rows.

The windows under a stretch of one output row are spread out in scratch, a line for each tap. The
weights are broadcast from where they lie.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from convolt.codegen import Array, Int, Pointer, ceil_div, unravel
from convolt.geometry import Window
from convolt.kernels.conv.planar_depthwise import columns_inside, spaced
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products.tile import Panels, Tile, tile_cycles, tile_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_DEEPEST = 64  # beyond this, spreading the windows costs more than moving the result would
_SPREAD_BYTES = 96 * 1024  # which stay in L2, while a few planes at a time are written in long runs
_SPREAD_CYCLES = 3  # per vector
_MOST_TILE_ROWS = 8  # each takes a general-purpose register


def suits_planar_stem(setup: Setup, window: Window, channels: int, width: int) -> bool:
    lanes = setup.lanes()
    is_small = len(window.kernel) == 2 and channels <= 4 and channels * window.taps <= _DEEPEST
    return is_small and window.strides[1] <= 2 and width >= 0.75 * ceil_div(width, lanes) * lanes


def planar_stem(
    setup: Setup, x: Tensor, filters: Tensor, out: Mapped, window: Window, pads: Sequence[int]
) -> Call:
    """Convolve an image with adjacent columns by contiguous [outputs, channels * taps]."""
    batch, outputs, height, width = out.shape
    needed, depth = ceil_div(width, setup.lanes()), filters.shape[1]

    def tile(vectors: int) -> tuple[float, Panels, int]:
        panels = Panels(setup.lanes(), vectors, vectors, is_ragged=True)
        rows = tile_rows(setup, panels, outputs, _MOST_TILE_ROWS)
        products = ceil_div(outputs, rows) * tile_cycles(rows, panels)
        return ceil_div(needed, vectors) * (products + _SPREAD_CYCLES * vectors), panels, rows

    widths = range(5 if setup.target.registers >= 32 else 2, 0, -1)
    cycles, panels, rows = min(map(tile, widths), key=lambda option: option[0])
    stretch_bytes = setup.itemsize * depth * panels.width
    together = max(1, _SPREAD_BYTES // max(1, stretch_bytes))
    work = Work(
        batch * ceil_div(height * panels.count(width), together),
        batch * height * (depth + 4) * cycles,
        together * stretch_bytes,
    )
    return _planar_stem.call(
        setup,
        work,
        window,
        panels,
        rows,
        x=x,
        filters=filters,
        out=out.argument(),
        pads=tuple(pads),
        together=together,
    )


@Kernel
def _planar_stem(
    k: KernelBuilder,
    window: Window,
    panels: Panels,
    rows: int,
    /,
    *,
    x: Array,
    filters: Array,
    out: MappedArray,
    pads: Sequence[Int],
    together: Int,
) -> None:
    batch, outputs, height, width = out.shape
    across, depth = ceil_div(width, panels.width), filters.shape[1]

    def stretches(task: Int) -> Iterator[tuple[Int, Int, Pointer]]:
        """Loop over a task's stretches, giving the row, the first column and the scratch."""
        first = task * together
        for index in k.range((height * across - first).at_most(together)):
            y, number = unravel(first + index, (height, across))
            yield y, number * panels.width, k.scratch + index * depth * panels.width

    for image, task in k.tasks(batch, ceil_div(height * across, together)):
        for y, left, lines in stretches(task):
            _spread(
                k, x, image, y * window.strides[0] - pads[0], left, pads[1], window, panels, lines
            )
        for first in k.range(0, outputs, rows):
            channels = [(first + row).at_most(outputs - 1) for row in range(rows)]
            weights = [filters.at(channel) for channel in channels]
            for y, left, lines in stretches(task):
                masks = [k.lanes_below(width - left - i * k.lanes) for i in range(panels.vectors)]
                tile, places = Tile(k, rows, panels, masks), [out.at(image, c, y) for c in channels]
                for place, i in itertools.product(places, range(panels.vectors)):
                    out.prefetch(place, left + panels.width + i * k.lanes, 2)
                tile.accumulate(weights, lines, depth, panels.width)
                tile.store(out, places, left)


def _spread(
    k: KernelBuilder,
    x: Array,
    image: Int,
    top: Int,
    left: Int,
    pad: Int,
    window: Window,
    panels: Panels,
    lines: Pointer,
) -> None:
    (down, across), step = window.kernel, window.strides[1]
    for j, offset in k.grid((across, panels.vectors)):
        start = (left + offset * k.lanes) * step - pad + j * window.dilations[1]
        masks = columns_inside(k, start, step, x.shape[3])
        for channel in k.range(x.shape[1]):
            for i in range(down):
                y, tap = top + i * window.dilations[0], (channel * down + i) * across + j
                line = lines + tap * panels.width + offset * k.lanes
                for is_inside in k.either(y.within(x.shape[2])):
                    row = x.at(image, channel, y) + start
                    for part in range(step if is_inside and i >= down - window.strides[0] else 0):
                        (row + 2 * window.strides[0] * x.strides[2] + part * k.lanes).prefetch(2)
                    line.store(spaced(k, row, masks) if is_inside else k.constant(0))

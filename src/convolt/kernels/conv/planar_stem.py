"""A first layer whose result is planar (NCHW) too, with vectors along the rows.

The windows under a stretch of one output row are spread out in scratch, a line for each tap. The
weights are broadcast from where they lie.
"""

from __future__ import annotations

from collections.abc import Sequence

from convolt.codegen import Array, Int, ceil_div
from convolt.geometry import Window
from convolt.kernels.conv.planar_depthwise import columns_inside, spaced
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products.tile import Panels, Tile, tile_cycles, tile_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_DEEPEST = 64  # beyond this, spreading the windows costs more than moving the result would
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
    needed, widest = ceil_div(width, setup.lanes()), 4 if setup.target.registers >= 32 else 2
    vectors = ceil_div(needed, ceil_div(needed, widest))
    panels = Panels(setup.lanes(), vectors, vectors, is_ragged=True)
    rows = tile_rows(setup, panels, outputs, _MOST_TILE_ROWS)
    tasks, depth = batch * height * panels.count(width), filters.shape[1]
    work = Work(
        tasks,
        tasks * (depth + 4) * ceil_div(outputs + rows, rows) * tile_cycles(rows, panels),
        setup.itemsize * depth * panels.width,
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
) -> None:
    batch, outputs, height, width = out.shape
    for image, y, stretch in k.tasks(batch, height, ceil_div(width, panels.width)):
        left = stretch * panels.width
        _spread(k, x, image, y * window.strides[0] - pads[0], left, pads[1], window, panels)
        masks = [k.lanes_below(width - left - i * k.lanes) for i in range(panels.vectors)]
        for first in k.range(0, outputs, rows):
            channels = [(first + row).at_most(outputs - 1) for row in range(rows)]
            tile, weights = Tile(k, rows, panels, masks), [filters.at(c) for c in channels]
            for channel in channels:
                for i in range(panels.vectors):
                    out.prefetch(out.at(image, channel, y), left + panels.width + i * k.lanes, 2)
            tile.accumulate(weights, k.scratch, filters.shape[1], panels.width)
            tile.store(out, [out.at(image, channel, y) for channel in channels], left)


def _spread(
    k: KernelBuilder,
    x: Array,
    image: Int,
    top: Int,
    left: Int,
    pad: Int,
    window: Window,
    panels: Panels,
) -> None:
    (down, across), step = window.kernel, window.strides[1]
    for j, offset in k.grid((across, panels.vectors)):
        start = (left + offset * k.lanes) * step - pad + j * window.dilations[1]
        masks = columns_inside(k, start, step, x.shape[3])
        for channel in k.range(x.shape[1]):
            for i in range(down):
                y, tap = top + i * window.dilations[0], (channel * down + i) * across + j
                line = k.scratch + tap * panels.width + offset * k.lanes
                for is_inside in k.either(y.within(x.shape[2])):
                    row = x.at(image, channel, y) + start
                    line.store(spaced(k, row, masks) if is_inside else k.constant(0))

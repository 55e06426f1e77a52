"""Direct convolution and matrix products: implicit im2col on channels-last tensors.

A tile is a run of pixels in row-major order, so small maps waste little. Taps that lie in the
padding for a whole tile are skipped. Without a window this is a matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from convolt.codegen import (
    Array,
    Int,
    Variable,
    ceil_div,
    product,
)
from convolt.geometry import Window
from convolt.kernels.conv.pixels import (
    Pixels,
    block_tiles,
    consecutive,
    prefetch_tile,
    read_pixels,
    tile_places,
)
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products.tile import (
    LONGEST_PLAIN_RUN,
    Panels,
    Prefetcher,
    Tile,
    tile_cycles,
    tile_rows,
)
from convolt.kernels.sums import guard_sums
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work


@dataclass(frozen=True)
class DirectSchedule:
    rows: int
    panels: Panels
    is_packed: bool
    is_long: bool


def direct_panels(setup: Setup, depth: int, channels: int, depth_unit: int = 1) -> Panels:
    """Return panels narrow enough to stay in L2 while pixels stream past."""
    panels = Panels.derive(setup, channels)
    is_large = 4 * depth * panels.width > setup.target.l2_bytes * 0.6
    return (
        Panels.derive(setup, channels, 2)
        if is_large
        else panels.folded(setup, channels, depth_unit)
    )


def direct(
    setup: Setup,
    sources: Sequence[Tensor],
    weights: Tensor,
    panels: Panels,
    out: Mapped,
    window: Window | None = None,
    pads: Sequence[int] = (),
    *,
    is_packed: bool = True,
) -> Call:
    """Multiply. Sources and out are [groups, batch, *spatial, channels], with adjacent channels.

    The input is the sources joined along their channels. Weights come from `pack_panels` or
    `Panels.view`, their depth ordered by source, tap and channel.
    """
    reading = read_pixels(setup, sources, out, window, pads)
    groups, *grid, channels = reading.out.shape
    pixels, depth = math.prod(grid), weights.shape[2]
    schedule = DirectSchedule(
        tile_rows(setup, panels, pixels), panels, is_packed, depth > LONGEST_PLAIN_RUN
    )
    tiles = ceil_div(pixels, schedule.rows)
    per_pixel = sum(source.shape[-1] for source in sources)
    block = block_tiles(setup, tiles, 4 * schedule.rows * per_pixel, 4 * depth * channels)
    tasks = ceil_div(tiles, block) * groups * panels.count(channels) * block
    return _direct.call(
        setup,
        Work(
            tasks,
            tasks * (40 + depth * tile_cycles(schedule.rows, panels)),
            sweep=reading.sweep(panels.count(channels) * block, block * schedule.rows),
        ),
        schedule,
        pixels=reading.argument,
        weights=weights,
        out=reading.out.argument(fixed_axes=1),
        block=block,
    )


@Kernel
def _direct(
    k: KernelBuilder,
    schedule: DirectSchedule,
    /,
    *,
    pixels: Pixels,
    weights: Array,
    out: MappedArray,
    block: Int,
) -> None:
    groups, *grid, channels = out.shape
    rows, width = schedule.rows, schedule.panels.width
    tiles = ceil_div(product(grid), rows)
    row_stride = schedule.panels.pitch if schedule.is_packed else weights.strides[2]
    tasks = ceil_div(tiles, block), groups, weights.shape[1], block
    for (number, group, panel), start, stop in k.runs(*tasks):
        filters = weights.at(group, panel)
        pace = ceil_div(k.integer(schedule.panels.pitch * schedule.panels.fold), block)
        ahead = Prefetcher(
            filters + weights.strides[1] + start * (weights.strides[1] // block), pace
        )
        for masks in schedule.panels.masks(k, channels - panel * width):
            for index in k.range(number * block + start, (number * block + stop).at_most(tiles)):
                first, channel = index * rows, panel * width
                prefetch_tile(out, group, first, rows, channel, len(masks))
                tile, row = Tile(k, rows, schedule.panels, masks), Variable(filters)
                tile.start_from_bias(out, out.at(group), channel)
                points = consecutive(first, rows, grid)
                totals = [total for sums in tile.sums for total in sums]
                guard = guard_sums(k, totals, is_long=schedule.is_long)
                for inputs, depth, is_inside in pixels.segments(k, group, points):
                    for skipped, length in guard.runs(depth):
                        with k.when(is_inside):
                            run = [pointer + skipped for pointer in inputs]
                            tile.accumulate(run, row.get(), length, row_stride, [ahead])
                        row.set(row.get() + length * row_stride)
                guard.finish()
                tile.store(out, tile_places(out, group, first, rows), channel)

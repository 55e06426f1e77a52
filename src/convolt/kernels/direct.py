"""Direct convolution and matrix products: implicit im2col on channels-last tensors.

A tile is a run of pixels in row-major order, so small maps waste little. Each pixel has its own
pointer, which for a tap in the padding points at zeros. Without a window this is a matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convolt.codegen import (
    Array,
    Int,
    Pointer,
    Table,
    Target,
    Variable,
    ceil_div,
    every,
    product,
    some,
    unravel,
)
from convolt.geometry import Window
from convolt.kernels.mapped import Formula, Mapped, MappedArray, coalesce_mapped
from convolt.kernels.patch import filler
from convolt.kernels.tile import Panels, Prefetcher, Tile, tile_cycles, tile_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Tensor, Work

_Axis = tuple[Int, Int, Int, Int]  # taps, stride, dilation, padding before


@dataclass(frozen=True)
class Schedule:
    rows: int
    panels: Panels
    is_packed: bool


def direct_panels(target: Target, depth: int, channels: int) -> Panels:
    """Return panels narrow enough to stay in L2 while pixels stream past."""
    panels = Panels.derive(target, channels)
    is_large = 4 * depth * panels.width > target.l2_bytes * 0.6
    return Panels.derive(target, channels, 2) if is_large else panels


def direct(
    target: Target,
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

    The input is the sources joined along their channels. Weights come from `Panels.pack` or
    `Panels.view`, their depth ordered by source, tap and channel.
    """
    axes: tuple[tuple[int, ...], ...] = ()
    if window is None:
        items = [out, *(Formula().over(source) for source in sources)]
        out, *items = coalesce_mapped(items, 1, len(out.shape) - 1)
        sources = [item.tensor for item in items]
    else:
        axes = tuple(zip(*window, pads, strict=True))
    groups, *grid, channels = out.shape
    pixels, depth = math.prod(grid), weights.shape[2]
    schedule = Schedule(tile_rows(target, panels, pixels), panels, is_packed)
    tiles = ceil_div(pixels, schedule.rows)
    per_pixel = sum(source.shape[-1] for source in sources)
    block = _block_tiles(target, tiles, 4 * schedule.rows * per_pixel, 4 * depth * channels)
    tasks = ceil_div(tiles, block) * groups * panels.count(channels) * block
    return _direct.call(
        target,
        Work(tasks, tasks * (40 + depth * tile_cycles(schedule.rows, panels.vectors))),
        schedule,
        sources=list(sources),
        weights=weights,
        out=out.argument(fixed_axes=1),
        axes=axes,
        zeros=filler(0.0, per_pixel if axes else 0),
        block=block,
    )


def _block_tiles(target: Target, tiles: int, tile_bytes: int, weight_bytes: int) -> int:
    """Return how many tiles meet one panel before the next panel's turn."""
    # Small weights stay in L2 anyway, so a block need only fit L1. Large ones are read per block.
    budget = 16 * 1024 if weight_bytes <= target.l2_bytes // 8 else target.l2_bytes // 2
    blocks = ceil_div(tiles, max(4, budget // max(1, tile_bytes)))
    if blocks > 1 or tiles * tile_bytes > weight_bytes:
        blocks += blocks % 2  # threads then divide the pixels, not the weights
    return max(1, ceil_div(tiles, max(1, blocks)))


@Kernel
def _direct(
    k: KernelBuilder,
    schedule: Schedule,
    /,
    *,
    sources: Table[Array],
    weights: Array,
    out: MappedArray,
    axes: Sequence[_Axis],
    zeros: Array,
    block: Int,
) -> None:
    groups, *grid, channels = out.shape
    rows, width = schedule.rows, schedule.panels.width
    pixels = product(grid)
    tiles = ceil_div(pixels, rows)
    row_stride = width if schedule.is_packed else weights.strides[2]
    tasks = ceil_div(tiles, block), groups, weights.shape[1], block
    for (number, group, panel), start, stop in k.runs(*tasks):
        filters = weights.at(group, panel)
        pace = ceil_div(k.integer(width), block)
        ahead = Prefetcher(filters + weights.strides[1] + start * pace * weights.shape[2], pace)
        for masks in schedule.panels.masks(k, channels - panel * width):
            for index in k.range(number * block + start, (number * block + stop).at_most(tiles)):
                points = _consecutive(index * rows, rows, grid)
                tile, row = Tile(k, rows, masks), Variable(filters)
                for source in k.rows(sources):
                    depth = source.shape[-1]
                    for inputs in _taps(k, source, group, points, axes, zeros, row, row_stride):
                        tile.accumulate(inputs, row.get(), depth, row_stride, ahead)
                tile.store(out, [out.at(group, *point) for point in points], panel * width)


def _consecutive(first: Int, count: int, grid: Sequence[Int]) -> list[list[Int]]:
    """Return the coordinates of count pixels. Those past the end repeat the last."""
    if len(grid) == 1:
        return [[(first + offset).at_most(grid[0] - 1)] for offset in range(count)]
    points, pixels, zero = [unravel(first, grid)], product(grid), first * 0
    for offset in range(1, count):
        point, carry = list(points[-1]), first + offset < pixels
        for axis in reversed(range(len(grid))):
            moved = carry.select(point[axis] + 1, point[axis])
            carry = moved.equals(grid[axis])
            point[axis] = carry.select(zero, moved)
        points.append(point)
    return points


def _taps(
    k: KernelBuilder,
    source: Array,
    group: Int,
    points: Sequence[Sequence[Int]],
    axes: Sequence[_Axis],
    zeros: Array,
    row: Variable[Pointer],
    row_stride: Int | int,
) -> Iterator[list[Pointer]]:
    """Loop over the taps, giving each pixel's input, and move row through their weights."""
    if not axes:
        yield [source.at(group, *point) for point in points]
        row.set(row.get() + source.shape[-1] * row_stride)
        return
    corners = [
        [at * stride - pad for at, (_, stride, _, pad) in zip(point[1:], axes, strict=True)]
        for point in points
    ]
    origins = [source.at(group, p[0], *corner) for p, corner in zip(points, corners, strict=True)]
    sizes, strides = source.shape[2:-1], source.strides[2:-1]
    for tap in k.grid([taps for taps, *_ in axes]):
        shifts = [at * dilation for at, (_, _, dilation, _) in zip(tap, axes, strict=True)]
        offset = sum(shift * stride for shift, stride in zip(shifts, strides, strict=True))
        inside = [
            every(
                (at + shift).within(size)
                for at, shift, size in zip(corner, shifts, sizes, strict=True)
            )
            for corner in corners
        ]
        with k.when(some(inside)):
            pairs = zip(inside, origins, strict=True)
            yield [is_inside.select(origin + offset, zeros.pointer) for is_inside, origin in pairs]
        row.set(row.get() + source.shape[-1] * row_stride)

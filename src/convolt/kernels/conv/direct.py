"""Direct convolution and matrix products: implicit im2col on channels-last tensors.

A tile is a run of pixels in row-major order, so small maps waste little. A block of tiles is
prepared once, and then meets every panel of weights. Without a window this is a matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from convolt.codegen import Array, Int, Pointer, Variable, ceil_div, product_of, unravel
from convolt.geometry import Window
from convolt.kernels.conv.pixels import (
    Pixels,
    Run,
    block_tiles,
    consecutive,
    prefetch_tile,
    read_pixels,
    tile_places,
)
from convolt.kernels.epilogue.mapped import Mapped, MappedArray, coalesce_mapped
from convolt.kernels.products import Fma, Packed, Problem, Product, Segment, Strip
from convolt.kernels.products.tile import Prefetcher, Tile
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_DEEPEST_OVERLAPPED = 128


@dataclass(frozen=True)
class DirectSchedule:
    product: Product
    rows: int
    is_one_piece: bool
    """Whether a product that copies its inputs finds each pixel's in one place."""
    joins_pieces: bool
    """Whether it finds them in ragged pieces, which are first joined in scratch."""


def direct(
    setup: Setup,
    product: Product,
    sources: Sequence[Tensor],
    weights: Packed,
    out: Mapped,
    window: Window | None = None,
    pads: Sequence[int] = (),
    padding: Tensor | None = None,
) -> Call:
    """Multiply. Sources and out are [groups, batch, *spatial, channels], with adjacent channels.

    The input is the sources joined along their channels. The weights' depth is ordered by source,
    tap and channel. Bytes come in whole words, with a pixel of padding unless that is zero.
    """
    if product.dot:
        sources, padding = (
            list(map(product.dot.viewed, sources)),
            padding and product.dot.viewed(padding),
        )
    reading = read_pixels(sources, out, window, pads, padding)
    groups, *grid, channels = reading.out.shape
    (flat,) = coalesce_mapped([reading.out], 1, 1 + len(grid))
    pixels, widths = math.prod(grid), [source.shape[-1] for source in sources]
    depth, rows = sum(widths) * (window.taps if window else 1), product.rows(setup, pixels)
    copies, is_one_piece = product.copies_inputs, window is None and len(sources) == 1
    is_ragged = not is_one_piece and any([width % setup.lanes() for width in widths])
    # A shallow strip is finished after the next is begun, so that neither waits for its sums.
    lag = int(depth <= _DEEPEST_OVERLAPPED)
    size = (product.strip_size if lag else product.prepared_size)(depth, rows)
    size = size if copies else rows * sum(widths)
    tiles = ceil_div(pixels, rows)
    block = block_tiles(
        setup,
        tiles,
        setup.itemsize * size,
        setup.itemsize * depth * channels // product.depth_per_row,
    )
    block_tasks = product.panels.count(channels) * block
    tasks = ceil_div(tiles, block) * groups * block_tasks
    spare = (block - 1) * size + product.strip_size(depth, rows)
    work = Work(
        tasks,
        tasks * (50 + depth * product.channel_cycles(rows)),
        setup.itemsize * (spare + rows * (depth + setup.lanes())) if copies else 0,
        reading.sweep(block_tasks, block * rows),
    )
    return _direct.call(
        setup,
        work,
        DirectSchedule(product, rows, copies and is_one_piece, copies and is_ragged),
        pixels=reading.argument,
        weights=weights.panels,
        extras=weights.extras,
        out=flat.argument(fixed_axes=1),
        grid=tuple(grid),
        depth=depth,
        size=size,
        block=block,
        spare=spare,
        lag=lag,
    ).overwriting(reading.out.overwritable())


def matrix_product(setup: Setup, left: Tensor, right: Tensor, out: Mapped) -> Call:
    """Multiply by [groups, depth, channels] where they lie, with adjacent channels."""
    problem = Problem(right.shape[1], right.shape[2], pixels=0, is_fixed=False)
    product = replace(Fma.fitted(setup, problem), is_packed=False)
    return direct(setup, product, [left], Packed(product.panels.view(right).with_axis(2)), out)


@Kernel
def _direct(
    k: KernelBuilder,
    schedule: DirectSchedule,
    /,
    *,
    pixels: Pixels,
    weights: Array,
    extras: Sequence[Array],
    out: MappedArray,
    grid: Sequence[Int],
    depth: Int,
    size: Int,
    block: Int,
    spare: Int,
    lag: Int,
) -> None:
    groups, *_, channels = out.shape
    product, rows, panels = schedule.product, schedule.rows, schedule.product.panels
    tiles, panel_count, panel_size = (
        ceil_div(product_of(grid), rows),
        weights.shape[1],
        weights.strides[1],
    )

    def strip(index: Int) -> Strip:
        return product.strip(k, k.scratch + index * size, rows, depth)

    def inputs(group: Int, tile: Int) -> Iterator[Segment]:
        points = Run(tile * rows, rows, grid)
        if schedule.is_one_piece:
            source = pixels.sources.row(0)
            yield Segment([source.at(group, *p) for p in consecutive(*points)], depth, k.lanes)
        elif schedule.joins_pieces:
            joined = (k.scratch + spare).viewed_as(pixels.padding.pointer.dtype)
            yield _joined(k, pixels.segments(k, group, points), joined, rows, depth)
        else:
            yield from pixels.segments(k, group, points)

    is_large = k.dtype.itemsize * panel_count * panel_size > k.target.l2_bytes // 3
    is_cold = Variable(is_large)
    tasks = ceil_div(tiles, block), groups, panel_count, block
    for (number, group, panel), start, stop in k.runs(*tasks):
        first, filters, channel = number * block, weights.at(group, panel), panel * panels.width
        count, lines = (tiles - first).at_most(block), min(2, product.rounds)
        pace = ceil_div(k.integer(product.rounds * panels.pitch * panels.fold), lines * block)
        if product.copies_inputs:
            with k.when(~k.memo.read().equals(number * groups + group)):
                is_cold.set((k.memo.read() < 0) | is_large)
                k.memo.write(number * groups + group)
                for index in k.range(count + lag):
                    pointers = [x.pointer for x in extras]
                    with k.when(index < count):
                        strip(index).prepare(inputs(group, first + index), pointers)
                    with k.when(index >= lag):
                        strip(index - lag).finish(pointers)
            pace = is_cold.get().select(pace, k.integer(0))
        ahead = [Prefetcher(filters + panel_size + start * (panel_size // block), pace)] * lines
        if schedule.is_one_piece:
            # Each task brings in an equal share of the next block's input.
            source, steps = (
                pixels.sources.row(0),
                ceil_div(depth, product.rounds * product.depth_per_row),
            )
            pace = ceil_div(rows * source.strides[-2], panel_count * steps)
            following = source.at(group, *unravel((first + block) * rows, grid))
            ahead.append(Prefetcher(following + (panel * block + start) * steps * pace, pace))
        for masks in panels.masks(k, channels - channel):
            for index in k.range(start, stop.at_most(count)):
                pixel = (first + index) * rows
                prefetch_tile(out, group, pixel, rows, channel, len(masks))
                tile = Tile(k, rows, panels, masks, out.biases(out.at(group), channel, masks))
                strip(index).multiply(
                    tile, inputs(group, first + index), filters, weights.strides[3], ahead
                )
                places = tile_places(out, group, pixel, rows)
                if out.has_varying_operand:
                    # A surplus row must not overwrite an operand that the last has yet to read.
                    surplus = k.local(panels.width, places[0][0].dtype) + (0 - channel)
                    for row, place in enumerate(places[1:], 1):
                        place[0] = (pixel + row < product_of(grid)).select(place[0], surplus)
                tile.store(out, places, channel)


def _joined(
    k: KernelBuilder, pieces: Iterator[Segment], start: Pointer, rows: int, depth: Int
) -> Segment:
    joined, filled = (
        [start + row * (depth + k.lanes) for row in range(rows)],
        Variable(k.integer(0)),
    )
    for piece in pieces:
        for offset, mask in k.vectors(k.integer(piece.channels)):
            for source, row in zip(piece.rows, joined, strict=True):
                (row + filled.get() + offset).store((source + offset).load(mask))
        filled.set(filled.get() + piece.channels)
    return Segment(joined, depth, k.lanes)

"""Convolution and matrix products on paired tiles: see `pairing`.

Each block of pixels is scaled into scratch once, and then meets every panel of weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum

from convolt.codegen import Array, Int, Variable, ceil_div, product, unravel
from convolt.geometry import Window
from convolt.kernels.conv.patch import filler
from convolt.kernels.conv.pixels import (
    Pixels,
    block_tiles,
    consecutive,
    prefetch_tile,
    read_pixels,
    tile_places,
)
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products.pairing import (
    PairedWeights,
    Segment,
    Strip,
    paired_cycles,
    paired_rows,
    strip_size,
)
from convolt.kernels.products.tile import Panels, Prefetcher
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work


class Gather(Enum):
    """How a pixel's inputs reach its strip."""

    WHOLE = "they are in one piece"
    SEGMENTS = "they are in several, of whole vectors"
    JOINED = "ragged pieces are first joined, in scratch after the block"


def paired(
    setup: Setup,
    sources: Sequence[Tensor],
    weights: PairedWeights,
    panels: Panels,
    out: Mapped,
    window: Window | None = None,
    pads: Sequence[int] = (),
    gate: Tensor | None = None,
) -> Call:
    """Multiply as `direct` does, with one group. Gate first multiplies each input channel."""
    reading = read_pixels(setup, sources, out, window, pads)
    count, channels = math.prod(out.shape[:-1]), out.shape[-1]
    depth = sum(source.shape[-1] for source in sources) * (window.taps if window else 1)
    rows = paired_rows(setup, panels, count)
    tiles, size = ceil_div(count, rows), strip_size(depth, rows, panels.lanes)
    block = block_tiles(setup, tiles, 4 * size, 4 * depth * channels)
    tasks = ceil_div(tiles, block) * panels.count(channels) * block
    if window is None and len(sources) == 1:
        gather = Gather.WHOLE
    else:
        is_ragged = any([source.shape[-1] % panels.lanes for source in sources])
        gather = Gather.JOINED if is_ragged else Gather.SEGMENTS
    return _paired.call(
        setup,
        Work(
            tasks,
            tasks * (60 + depth / 3 * paired_cycles(rows, panels.vectors)),
            4 * (block * size + rows * (depth + panels.lanes)),
            reading.sweep(panels.count(channels) * block, block * rows),
        ),
        rows,
        panels,
        gather,
        pixels=reading.argument,
        weights=weights.panels.move_axis(1, 0),
        gains=weights.gains,
        needed=weights.needed,
        gate=filler(setup, 1.0, depth) if gate is None else gate,
        out=reading.out.argument(fixed_axes=1),
        depth=depth,
        size=size,
        block=block,
    )


@Kernel
def _paired(
    k: KernelBuilder,
    rows: int,
    panels: Panels,
    gather: Gather,
    /,
    *,
    pixels: Pixels,
    weights: Array,
    gains: Array,
    needed: Array,
    gate: Array,
    out: MappedArray,
    depth: Int,
    size: Int,
    block: Int,
) -> None:
    _, *grid, channels = out.shape
    tiles = ceil_div(product(grid), rows)

    def segments(index: Int) -> Iterator[Segment]:
        points = consecutive(index * rows, rows, grid)
        if gather == Gather.WHOLE:
            yield Segment([pixels.sources.row(0).at(0, *point) for point in points], depth, k.lanes)
        elif gather == Gather.SEGMENTS:
            for inputs, count, _ in pixels.segments(k, k.integer(0), points):
                yield Segment(inputs, count, k.lanes)
        else:
            joined = [k.scratch + block * size + row * (depth + k.lanes) for row in range(rows)]
            filled = Variable(k.integer(0))
            for inputs, count, _ in pixels.segments(k, k.integer(0), points):
                for offset, mask in k.vectors(count):
                    for source, row in zip(inputs, joined, strict=True):
                        (row + filled.get() + offset).store((source + offset).load(mask))
                filled.set(filled.get() + count)
            yield Segment(joined, depth, k.lanes)

    is_large = 4 * weights.shape[1] * weights.strides[1] > k.target.l2_bytes // 3
    is_cold = Variable(is_large)
    for (number, panel), start, stop in k.runs(ceil_div(tiles, block), weights.shape[1], block):
        first = number * block
        count = (tiles - first).at_most(block)
        with k.when(~k.memo.read().equals(number)):
            is_cold.set((k.memo.read() < 0) | is_large)
            k.memo.write(number)
            for index in k.range(count):
                strip = Strip(k, k.scratch + index * size, rows, depth)
                strip.fill(segments(first + index), gains.pointer, needed.pointer, gate.pointer)
        filters, pace = weights.at(0, panel), ceil_div(k.integer(3 * panels.width), 2 * block)
        pace = is_cold.get().select(pace, k.integer(0))
        ahead = Prefetcher(
            filters + weights.strides[1] + start * (weights.strides[1] // block), pace
        )
        inputs_ahead = []
        if gather == Gather.WHOLE:
            # Each task brings in an equal share of the next block's input.
            source, steps = pixels.sources.row(0), ceil_div(depth, 3)
            pace = ceil_div(rows * source.strides[-2], weights.shape[1] * steps)
            following = source.at(0, *unravel((first + block) * rows, grid))
            inputs_ahead.append(
                Prefetcher(following + (panel * block + start) * steps * pace, pace)
            )
        for masks in panels.masks(k, channels - panel * panels.width):
            for index in k.range(start, stop.at_most(count)):
                group, pixel, channel = k.integer(0), (first + index) * rows, panel * panels.width
                prefetch_tile(out, group, pixel, rows, channel, len(masks))
                tile = Strip(k, k.scratch + index * size, rows, depth).multiply(
                    filters, panels, masks, [ahead, ahead, *inputs_ahead]
                )
                tile.store(out, tile_places(out, group, pixel, rows), channel)

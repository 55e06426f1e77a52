"""Convolution and matrix products on paired tiles: see `pairing`.

Each block of pixels is scaled into scratch once, and then meets every panel of weights.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from convolt.codegen import Array, Int, Pointer, Target, Variable, ceil_div, product, unravel
from convolt.geometry import Window
from convolt.kernels.mapped import Mapped, MappedArray
from convolt.kernels.pairing import PairedWeights, Strip, paired_cycles, paired_rows, strip_size
from convolt.kernels.pixels import Pixels, block_tiles, consecutive, pixels_argument
from convolt.kernels.tile import Panels, Prefetcher
from convolt.runtime import Call, Kernel, KernelBuilder, Tensor, Work


def paired(
    target: Target,
    sources: Sequence[Tensor],
    weights: PairedWeights,
    panels: Panels,
    out: Mapped,
    window: Window | None = None,
    pads: Sequence[int] = (),
) -> Call:
    """Multiply as `direct` does, with one group."""
    pixels, out = pixels_argument(target, sources, out, window, pads)
    count, channels = math.prod(out.shape[:-1]), out.shape[-1]
    depth = sum(source.shape[-1] for source in sources) * (window.taps if window else 1)
    rows = paired_rows(target, panels, count)
    tiles, size = ceil_div(count, rows), strip_size(depth, rows, panels.lanes)
    block = block_tiles(target.l2_bytes, tiles, 4 * size, 4 * depth * channels)
    tasks = ceil_div(tiles, block) * panels.count(channels) * block
    # Rows that are not yet in one piece are first joined, after the block.
    is_scattered = window is not None or len(sources) > 1
    return _paired.call(
        target,
        Work(
            tasks,
            tasks * (60 + depth / 3 * paired_cycles(rows, panels.vectors)),
            4 * (block * size + rows * (depth + panels.lanes)),
        ),
        rows,
        panels,
        is_scattered,
        pixels=pixels,
        weights=weights.panels,
        gains=weights.gains,
        out=out.argument(fixed_axes=1),
        depth=depth,
        size=size,
        block=block,
    )


@Kernel
def _paired(
    k: KernelBuilder,
    rows: int,
    panels: Panels,
    is_scattered: bool,
    /,
    *,
    pixels: Pixels,
    weights: Array,
    gains: Array,
    out: MappedArray,
    depth: Int,
    size: Int,
    block: Int,
) -> None:
    _, *grid, channels = out.shape
    tiles = ceil_div(product(grid), rows)

    def input_rows(index: Int) -> list[Pointer]:
        points = consecutive(index * rows, rows, grid)
        if not is_scattered:
            return [pixels.sources.row(0).at(0, *point) for point in points]
        joined = [k.scratch + block * size + row * (depth + k.lanes) for row in range(rows)]
        filled = Variable(k.integer(0))
        for inputs, count, _ in pixels.segments(k, k.integer(0), points):
            for offset, mask in k.vectors(count):
                for source, row in zip(inputs, joined, strict=True):
                    (row + filled.get() + offset).store((source + offset).load(mask))
            filled.set(filled.get() + count)
        return joined

    for (number, panel), start, stop in k.runs(ceil_div(tiles, block), weights.shape[1], block):
        first = number * block
        count = (tiles - first).at_most(block)
        with k.when(~k.memo.read().equals(number)):
            k.memo.write(number)
            for index in k.range(count):
                Strip(k, k.scratch + index * size, rows, depth).fill(
                    input_rows(first + index), gains.pointer
                )
        filters, pace = weights.at(0, panel), ceil_div(k.integer(3 * panels.width), 2 * block)
        ahead = Prefetcher(
            filters + weights.strides[1] + start * (weights.strides[1] // block), pace
        )
        inputs_ahead = []
        if not is_scattered:
            # Each task brings in an equal share of the next block's input.
            source, steps = pixels.sources.row(0), ceil_div(depth, 3)
            pace = ceil_div(rows * source.strides[-2], weights.shape[1] * steps)
            following = source.at(0, *unravel((first + block) * rows, grid))
            inputs_ahead.append(
                Prefetcher(following + (panel * block + start) * steps * pace, pace)
            )
        for masks in panels.masks(k, channels - panel * panels.width):
            for index in k.range(start, stop.at_most(count)):
                places = [
                    out.at(0, *point) for point in consecutive((first + index) * rows, rows, grid)
                ]
                for place, column in itertools.product(places, range(len(masks))):
                    out.prefetch(place, panel * panels.width + column * k.lanes)
                tile = Strip(k, k.scratch + index * size, rows, depth).multiply(
                    filters, panels, masks, [ahead, ahead, *inputs_ahead]
                )
                tile.store(out, places, panel * panels.width)

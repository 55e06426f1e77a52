"""Winograd's F(m x m, 3 x 3) convolution, with its three stages fused so that tiles stay in cache.

A block of tiles is spread into (m + 2)^2 planes. For each panel of output channels, every plane is
one matrix product, and the products are collected into output tiles. A third spatial axis joins
the channels: its taps are summed directly.

The transforms would smear NaN and infinity over a tile, so the kernel doubts a result that has any.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from convolt.codegen import (
    Array,
    DType,
    Int,
    Pointer,
    Table,
    Target,
    Variable,
    Vec,
    ceil_div,
    product,
    unravel,
)
from convolt.geometry import Window
from convolt.kernels.direct import direct
from convolt.kernels.mapped import Formula, Mapped, MappedArray
from convolt.kernels.packing import Packing, pack_panels
from convolt.kernels.patch import as_volume, filler, input_patch, output_patch, volume_pads
from convolt.kernels.sweeps import Rows, tile_sweep, window_rows
from convolt.kernels.tile import Panels, Prefetcher, Tile, tile_cycles, tile_rows
from convolt.kernels.winograd_transforms import collect_outputs, spread_inputs, transforms
from convolt.runtime import Call, Kernel, KernelBuilder, Sweep, Tensor, Work


@dataclass(frozen=True)
class Schedule:
    size: int
    """The side of an output tile."""
    depth: int
    rows: int
    strips: int
    """The most register tiles in a block."""
    panels: Panels

    @staticmethod
    def derive(
        target: Target, size: int, depth: int, panels: Panels, channels: int, tiles: int
    ) -> Schedule:
        planes = (size + 2) ** 2
        rows = tile_rows(target, panels, max(4, tiles), most=14)
        weight_bytes = target.itemsize * planes * depth * channels
        # Weights beyond L2 are read again for each block, so those blocks are large.
        wanted = 12 if weight_bytes <= target.l2_bytes // 2 else 28
        return Schedule(size, depth, rows, max(1, ceil_div(wanted, rows)), panels)

    @property
    def planes(self) -> int:
        return (self.size + 2) ** 2

    @property
    def tile_pitch(self) -> int:
        """The elements per tile in a plane of spread inputs. The last store may overhang."""
        lanes = self.panels.lanes
        return (ceil_div(self.depth, lanes) + 1 | 1) * lanes

    @property
    def spread_plane(self) -> int:
        return self._odd_vectors(self.rows * self.strips * self.tile_pitch)

    @property
    def product_plane(self) -> int:
        return self._odd_vectors(self.rows * self.strips * self.panels.width)

    def _odd_vectors(self, elements: int) -> int:
        """Round up so that planes do not share cache sets."""
        return (elements // self.panels.lanes | 1) * self.panels.lanes


def suits_winograd(window: Window) -> bool:
    is_plain = window.strides[-2:] == (1, 1) and set(window.dilations) == {1}
    return is_plain and window.kernel[-2:] == (3, 3) and len(window.kernel) <= 3


def winograd_panels(target: Target, inputs: int, channels: int) -> Panels:
    """Return narrow panels for deep layers: taller tiles read their many weights less often."""
    return Panels.derive(target, channels, 2 if channels >= 128 else None).folded(
        target, channels, inputs
    )


def pack_winograd(target: Target, filters: Tensor, size: int, panels: Panels) -> Packing:
    """Transform [1, outputs, inputs, *kernel] into [panels, planes, depth, pitch]."""
    last = filters.rank - 1
    taps, calls = pack_panels(
        target, panels, [filters.permute([0, last - 1, last, *range(3, last - 1), 2, 1])]
    )
    count, planes, length = taps.shape[1], (size + 2) ** 2, taps.strides[1] // 9
    packed = Tensor.empty((count, planes, length // panels.pitch, panels.pitch), target.dtype)
    # Transforming both axes of every filter is one matrix product per panel.
    columns = Panels.derive(target, length)
    by_tap = columns.view(taps.view((count, 9, length), (9 * length, length, 1)))
    result = packed.view((count, planes, length), (planes * length, length, 1))
    matrix = _filter_transform(size, target.dtype).broadcast_to((count, planes, 9))
    return Packing(
        packed,
        [
            *calls,
            direct(target, [matrix], by_tap, columns, Formula().over(result), is_packed=False),
        ],
    )


@functools.cache
def _filter_transform(size: int, dtype: DType) -> Tensor:
    matrix = transforms(size, 3).filters
    return Tensor.wrap(np.kron(matrix, matrix).astype(dtype))


def winograd(
    target: Target,
    sources: Sequence[Tensor],
    weights: Tensor,
    panels: Panels,
    out: Mapped,
    window: Window,
    pads: Sequence[int],
) -> Call:
    """Convolve [batch, *spatial, channels]. The sources are joined along their channels."""
    rows = window_rows(window, pads)
    sources, out, window = list(map(as_volume, sources)), out.viewed(as_volume), window.lifted(3)
    panel_count, planes, depth, _ = weights.shape
    size = math.isqrt(planes) - 2
    batch, slices, height, width, channels = out.shape
    tiles = batch * slices * ceil_div(height, size) * ceil_div(width, size)
    schedule = Schedule.derive(target, size, depth, panels, channels, tiles)
    strips = ceil_div(tiles, schedule.rows)
    blocks = ceil_div(strips, schedule.strips)

    def sweep(rows: Rows) -> Sweep:
        edges = [strips * block // blocks * schedule.rows for block in range(blocks + 1)]
        return tile_sweep(sources, out, panel_count, rows, (size, size), edges)

    work = Work(
        blocks * panel_count,
        strips * panel_count * planes * (30 + depth * tile_cycles(schedule.rows, panels)),
        scratch_bytes=target.itemsize * planes * (schedule.spread_plane + schedule.product_plane),
        sweep=rows and functools.partial(sweep, rows),
    )
    return _winograd.call(
        target,
        work,
        schedule,
        any(source.shape[-1] % panels.lanes for source in sources),
        sources=sources,
        weights=weights,
        out=out.argument(),
        pads=volume_pads(pads),
        depth_window=(window.kernel[0], window.strides[0]),
        zeros=filler(target, 0.0, depth),
        blocks=blocks,
    )


@Kernel
def _winograd(
    k: KernelBuilder,
    schedule: Schedule,
    has_ragged_input: bool,
    /,
    *,
    sources: Table[Array],
    weights: Array,
    out: MappedArray,
    pads: Sequence[Int],
    depth_window: tuple[Int, Int],
    zeros: Array,
    blocks: Int,
) -> None:
    batch, slices, height, width, channels = out.shape
    size, panels = schedule.size, schedule.panels
    matrices = transforms(size, 3)
    grid = batch, slices, ceil_div(height, size), ceil_div(width, size)
    spread = k.scratch
    products = spread + schedule.planes * schedule.spread_plane

    def spread_tile(tile: Int, target: Pointer) -> None:
        image, z, band, strip = unravel(tile, grid)
        rows = [band * size - pads[1] + i for i in range(size + 2)]
        columns = [strip * size - pads[2] + j for j in range(size + 2)]
        filled = Variable(target)
        for tap in k.range(depth_window[0]):
            for source in k.rows(sources):
                plane = image, z * depth_window[1] - pads[0] + tap
                patch = input_patch(source, plane, rows, columns, zeros.pointer)
                for channel, mask in k.vectors(source.shape[-1], ragged=has_ragged_input):
                    square = [[(pixel + channel).load(mask) for pixel in row] for row in patch]
                    values = _both_axes(functools.partial(spread_inputs, matrices.inputs), square)
                    start = filled.get() + channel
                    for number, value in enumerate(values):
                        (start + number * schedule.spread_plane).store(value)
                filled.set(filled.get() + source.shape[-1])

    def collect_tile(tile: Int, source: Pointer, first_channel: Int, check: Variable[Vec]) -> None:
        image, z, band, strip = unravel(tile, grid)
        places = output_patch(out, (image, z), band * size, strip * size, size, size)
        count = (channels - first_channel).at_most(panels.width)
        for offset, mask in k.vectors(count, ragged=panels.is_ragged):
            planes = (
                source + offset + number * schedule.product_plane for number in itertools.count()
            )
            square = [[next(planes).load() for _ in range(size + 2)] for _ in range(size + 2)]
            values = _both_axes(functools.partial(collect_outputs, matrices.outputs), square)
            # Every input of the tile reaches one of its corners.
            corners = (values[i] for i in (0, size - 1, -size, -1))
            check.set(functools.reduce(operator.add, corners).fma(0.0, check.get()))
            out.column(places[0], first_channel + offset, mask).store_tile(k, places, values)

    tiles = product(grid)
    strips = ceil_div(tiles, schedule.rows)
    for block, panel in k.tasks(blocks, weights.shape[0]):
        first, last = (strips * edge // blocks * schedule.rows for edge in (block, block + 1))
        count = last.at_most(tiles) - first
        with k.when(~k.memo.read().equals(block)):
            k.memo.write(block)
            for index in k.range(count):
                spread_tile(first + index, spread + index * schedule.tile_pitch)
        _multiply(
            k, schedule, spread, weights.at(panel), products, count, channels - panel * panels.width
        )
        check = Variable(k.constant(0))
        for index in k.range(count):
            collect_tile(
                first + index, products + index * panels.width, panel * panels.width, check
            )
        k.doubt(check.get().is_nan().any())


def _multiply(
    k: KernelBuilder,
    schedule: Schedule,
    spread: Pointer,
    weights: Pointer,
    products: Pointer,
    tiles: Int,
    channels_left: Int,
) -> None:
    rows, panels, depth = schedule.rows, schedule.panels, schedule.depth
    pace = ceil_div(k.integer(panels.pitch * panels.fold), ceil_div(tiles, rows))
    for masks in panels.masks(k, channels_left):
        for plane in k.range(schedule.planes):
            filters = weights + plane * (depth * panels.pitch)
            ahead = Prefetcher(filters + depth * panels.pitch, pace)
            for first in k.range(0, tiles, rows):
                inputs = spread + plane * schedule.spread_plane + first * schedule.tile_pitch
                tile = Tile(k, rows, panels, masks)
                pointers = [inputs + row * schedule.tile_pitch for row in range(rows)]
                tile.accumulate(pointers, filters, depth, panels.pitch, [ahead])
                tile.spill(
                    products + plane * schedule.product_plane + first * panels.width, panels.width
                )


def _both_axes(
    transform: Callable[[Sequence[Vec]], list[Vec]], square: Sequence[Sequence[Vec]]
) -> list[Vec]:
    """Transform the columns and then the rows. Return the result in row-major order."""
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]

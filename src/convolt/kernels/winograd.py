"""Winograd's F(m x m, r x r) convolution, with its three stages fused so that tiles stay in cache.

A block of tiles is spread into (m + r - 1)^2 planes. For each panel of output channels, every plane
is one matrix product, and the products are collected into output tiles. A third spatial axis joins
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
from typing import NamedTuple

import numpy as np

from convolt.codegen import (
    Array,
    DType,
    Index,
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
from convolt.kernels.pairing import (
    PairedWeights,
    Segment,
    Strip,
    pair_matrices,
    paired_rows,
    strip_size,
)
from convolt.kernels.patch import as_volume, filler, input_patch, output_patch, volume_pads
from convolt.kernels.sweeps import Rows, tile_sweep, window_rows
from convolt.kernels.tile import Panels, Prefetcher, Tile, tile_cycles, tile_rows
from convolt.kernels.winograd_transforms import collect_outputs, spread_inputs, transforms
from convolt.runtime import Call, Kernel, KernelBuilder, Sweep, Tensor, Work


class Form(NamedTuple):
    size: int
    """The side of an output tile."""
    is_paired: bool = False
    """Whether the products are paired, for which the inputs must have whole vectors."""


@dataclass(frozen=True)
class Schedule:
    size: int
    """The side of an output tile."""
    taps: int
    depth: int
    rows: int
    strips: int
    """The most register tiles in a block."""
    panels: Panels
    is_paired: bool

    @staticmethod
    def derive(
        target: Target, form: Form, taps: int, depth: int, panels: Panels, channels: int, tiles: int
    ) -> Schedule:
        planes, tiles = (form.size + taps - 1) ** 2, max(4, tiles)
        if form.is_paired:
            rows = paired_rows(target, panels, tiles)
        else:
            rows = tile_rows(target, panels, tiles, most=14)
        weight_bytes = target.itemsize * planes * depth * channels
        # Weights beyond L2 are read again for each block, so those blocks are large.
        wanted = 12 if weight_bytes <= target.l2_bytes // 2 else 28
        strips = max(1, ceil_div(wanted, rows))
        return Schedule(form.size, taps, depth, rows, strips, panels, form.is_paired)

    @property
    def side(self) -> int:
        """That of an input tile."""
        return self.size + self.taps - 1

    @property
    def planes(self) -> int:
        return self.side**2

    @property
    def tile_pitch(self) -> int:
        """The elements between tiles in a strip of spread inputs. The last store may overhang."""
        lanes = self.panels.lanes
        return lanes if self.is_paired else (ceil_div(self.depth, lanes) + 1 | 1) * lanes

    @property
    def strip_pitch(self) -> int:
        if self.is_paired:
            return strip_size(self.depth, self.rows, self.panels.lanes)
        return self.rows * self.tile_pitch

    @property
    def spread_plane(self) -> int:
        return self._odd_vectors(self.strips * self.strip_pitch)

    @property
    def product_plane(self) -> int:
        return self._odd_vectors(self.rows * self.strips * self.panels.width)

    def _odd_vectors(self, elements: int) -> int:
        """Round up so that planes do not share cache sets."""
        return (elements // self.panels.lanes | 1) * self.panels.lanes


def suits_winograd(window: Window) -> bool:
    is_plain = window.strides[-2:] == (1, 1) and set(window.dilations) == {1}
    return is_plain and len(window.kernel) <= 3 and 3 <= window.kernel[-2] == window.kernel[-1] <= 5


def winograd_panels(target: Target, inputs: int, channels: int) -> Panels:
    """Return narrow panels for deep layers: taller tiles read their many weights less often."""
    return Panels.derive(target, channels, 2 if channels >= 128 else None).folded(
        target, channels, inputs
    )


def pack_winograd(target: Target, filters: Tensor, size: int, panels: Panels) -> Packing:
    """Transform [1, outputs, inputs, *kernel] into [panels, planes, depth, pitch]."""
    last, side = filters.rank - 1, filters.shape[-1]
    taps, calls = pack_panels(
        target, panels, [filters.permute([0, last - 1, last, *range(3, last - 1), 2, 1])]
    )
    matrix = _filter_transform(size, side, target.dtype)
    count, (planes, area) = taps.shape[1], matrix.shape
    length = taps.strides[1] // area
    packed = Tensor.empty((count, planes, length // panels.pitch, panels.pitch), target.dtype)
    # Transforming both axes of every filter is one matrix product per panel.
    columns = Panels.derive(target, length)
    by_tap = columns.view(taps.view((count, area, length), (area * length, length, 1)))
    result = Formula().over(packed.view((count, planes, length), (planes * length, length, 1)))
    matrices = matrix.broadcast_to((count, planes, area))
    return Packing(
        packed, [*calls, direct(target, [matrices], by_tap, columns, result, is_packed=False)]
    )


def pair_winograd(
    target: Target, filters: Tensor, size: int, panels: Panels
) -> PairedWeights | None:
    """Transform constant filters, and pack them as `pair_matrices` does."""
    one_panel = Panels(filters.shape[1], 1, 1, is_ragged=False)
    return pair_matrices(
        pack_winograd(target, filters, size, one_panel).now().contents()[0], panels
    )


@functools.cache
def _filter_transform(size: int, taps: int, dtype: DType) -> Tensor:
    matrix = transforms(size, taps).filters
    return Tensor.wrap(np.kron(matrix, matrix).astype(dtype))


def winograd(
    target: Target,
    sources: Sequence[Tensor],
    weights: Tensor | PairedWeights,
    panels: Panels,
    out: Mapped,
    window: Window,
    pads: Sequence[int],
) -> Call:
    """Convolve [batch, *spatial, channels]. The sources are joined along their channels."""
    rows = window_rows(window, pads)
    sources, out, window = list(map(as_volume, sources)), out.viewed(as_volume), window.lifted(3)
    is_paired = isinstance(weights, PairedWeights)
    matrices, gains = weights if isinstance(weights, PairedWeights) else (weights, weights)
    panel_count, planes, *_ = matrices.shape
    depth, taps = window.kernel[0] * sum([x.shape[-1] for x in sources]), window.kernel[-1]
    size = math.isqrt(planes) + 1 - taps
    batch, slices, height, width, channels = out.shape
    tiles = batch * slices * ceil_div(height, size) * ceil_div(width, size)
    schedule = Schedule.derive(target, Form(size, is_paired), taps, depth, panels, channels, tiles)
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
        weights=matrices,
        gains=gains,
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
    gains: Array,
    out: MappedArray,
    pads: Sequence[Int],
    depth_window: tuple[Int, Int],
    zeros: Array,
    blocks: Int,
) -> None:
    batch, slices, height, width, channels = out.shape
    size, side, panels = schedule.size, schedule.side, schedule.panels
    matrices = transforms(size, schedule.taps)
    grid = batch, slices, ceil_div(height, size), ceil_div(width, size)
    products = k.scratch + schedule.planes * schedule.spread_plane

    def spread_tile(tile: Int, index: Int) -> None:
        image, z, band, strip = unravel(tile, grid)
        rows = [band * size - pads[1] + i for i in range(side)]
        columns = [strip * size - pads[2] + j for j in range(side)]
        filled = Variable(k.integer(0))
        for tap in k.range(depth_window[0]):
            for source in k.rows(sources):
                plane = image, z * depth_window[1] - pads[0] + tap
                patch = input_patch(source, plane, rows, columns, zeros.pointer)
                for channel, mask in k.vectors(source.shape[-1], ragged=has_ragged_input):
                    start = _spread_input(k, schedule, 0, index, filled.get() + channel)
                    for number in range(schedule.planes):
                        (start + number * schedule.spread_plane).prefetch()
                    for row in patch[-size:]:  # what the tile after next is the first to read
                        for pixel in row[-size:]:
                            (pixel + channel + source.strides[3] * (2 * size)).prefetch(2)
                    square = [[(pixel + channel).load(mask) for pixel in row] for row in patch]
                    values = _both_axes(functools.partial(spread_inputs, matrices.inputs), square)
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
            square = [[next(planes).load() for _ in range(side)] for _ in range(side)]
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
        is_new = ~k.memo.read().equals(block)
        with k.when(is_new):
            k.memo.write(block)
            for index in k.range(count):
                spread_tile(first + index, index)
        channels_left = channels - panel * panels.width
        for plane in k.range(schedule.planes):
            if schedule.is_paired:
                with k.when(is_new):
                    _scale_plane(k, schedule, plane, count, gains.at(plane))
            own = products + plane * schedule.product_plane
            _multiply(k, schedule, plane, weights, panel, own, count, channels_left)
        check = Variable(k.constant(0))
        for index in k.range(count):
            collect_tile(
                first + index, products + index * panels.width, panel * panels.width, check
            )
        k.doubt(check.get().is_nan().any())


def _strip(k: KernelBuilder, schedule: Schedule, plane: Index, tile: Int) -> Strip:
    start = plane * schedule.spread_plane + tile // schedule.rows * schedule.strip_pitch
    return Strip(k, k.scratch + start, schedule.rows, schedule.depth)


def _spread_input(
    k: KernelBuilder, schedule: Schedule, plane: Index, tile: Int, channel: Int
) -> Pointer:
    """Return where a block's spread inputs lie in scratch."""
    if schedule.is_paired:
        return _strip(k, schedule, plane, tile).at(channel, tile % schedule.rows)
    return k.scratch + (plane * schedule.spread_plane + tile * schedule.tile_pitch + channel)


def _scale_plane(
    k: KernelBuilder, schedule: Schedule, plane: Int, tiles: Int, gains: Pointer
) -> None:
    """Prepare a plane's strips for pairing, in place. Surplus rows repeat the last tile."""
    for first in k.range(0, tiles, schedule.rows):
        strip, last = _strip(k, schedule, plane, first), tiles - first - 1
        rows = [strip.at(k.integer(0), last.at_most(row)) for row in range(schedule.rows)]
        strip.fill([Segment(rows, k.integer(schedule.depth), schedule.rows * k.lanes)], gains)


def _multiply(
    k: KernelBuilder,
    schedule: Schedule,
    plane: Int,
    weights: Array,
    panel: Int,
    products: Pointer,
    tiles: Int,
    channels_left: Int,
) -> None:
    rows, panels, filters = schedule.rows, schedule.panels, weights.at(panel, plane)
    turns = 3 if schedule.is_paired else 1  # of the prefetcher, in each step
    step_size = 3 * panels.pitch if schedule.is_paired else panels.pitch * panels.fold
    pace = ceil_div(k.integer(step_size), turns * ceil_div(tiles, rows))
    ahead = [Prefetcher(filters + weights.strides[1], pace)] * turns
    for masks in panels.masks(k, channels_left):
        for first in k.range(0, tiles, rows):
            if schedule.is_paired:
                tile = _strip(k, schedule, plane, first).multiply(filters, panels, masks, ahead)
            else:
                tile, inputs = (
                    Tile(k, rows, panels, masks),
                    _spread_input(k, schedule, plane, first, k.integer(0)),
                )
                pointers = [inputs + row * schedule.tile_pitch for row in range(rows)]
                tile.accumulate(pointers, filters, schedule.depth, panels.pitch, ahead)
            tile.spill(products + first * panels.width, panels.width)


def _both_axes(
    transform: Callable[[Sequence[Vec]], list[Vec]], square: Sequence[Sequence[Vec]]
) -> list[Vec]:
    """Transform the columns and then the rows. Return the result in row-major order."""
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]

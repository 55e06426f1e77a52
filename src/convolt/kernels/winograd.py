"""Winograd's F(m, r) convolution on two axes, its three stages fused so that tiles stay in cache.

A block of tiles is spread into planes, one for each element of an input tile. For each panel of
output channels, every plane is one matrix product, and the products are collected into output
tiles. The taps of a third axis, and of one whose tile is 1, join the channels: they are summed
directly, which takes more arithmetic but fewer weights.

The transforms would smear NaN and infinity over a tile, so the kernel doubts a result that has any.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from convolt.kernels.winograd_transforms import Matrix, collect_outputs, spread_inputs, transforms
from convolt.runtime import Call, Kernel, KernelBuilder, Shape, Sweep, Tensor, Work

_FEWEST_TILES_TO_SHARE = 20
_PANELS_IN_TURN = 4


class Form(NamedTuple):
    sizes: tuple[int, int]
    """The height and width of an output tile."""
    kernel: Shape
    is_paired: bool = False
    """Whether the products are paired, for which the inputs must have whole vectors."""

    @property
    def taps(self) -> list[int]:
        """Those that are transformed, down and across."""
        pairs = zip(self.sizes, self.kernel[-2:], strict=True)
        return [taps if size > 1 else 1 for size, taps in pairs]

    @property
    def sides(self) -> list[int]:
        """Those of an input tile."""
        return [size + taps - 1 for size, taps in zip(self.sizes, self.taps, strict=True)]

    @property
    def planes(self) -> int:
        return math.prod(self.sides)

    @property
    def summed_taps(self) -> int:
        return math.prod(self.kernel) // math.prod(self.taps)

    def tiles(self, grid: Sequence[int]) -> int:
        """Count those of a result's [batch, *spatial]."""
        return math.prod(grid[:-2]) * math.prod(map(ceil_div, grid[-2:], self.sizes))

    def __str__(self) -> str:
        return "winograd {}x{}".format(*self.sizes) + " (paired)" * self.is_paired


@dataclass(frozen=True)
class Schedule:
    form: Form
    depth: int
    rows: int
    strips: int
    """The most register tiles in a block."""
    panels: Panels

    @staticmethod
    def derive(
        target: Target, form: Form, depth: int, panels: Panels, channels: int, tiles: int
    ) -> Schedule:
        # Weights beyond L2 are read again for each block, so those blocks are large.
        is_small = target.itemsize * form.planes * depth * channels <= target.l2_bytes // 2
        share = ceil_div(tiles, _sharers(target, tiles))
        if form.is_paired:
            rows = paired_rows(target, panels, max(4, share))
        else:
            rows = tile_rows(target, panels, max(4, share), most=14)
        return Schedule(form, depth, rows, ceil_div(12 if is_small else 28, rows), panels)

    @property
    def tile_pitch(self) -> int:
        """The elements between tiles in a strip of spread inputs. The last store may overhang."""
        lanes = self.panels.lanes
        return lanes if self.form.is_paired else (ceil_div(self.depth, lanes) + 1 | 1) * lanes

    @property
    def strip_pitch(self) -> int:
        if self.form.is_paired:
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


def _sharers(target: Target, tiles: int) -> int:
    """Return how many threads divide the tiles. With few tiles they divide the weights instead."""
    return min(target.threads, max(1, tiles // _FEWEST_TILES_TO_SHARE))


def suits_winograd(window: Window) -> bool:
    is_plain = window.strides[-2:] == (1, 1) and set(window.dilations) == {1}
    return is_plain and len(window.kernel) <= 3 and max(window.kernel[-2:]) >= 3


def winograd_panels(target: Target, inputs: int, channels: int) -> Panels:
    """Return narrow panels for deep layers: taller tiles read their many weights less often."""
    return Panels.derive(target, channels, 2 if channels >= 128 else None).folded(
        target, channels, inputs
    )


def pack_winograd(target: Target, filters: Tensor, form: Form, panels: Panels) -> Packing:
    """Transform [groups, outputs, inputs, *kernel] into [groups * panels, planes, depth, pitch]."""
    axes = range(3, filters.rank)
    transformed = [axis for axis, size in zip(axes[-2:], form.sizes, strict=True) if size > 1]
    summed = [axis for axis in axes if axis not in transformed]
    taps, calls = pack_panels(target, panels, [filters.permute([0, *transformed, *summed, 2, 1])])
    matrix = _filter_transform(form, target.dtype)
    count, (planes, area) = math.prod(taps.shape[:2]), matrix.shape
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
    target: Target, filters: Tensor, form: Form, panels: Panels
) -> PairedWeights | None:
    """Transform constant filters, and pack them as `pair_matrices` does."""
    one_panel = Panels(filters.shape[1], 1, 1, is_ragged=False)
    return pair_matrices(
        pack_winograd(target, filters, form, one_panel).now().contents()[0], panels
    )


@functools.cache
def _filter_transform(form: Form, dtype: DType) -> Tensor:
    down, across = map(transforms, form.sizes, form.taps)
    return Tensor.wrap(np.kron(down.filters, across.filters).astype(dtype))


def winograd(
    target: Target,
    sources: Sequence[Tensor],
    weights: Tensor | PairedWeights,
    panels: Panels,
    out: Mapped,
    form: Form,
    window: Window,
    pads: Sequence[int],
    groups: int = 1,
) -> Call:
    """Convolve [batch, *spatial, channels]. The sources are joined along their channels.

    With several groups there is one source, and the products are not paired.
    """
    rows = window_rows(window, pads)
    sources, out, window = list(map(as_volume, sources)), out.viewed(as_volume), window.lifted(3)
    matrices, gains = weights if isinstance(weights, PairedWeights) else (weights, weights)
    panel_count, planes = matrices.shape[0] // groups, form.planes
    first_groups = [source.slice(-1, 0, source.shape[-1] // groups) for source in sources]
    depth = form.summed_taps * sum([source.shape[-1] for source in first_groups])
    tiles = form.tiles(out.shape[:-1])
    schedule = Schedule.derive(target, form, depth, panels, out.shape[-1] // groups, tiles)
    strips, sharers = ceil_div(tiles, schedule.rows), _sharers(target, tiles)
    blocks = min(strips, ceil_div(strips, schedule.strips * sharers) * sharers)

    turns = panel_count
    if target.itemsize * planes * schedule.spread_plane > target.l2_bytes // 2:
        # Each task then reads the spread inputs from far away, so it takes several panels.
        helpers = ceil_div(target.threads, blocks)
        turns = min(turns, helpers * ceil_div(turns, _PANELS_IN_TURN * helpers))
    turn_panels = ceil_div(panel_count, turns)

    def sweep(rows: Rows) -> Sweep:
        edges = [strips * block // blocks * schedule.rows for block in range(blocks + 1)]
        return tile_sweep(sources, out, groups * turns, rows, form.sizes, edges)

    work = Work(
        blocks * groups * turns,
        groups * strips * panel_count * planes * (30 + depth * tile_cycles(schedule.rows, panels)),
        target.itemsize * planes * (schedule.spread_plane + turn_panels * schedule.product_plane),
        sweep=rows and functools.partial(sweep, rows),
    )
    return _winograd.call(
        target,
        work,
        schedule,
        any(source.shape[-1] % panels.lanes for source in first_groups),
        sources=first_groups,
        weights=matrices.split_axis(0, groups),
        gains=gains,
        out=out.argument(),
        pads=volume_pads(pads),
        depth_stride=window.strides[0],
        zeros=filler(target, 0.0, depth),
        blocks=blocks,
        turns=turns,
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
    depth_stride: Int,
    zeros: Array,
    blocks: Int,
    turns: Int,
) -> None:
    batch, slices, height, width, all_channels = out.shape
    groups, panel_count, *_ = weights.shape
    channels = all_channels // groups
    form, panels = schedule.form, schedule.panels
    (down, across), matrices = form.sizes, list(map(transforms, form.sizes, form.taps))
    grid = batch, slices, ceil_div(height, down), ceil_div(width, across)
    summed = [math.prod(form.kernel[:-2]), *map(operator.floordiv, form.kernel[-2:], form.taps)]
    products = k.scratch + form.planes * schedule.spread_plane

    def spread_tile(tile: Int, index: Int, group: Int) -> None:
        image, z, band, strip = unravel(tile, grid)
        filled = Variable(k.integer(0))
        for tap in k.grid(summed):
            starts = z * depth_stride, band * down, strip * across
            corner = [at - pad + shift for at, pad, shift in zip(starts, pads, tap, strict=True)]
            for source in k.rows(sources):
                own = replace(source, pointer=source.pointer + group * source.shape[-1])
                patch = input_patch(k, own, [image, *corner], form.sides, zeros.pointer)
                for channel, mask in k.vectors(source.shape[-1], ragged=has_ragged_input):
                    start = _spread_input(k, schedule, 0, index, filled.get() + channel)
                    places = [
                        start + number * schedule.spread_plane for number in range(form.planes)
                    ]
                    for place in places:
                        place.prefetch()
                    for row in patch[-down:]:  # what the tile after next is the first to read
                        for pixel in row[-across:]:
                            (pixel + channel + source.strides[3] * (2 * across)).prefetch(2)
                    square = [[(pixel + channel).load(mask) for pixel in row] for row in patch]
                    values = _both_axes(spread_inputs, [m.inputs for m in matrices], square)
                    for place, value in zip(places, values, strict=True):
                        place.store(value)
                filled.set(filled.get() + source.shape[-1])

    def collect_tile(
        tile: Int, source: Pointer, channel_range: tuple[Int, Int], check: Variable[Vec]
    ) -> None:
        image, z, band, strip = unravel(tile, grid)
        places = output_patch(out, (image, z), band * down, strip * across, down, across)
        first_channel, count = channel_range
        for offset, mask in k.vectors(count, ragged=panels.is_ragged):
            planes = (
                source + offset + number * schedule.product_plane for number in itertools.count()
            )
            square = [
                [next(planes).load() for _ in range(form.sides[1])] for _ in range(form.sides[0])
            ]
            values = _both_axes(collect_outputs, [m.outputs for m in matrices], square)
            # Every input of the tile reaches one of its corners.
            corners = (values[i] for i in (0, across - 1, -across, -1))
            check.set(functools.reduce(operator.add, corners).fma(0.0, check.get()))
            out.column(places[0], first_channel + offset, mask).store_tile(k, places, values)

    tiles = product(grid)
    strips = ceil_div(tiles, schedule.rows)
    for block, group, turn in k.tasks(blocks, groups, turns):
        first, last = (strips * edge // blocks * schedule.rows for edge in (block, block + 1))
        start, stop = (panel_count * edge // turns for edge in (turn, turn + 1))
        count, is_new = last.at_most(tiles) - first, ~k.memo.read().equals(block * groups + group)
        with k.when(is_new):
            k.memo.write(block * groups + group)
            for index in k.range(count):
                spread_tile(first + index, index, group)

        def products_of(panel: Int, plane: Index, start: Int = start) -> Pointer:
            return products + ((panel - start) * form.planes + plane) * schedule.product_plane

        for plane in k.range(form.planes):
            if form.is_paired:
                with k.when(is_new):
                    _scale_plane(k, schedule, plane, count, gains.at(plane))
            for panel in k.range(start, stop):
                wrapped = (plane + 1 < form.planes).select(
                    weights.at(group, start, plane + 1), weights.at(group, stop)
                )
                following = (panel + 1 < stop).select(weights.at(group, panel + 1, plane), wrapped)
                filters, left = weights.at(group, panel, plane), channels - panel * panels.width
                _multiply(
                    k, schedule, plane, (filters, following), products_of(panel, plane), count, left
                )
        check = Variable(k.constant(0))
        for panel in k.range(start, stop):
            left = channels - panel * panels.width
            channel_range = (group + 1) * channels - left, left.at_most(panels.width)
            for index in k.range(count):
                source = products_of(panel, 0) + index * panels.width
                collect_tile(first + index, source, channel_range, check)
        k.doubt(check.get().is_nan().any())


def _strip(k: KernelBuilder, schedule: Schedule, plane: Index, tile: Int) -> Strip:
    start = plane * schedule.spread_plane + tile // schedule.rows * schedule.strip_pitch
    return Strip(k, k.scratch + start, schedule.rows, schedule.depth)


def _spread_input(
    k: KernelBuilder, schedule: Schedule, plane: Index, tile: Int, channel: Int
) -> Pointer:
    """Return where a block's spread inputs lie in scratch."""
    if schedule.form.is_paired:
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
    weights: tuple[Pointer, Pointer],
    products: Pointer,
    tiles: Int,
    channels_left: Int,
) -> None:
    """Multiply one plane by a panel of weights, while fetching the panel that is needed next."""
    rows, panels, (filters, following) = schedule.rows, schedule.panels, weights
    lines = 3 if schedule.form.is_paired else 1  # prefetched in each step
    step_size = 3 * panels.pitch if schedule.form.is_paired else panels.pitch * panels.fold
    pace = ceil_div(k.integer(step_size), lines * ceil_div(tiles, rows))
    ahead = [Prefetcher(following, pace)] * lines
    for masks in panels.masks(k, channels_left):
        for first in k.range(0, tiles, rows):
            if schedule.form.is_paired:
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
    transform: Callable[[Matrix, Sequence[Vec]], list[Vec]],
    matrices: Sequence[Matrix],
    square: Sequence[Sequence[Vec]],
) -> list[Vec]:
    """Transform the columns and then the rows. Return the result in row-major order."""
    columns = [transform(matrices[0], column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(matrices[1], row)]

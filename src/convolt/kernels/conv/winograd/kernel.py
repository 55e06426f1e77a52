"""Winograd's F(m, r) convolution on two axes, its three stages fused so that tiles stay in cache.

A block of tiles is spread into planes, one for each element of an input tile. For each panel of
output channels, every plane is one matrix product, and the products are collected into output
tiles. The taps of a third axis, and of one whose tile is 1, join the channels: they are summed
directly, which takes more arithmetic but fewer weights.

The transforms spread each input's rounding error over its tile: see `guard`. Integers have
no such error, but must stay in range: see `whole`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from convolt.codegen import (
    Array,
    Halves,
    Index,
    Int,
    Pointer,
    Variable,
    Vec,
    ceil_div,
    product_of,
    unravel,
)
from convolt.geometry import Window
from convolt.kernels.conv.patch import as_volume, input_patch, output_patch, volume_pads
from convolt.kernels.conv.pixels import Pixels, pixels_argument
from convolt.kernels.conv.winograd import whole
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.conv.winograd.guard import Guard, guard_argument
from convolt.kernels.conv.winograd.late import multiply_late
from convolt.kernels.conv.winograd.schedule import Division, WinogradSchedule
from convolt.kernels.conv.winograd.transforms import Matrix, collect_outputs, spread_inputs
from convolt.kernels.conv.winograd.weights import WinogradWeights
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products import Product, Strip
from convolt.kernels.products.tile import Prefetcher, Tile
from convolt.kernels.sweeps import Rows, tile_sweep, window_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Sweep, Tensor, Work


def winograd(
    setup: Setup,
    form: Form,
    product: Product,
    sources: Sequence[Tensor],
    weights: WinogradWeights,
    out: Mapped,
    window: Window,
    pads: Sequence[int],
    padding: Tensor | None = None,
) -> Call:
    """Convolve [batch, *spatial, channels]. The sources are joined along their channels.

    With several groups there is one source. Bytes are as `direct` takes them.
    """
    rows, (ignored, packed, filters), panels = window_rows(window, pads), weights, product.panels
    if product.dot:
        sources, padding = (
            list(map(product.dot.viewed, sources)),
            padding and product.dot.viewed(padding),
        )
    sources, out, window = list(map(as_volume, sources)), out.viewed(as_volume), window.lifted(3)
    groups, planes = filters.shape[0], form.planes
    inputs = sum([source.shape[-1] for source in sources]) // groups
    panel_count, depth = packed.panels.shape[1], form.summed_taps * inputs
    by_group = [source.split_axis(-1, groups).move_axis(-2, 0) for source in sources]
    tiles = form.tiles(out.shape[:-1])
    schedule = WinogradSchedule.derive(setup, form, depth, product, out.shape[-1] // groups, tiles)
    strips, blocks, turns = Division.derive(setup, schedule, tiles, panel_count)
    products = planes * ceil_div(panel_count, turns) * schedule.product_plane

    def sweep(rows: Rows) -> Sweep:
        edges = [strips * block // blocks * schedule.rows for block in range(blocks + 1)]
        return tile_sweep(sources, out, groups * turns, rows, form.sizes, edges)

    work = Work(
        blocks * groups * turns,
        groups
        * strips
        * panel_count
        * planes
        * (30 + depth * product.channel_cycles(schedule.rows)),
        setup.itemsize
        * (
            schedule.products_start
            + max(products, (window.taps * inputs + panels.lanes) * panels.lanes)
        ),
        sweep=rows and functools.partial(sweep, rows),
    )
    axes = tuple(zip(*window, volume_pads(pads), strict=True))
    return _winograd.call(
        setup,
        work,
        schedule,
        any(source.shape[-1] % panels.lanes for source in by_group),
        pixels=pixels_argument(by_group, axes, padding),
        weights=packed.panels,
        extras=packed.extras,
        guards=() if ignored is None else (guard_argument(setup, form, filters, ignored),),
        out=out.argument(),
        blocks=blocks,
        turns=turns,
    )


@Kernel
def _winograd(
    k: KernelBuilder,
    schedule: WinogradSchedule,
    has_ragged_input: bool,
    /,
    *,
    pixels: Pixels,
    weights: Array,
    extras: Sequence[Array],
    guards: Sequence[Guard],
    out: MappedArray,
    blocks: Int,
    turns: Int,
) -> None:
    batch, slices, height, width, all_channels = out.shape
    groups, panel_count, *_ = weights.shape
    channels = all_channels // groups
    form, panels = schedule.form, schedule.product.panels
    down, across = form.sizes
    steps = down * form.strides[0], across * form.strides[1]
    grid = batch, slices, ceil_div(height, down), ceil_div(width, across)
    summed = [math.prod(form.kernel[:-2]), *map(operator.floordiv, form.kernel[-2:], form.taps)]
    products = k.scratch + schedule.products_start
    checks = [(guard, guard.needed_channels(k)) for guard in guards]
    # Whether each tile of the block is uneven, after their count.
    uneven = (k.scratch + form.planes * schedule.spread_plane).viewed_as("int32")

    def first_output(tile: Int) -> list[Int]:
        image, z, band, strip = unravel(tile, grid)
        return [image, z, band * down, strip * across]

    def spread_tile(tile: Int, index: Int, group: Int) -> None:
        image, *point = first_output(tile)
        starts = [at * s - pad for at, (_, s, _, pad) in zip(point, pixels.axes, strict=True)]
        filled, squares = Variable(k.integer(0)), [Variable(k.constant(0)) for _ in range(2)]
        for tap in k.grid(summed):
            corner = [image, *map(operator.add, starts, tap)]
            for source in k.rows(pixels.sources):
                own = Array(source.at(group), source.shape[1:], source.strides[1:])
                patch = input_patch(k, own, corner, form.sides, pixels.padding.pointer)
                for channel, mask in k.vectors(source.shape[-1], ragged=has_ragged_input):
                    start = _strip(k, schedule, 0, index).at(
                        filled.get() + channel, index % schedule.rows
                    )
                    places = [
                        start + number * schedule.spread_plane for number in range(form.planes)
                    ]
                    for place in places:
                        place.prefetch()
                    for row in patch[-steps[0] :]:  # what the tile after next is the first to read
                        for pixel in row[-steps[1] :]:
                            (pixel + channel + own.strides[3] * (2 * steps[1])).prefetch(2)
                    square = [[(pixel + channel).load(mask) for pixel in row] for row in patch]
                    for total, x in zip(
                        itertools.cycle(squares if guards else []),
                        itertools.chain(*zip(*square, strict=True)),
                    ):
                        total.set(x.fma(x, total.get()))
                    values = _spread(form, square)
                    for place, value in zip(places, values, strict=True):
                        place.store(value)
                filled.set(filled.get() + source.shape[-1])
        energy = squares[0].get() + squares[1].get()
        for guard, needed in checks:
            is_uneven = guard.is_uneven(
                k,
                pixels,
                group,
                [image, *point],
                (height, width),
                energy,
                needed,
                is_ragged=has_ragged_input,
            )
            (uneven + 1 + index).write(flag := is_uneven.select(k.integer(1), k.integer(0)))
            uneven.write(uneven.read() + flag)

    def uneven_tiles(first: Int, count: Int) -> Iterator[list[Int]]:
        for index in k.range(count):
            with k.when((uneven + 1 + index).read() > 0):
                yield first_output(first + index)

    def collect_tile(tile: Int, source: Pointer, channel_range: tuple[Int, Int]) -> None:
        *plane, top, left = first_output(tile)
        places = output_patch(out, plane, top, left, down, across)
        first_channel, count = channel_range
        for offset, mask in k.vectors(count, ragged=panels.is_ragged):
            planes = (
                source + offset + number * schedule.product_plane for number in itertools.count()
            )
            square = [
                [next(planes).load() for _ in range(form.sides[1])] for _ in range(form.sides[0])
            ]
            values = _collect(form, square)
            out.column(places[0], first_channel + offset, mask).store_tile(k, places, values)

    tiles = product_of(grid)
    strips = ceil_div(tiles, schedule.rows)
    for block, group, turn in k.tasks(blocks, groups, turns):
        first, last = (strips * edge // blocks * schedule.rows for edge in (block, block + 1))
        start, stop = (panel_count * edge // turns for edge in (turn, turn + 1))
        count, is_new = last.at_most(tiles) - first, ~k.memo.read().equals(block * groups + group)
        with k.when(is_new):
            k.memo.write(block * groups + group)
            uneven.write(0)
            for index in k.range(count):
                spread_tile(first + index, index, group)

        def products_of(panel: Int, plane: Index, start: Int = start) -> Pointer:
            return products + ((panel - start) * form.planes + plane) * schedule.product_plane

        for panel in k.range(start, stop) if form.is_late else ():
            multiply_late(
                k,
                form,
                weights.at(group, panel),
                schedule.depth,
                lambda plane, tile: _strip(k, schedule, plane, k.integer(0)).at(k.integer(0), tile),
                functools.partial(products_of, panel),
            )
        for plane in () if form.is_late else k.range(form.planes):
            with k.when(is_new):
                for index in k.range(0, count, schedule.rows):
                    strip = _strip(k, schedule, plane, index)
                    strip.prepare(strip.written(count - index - 1), [x.at(plane) for x in extras])
                for index in k.range(0, count, schedule.rows):
                    _strip(k, schedule, plane, index).finish([x.at(plane) for x in extras])
            for panel in k.range(start, stop):
                wrapped = (plane + 1 < form.planes).select(
                    weights.at(group, start, plane + 1), weights.at(group, stop)
                )
                following = (panel + 1 < stop).select(weights.at(group, panel + 1, plane), wrapped)
                filters, left = weights.at(group, panel, plane), channels - panel * panels.width
                _multiply(
                    k, schedule, plane, (filters, following), products_of(panel, plane), count, left
                )
        for panel in k.range(start, stop):
            left = channels - panel * panels.width
            channel_range = (group + 1) * channels - left, left.at_most(panels.width)
            for index in k.range(count):
                source = products_of(panel, 0) + index * panels.width
                collect_tile(first + index, source, channel_range)
        for guard in guards:
            with k.when(uneven.read() > 0):
                for channel in k.range(
                    start * panels.width, (stop * panels.width).at_most(channels), k.lanes
                ):
                    guard.redo(k, pixels, group, uneven_tiles(first, count), out, channel, products)


def _strip(k: KernelBuilder, schedule: WinogradSchedule, plane: Index, tile: Int) -> Strip:
    start = plane * schedule.spread_plane + tile // schedule.rows * schedule.strip_pitch
    return schedule.product.strip(k, k.scratch + start, schedule.rows, schedule.depth)


def _multiply(
    k: KernelBuilder,
    schedule: WinogradSchedule,
    plane: Int,
    weights: tuple[Pointer, Pointer],
    products: Pointer,
    tiles: Int,
    channels_left: Int,
) -> None:
    """Multiply one plane by a panel of weights, while fetching the panel that is needed next."""
    rows, product, (filters, following) = schedule.rows, schedule.product, weights
    panels = product.panels
    pace = ceil_div(k.integer(panels.pitch * panels.fold), ceil_div(tiles, rows))
    ahead = [Prefetcher(following, pace)] * product.rounds
    for masks in panels.masks(k, channels_left):
        for first in k.range(0, tiles, rows):
            tile, strip = Tile(k, rows, panels, masks), _strip(k, schedule, plane, first)
            strip.multiply(tile, strip.written(), filters, k.integer(panels.pitch), ahead)
            tile.spill(products + first * panels.width, panels.width)


def _spread(form: Form, square: Sequence[Sequence[Vec]]) -> list[Vec]:
    if form.is_whole:
        square = [list(map(Halves.of, row)) for row in square]
    values = _both_axes(spread_inputs, [m.inputs for m in form.matrices], square)
    return whole.centred(form, values) if form.is_whole else values


def _collect(form: Form, square: Sequence[Sequence[Vec]]) -> list[Vec]:
    values = _both_axes(collect_outputs, [m.outputs for m in form.matrices], square)
    return [whole.divided(form, value) for value in values] if form.is_whole else values


def _both_axes(
    transform: Callable[[Matrix, Sequence[Vec]], list[Vec]],
    matrices: Sequence[Matrix],
    square: Sequence[Sequence[Vec]],
) -> list[Vec]:
    """Transform the columns and then the rows. Return the result in row-major order."""
    columns = [transform(matrices[0], column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(matrices[1], row)]

"""Windows that slide over each channel: depthwise convolution, small groups, and pooling.

A tile is a few rows and columns of one vector of channels. Each input is loaded once for all the
outputs of the tile that need it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from convolt.codegen import (
    CACHE_LINE,
    Array,
    DType,
    Int,
    Pointer,
    Variable,
    Vec,
    ceil_div,
    stacked,
)
from convolt.geometry import Window
from convolt.kernels.conv.groups import Groups, Span
from convolt.kernels.conv.patch import as_volume, output_patch, volume_pads
from convolt.kernels.conv.stacks import Stacks
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.filler import filler
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.packing import pack_panels
from convolt.kernels.sums import guard_sums
from convolt.kernels.sweeps import tile_sweep, window_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

Operation = Literal["convolve", "max", "sum"]

_DEPTHWISE = Groups()
_MOST_UNROLLED = 49  # multiplications per output
_LONGEST_UNROLLED_ROW = 64
_MOST_PLAIN_TERMS = 1024  # of a sum. Pooled values tend to share a sign, and so drift early.


@dataclass(frozen=True)
class SlidingSchedule:
    rows: int
    columns: int
    unrolled: tuple[int, int]
    """The taps, down and across, that are straight-line code. Loops cover the others."""
    margin: int | None
    """How far a tile's inputs may overhang either side. None if that is not known, as when it
    is wider than the image."""
    is_ragged: bool
    prefetches: bool
    stacks: Stacks | None
    """How bytes are multiplied."""

    @staticmethod
    def derive(
        setup: Setup,
        x: Tensor,
        shape: Sequence[int],
        window: Window,
        pads: Sequence[int],
        groups: Groups = _DEPTHWISE,
        dot: Dot | None = None,
    ) -> SlidingSchedule:
        """Both x and the result's shape are [batch, *spatial, channels]."""
        window, (*_, height, width, channels) = window.lifted(3), (1, *shape[1:])
        past_right = (width - 1) * window.strides[2] + window.spans[2] - pads[-1] - x.shape[-2]
        padding = max(pads[-1], past_right)
        (_, down, across), group_size = window.kernel, groups.inputs
        if down * across * group_size > _MOST_UNROLLED // group_size:
            down = 1
        if across * group_size > _LONGEST_UNROLLED_ROW:
            across = 1
        is_roomy = setup.target.registers >= 32
        reuses_rows = down > window.strides[1] and window.dilations[1] == 1
        rows = 2 if reuses_rows and height > 1 and (is_roomy or across <= 3) else 1
        is_wide = is_roomy and across <= (5 if window.strides[2] == 1 else 3)
        # A long row of taps needs eight sums to keep the multipliers busy.
        is_long = is_roomy and group_size == 1 and across > 8
        columns = 8 if is_wide or (rows == 1 and (is_long or across * group_size <= 5)) else 4

        def stacks(rows: int) -> Stacks | None:
            downs = readers(rows, down, window.strides[1], window.dilations[1])
            return dot and Stacks.of(dot, downs, group_size)

        if (
            (single := stacks(1))
            and (double := stacks(rows))
            and len(double.uses) > rows * len(single.uses)
        ):
            rows = 1  # the second row's taps would straddle two words
        tiles = [(rows, columns)]
        if columns == 8 and setup.fits_tiles:
            has_third_row = is_roomy and rows == 2 and across * group_size <= 3 and not dot
            tiles += [(rows, 7), (3, 7)] if has_third_row else [(rows, 7)]

        def cycles(tile: tuple[int, int]) -> float:
            count = ceil_div(height, tile[0]) * ceil_div(width, tile[1])
            return count * (tile[0] + 0.7) * tile[1]  # the rows above and below are loaded too

        rows, columns = min(tiles, key=cycles)
        columns = setup.schedule.tile_rows or columns
        margin = window.spans[2] // 2
        is_large = (
            x.dtype.itemsize * math.prod(shape) * math.prod(window.strides)
            > 2 * setup.target.l2_bytes
        )
        return SlidingSchedule(
            rows,
            columns,
            (down, across),
            margin if width >= columns and padding <= margin else None,
            channels % setup.lanes() != 0,
            is_large or not setup.fits_tiles,
            stacks(rows),
        )


class SlidingFilters(NamedTuple):
    packed: Tensor
    """From `pack_sliding`, or from `pack_stacks` if the schedule has stacks."""
    groups: Groups
    schedule: SlidingSchedule


def pack_sliding(setup: Setup, filters: Tensor, groups: Groups) -> Tensor:
    """Rearrange [channels, group size, *kernel] as [1, vectors, taps * group size, width]."""
    by_tap = filters.permute([*range(2, filters.rank), 1, 0]).with_axis(0)
    return pack_panels(setup, groups.panels(setup.lanes()), [by_tap])


def sliding(
    setup: Setup,
    operation: Operation,
    x: Tensor,
    out: Mapped,
    window: Window,
    pads: Sequence[int],
    filters: SlidingFilters | None = None,
    padding: Tensor | None = None,
) -> Call:
    """Slide over [batch, *spatial, channels], with adjacent channels.

    Bytes that are convolved come with a pixel of padding.
    """
    rows, groups = window_rows(window, pads), filters.groups if filters else _DEPTHWISE
    schedule = (
        filters.schedule if filters else SlidingSchedule.derive(setup, x, out.shape, window, pads)
    )
    x, out, window = as_volume(x), out.viewed(as_volume), window.lifted(3)
    batch, depth, height, width, channels = out.shape
    tile, across = (schedule.rows, schedule.columns), ceil_div(width, schedule.columns)
    tasks = batch * depth * ceil_div(height, schedule.rows) * across
    vectors = tasks * math.prod(tile) * ceil_div(channels, groups.width(setup.lanes()))
    fill = padding or filler(x.dtype, _neutral(operation, x.dtype), x.shape[-1])
    return _sliding.call(
        setup,
        Work(
            tasks,
            vectors * (4 + window.taps * groups.inputs / 2),
            sweep=rows and (lambda: tile_sweep([x], out, across, rows, tile)),
        ),
        operation,
        groups,
        window,
        schedule,
        x=x,
        weights=filters.packed if filters else fill,
        out=out.argument(),
        pads=volume_pads(pads),
        fill=fill,
    )


def lowest(dtype: DType) -> float:
    """Return the maximum of no values."""
    return -math.inf if dtype.kind == "f" else float(np.iinfo(dtype).min)


def _neutral(operation: Operation, dtype: DType) -> float:
    return lowest(dtype) if operation == "max" else 0.0


@Kernel
def _sliding(
    k: KernelBuilder,
    operation: Operation,
    groups: Groups,
    window: Window,
    schedule: SlidingSchedule,
    /,
    *,
    x: Array,
    weights: Array,
    out: MappedArray,
    pads: Sequence[Int],
    fill: Array,
) -> None:
    batch, depth, height, width, channels = out.shape
    rows, columns = schedule.rows, schedule.columns
    downs = readers(rows, schedule.unrolled[0], window.strides[1], window.dilations[1])
    acrosses = readers(columns, schedule.unrolled[1], window.strides[2], window.dilations[2])
    looped = [
        size // part for size, part in zip(window.kernel, (1, *schedule.unrolled), strict=True)
    ]
    group_size, pitch = groups.inputs, groups.width(k.lanes)
    tap_size, busy = group_size * pitch, None if pitch == k.lanes else k.lanes_below(pitch)
    is_long = (
        operation != "max" and k.dtype.kind == "f" and window.taps * group_size > _MOST_PLAIN_TERMS
    )

    # Only the outer columns can lie in the padding, and read fill.
    margin = math.inf if schedule.margin is None else schedule.margin

    def walk(row: Pointer, step: Int, left: Int, fill_at: Pointer) -> Iterator[Pointer]:
        """Give a row's pixel for each of the tile's input columns."""
        reached = 0
        for across in acrosses:
            row, reached = (row + step * (across - reached)).opaque(), across
            is_outer = min(across, max(acrosses) - across) < margin
            yield (left + across).within(x.shape[3]).select(row, fill_at) if is_outer else row

    def gather(
        sums: list[Variable[Vec]],
        origin: list[Int],
        tap: list[Int],
        span: Span,
    ) -> None:
        """Add some taps. Rows in the padding are skipped."""
        image, z, top, left = origin
        number = (tap[0] * window.kernel[1] + tap[1]) * window.kernel[2] + tap[2]
        filters = weights.pointer + span.output * (window.taps * group_size) + number * tap_size
        for down, readers_down in downs.items():
            with k.when(z.within(x.shape[1]) & (top + down).within(x.shape[2])):
                start = x.at(image, z, top + down, left) + span.input
                sources = walk(start, x.strides[3], left, fill.pointer)
                for source, readers_across in zip(sources, acrosses.values(), strict=True):
                    members = groups.members(source.load(span.input_mask).cast(k.dtype))
                    for (row, i), (column, j) in itertools.product(readers_down, readers_across):
                        total = sums[row * columns + column]
                        own = filters + (i * window.kernel[2] + j) * tap_size
                        taps = ((own + m * pitch).load(busy) for m in range(group_size))
                        total.set(_combine(operation, total.get(), members, taps))

    def gather_stacks(
        sums: list[Variable[Vec]],
        origin: list[Int],
        tap: list[Int],
        span: Span,
    ) -> None:
        assert schedule.stacks is not None
        (image, z, top, left), (dot, words, uses) = origin, schedule.stacks
        count, number = schedule.unrolled[1], (tap[0] * looped[1] + tap[1]) * looped[2] + tap[2]
        filters = (
            weights.pointer + span.output * weights.shape[2] + number * (len(uses) * count * pitch)
        )

        def line(down: int) -> Iterator[Pointer]:
            is_inside = z.within(x.shape[1]) & (top + down).within(x.shape[2])
            start = is_inside.select(x.at(image, z, top + down, left) + span.input, fill.pointer)
            return walk(start, is_inside.select(x.strides[3], k.integer(0)), left, fill.pointer)

        for index, slots in enumerate(words):
            lines = {down: line(down) for down, _ in slots}
            own = [(use, row) for use, (word, row, _) in enumerate(uses) if word == index]
            taps = {
                (row, j): (filters + (use * count + j) * pitch).load(busy)
                for (use, row), j in itertools.product(own, range(count))
            }
            for readers_across in acrosses.values():
                members = {
                    down: groups.members(next(sources).load(span.input_mask))
                    for down, sources in lines.items()
                }
                inputs = stacked([members[down][member] for down, member in slots])
                for (_, row), (column, j) in itertools.product(own, readers_across):
                    total = sums[row * columns + column]
                    total.set(dot(inputs, taps[row, j], total.get()))

    def next_rows(image: Int, z: Int, top: Int, left: Int) -> list[tuple[Pointer, int]]:
        """Return the runs of pixels that the next tile is the first to touch, and their lengths."""
        deep, down, across = window.strides
        runs = [(out.arrays[0].at(image, z, top + i, left + columns), columns) for i in range(rows)]
        bottom = (top + rows - 1) * down - pads[1] + window.spans[1] - 1
        start = (left + columns - 1) * across - pads[2] + window.spans[2]
        for i in range(min(rows * down, len(downs)) if across <= 2 else 0):
            runs.append((x.at(image, z * deep, bottom - i, start), columns * across))
        return runs

    for image, z, band, strip in k.tasks(
        batch, depth, ceil_div(height, rows), ceil_div(width, columns)
    ):
        left = strip * columns
        if schedule.margin is not None:
            left = left.at_most(width - columns)  # the last tile overlaps the one before
        corner = z, band * rows, left
        places = output_patch(out, (image, z), *corner[1:], rows, columns)
        streams = next_rows(image, *corner) if schedule.prefetches else []
        for span in groups.spans(k, channels, is_ragged=schedule.is_ragged):
            channel, mask = span.output, span.output_mask
            for number, (pointer, count) in enumerate(streams):
                for line in range(0, count * k.lanes, CACHE_LINE // pointer.dtype.itemsize):
                    first = channel if number < rows else span.input
                    (pointer + first * count + line).prefetch(to_write=number < rows)
            has_bias = operation == "convolve" and out.is_biased
            neutral = k.constant(_neutral(operation, x.pointer.dtype))
            start = out.bias(places[0], channel, mask) if has_bias else neutral
            sums = [Variable(start) for _ in places]
            guard = guard_sums(k, sums, is_long=is_long)
            for tap in k.grid(looped):
                axes = zip(corner, window.strides, pads, tap, window.dilations, strict=True)
                origin = [image, *(at * s - pad + shift * d for at, s, pad, shift, d in axes)]
                (gather_stacks if schedule.stacks else gather)(sums, origin, tap, span)
                guard.count(math.prod(schedule.unrolled) * group_size)
            guard.finish()
            totals = [total.get() for total in sums]
            out.column(places[0], channel, mask).store_tile(k, places, totals, has_bias=has_bias)


def readers(
    outputs: int, taps: int, stride: int, dilation: int
) -> dict[int, list[tuple[int, int]]]:
    """Map each input offset along an axis to the (output, tap) pairs that read it."""
    found: dict[int, list[tuple[int, int]]] = {}
    for output, tap in itertools.product(range(outputs), range(taps)):
        found.setdefault(output * stride + tap * dilation, []).append((output, tap))
    return dict(sorted(found.items()))


def _combine(operation: Operation, total: Vec, members: Sequence[Vec], taps: Iterator[Vec]) -> Vec:
    if operation == "max":
        return total.maximum(members[0])
    if operation == "sum":
        return total + members[0]
    for member, tap in zip(members, taps, strict=True):
        total = member.fma(tap, total)
    return total

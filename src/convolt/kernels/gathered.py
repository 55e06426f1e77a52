"""A matrix product whose operands are both read where they lie, with any strides.

The left one is only ever broadcast, so its rows and its depth can each be several axes, such as
those of an image's windows. The right one passes through scratch, a chunk of the depth at a time.
This suits operands that are used too seldom to repay packing: gradients, and a call's weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from convolt.codegen import (
    Array,
    Index,
    Int,
    Mask,
    Pointer,
    Variable,
    ceil_div,
    product_of,
    transposed,
    unravel,
)
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.products.tile import Panels, Tile, tile_cycles, tile_rows
from convolt.kernels.sums import RUN
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work, coalesce

_CHUNK = 128  # of the depth. A panel of it fills most of L1.
DEEPEST_SLAB = _CHUNK * RUN
"""The greatest depth that one task sums. The caller adds up the slabs of a deeper product."""
_SHALLOWEST_SLAB = 4 * _CHUNK
_MOST_TILE_ROWS = 8  # each takes a general-purpose register
_BLOCK_ROWS = 96, 1024  # the fewest that repay a copy of the panel, and the most that L2 holds
_ENOUGH_TASKS = 16
_USUAL_RANK = 3  # fewer axes are padded to this, to share code


@dataclass(frozen=True)
class _Schedule:
    panels: Panels
    rows: int
    turns_right: bool
    """Whether the right operand has its depth adjacent, instead of its columns."""
    turns_out: bool
    """Whether the result has its rows adjacent."""


def slab_count(groups: int, rows: int, columns: int, depth: int, *, is_shared: bool) -> int:
    """Return in how many parts to sum. If threads share it, a small result needs more tasks."""
    tasks = groups * ceil_div(columns, 64) * ceil_div(rows, _BLOCK_ROWS[1] // 2)
    wanted = min(ceil_div(_ENOUGH_TASKS, tasks), depth // _SHALLOWEST_SLAB) if is_shared else 1
    return max(1, wanted - wanted % 2, ceil_div(depth, DEEPEST_SLAB))


def gathered_product(setup: Setup, left: Tensor, row_axes: int, right: Tensor, out: Mapped) -> Call:
    """Multiply [groups, *rows, *depth] by [groups, *depth, columns].

    Out is [slabs, groups, rows, columns]. In it and in right, one of the last two axes is adjacent.
    """
    slabs, groups, rows, columns = out.shape
    depth = math.prod(right.shape[1:-1])
    panels = Panels.derive(setup, columns)
    height = tile_rows(replace(setup, fits_tiles=False), panels, 10**6, _MOST_TILE_ROWS)
    others = slabs * groups * panels.count(columns)
    fewest, most = _BLOCK_ROWS
    enough = _ENOUGH_TASKS if setup.threads > 1 else 1
    blocks = max(ceil_div(rows, most), min(ceil_div(enough, others), rows // fewest))
    if others * blocks < 4 * setup.threads and setup.threads > 1:  # then none may be left over
        even = setup.threads // math.gcd(others, setup.threads)
        blocks = min(ceil_div(blocks, even) * even, ceil_div(rows, 2 * height))
    block = ceil_div(rows, blocks * height) * height
    turns_out = out.tensor.strides[-1] != 1 and columns > 1
    turns_right, by_depth = right.strides[-1] != 1 and columns > 1, _axes(right, 1, right.rank - 1)
    assert not turns_right or by_depth.strides[-1] == 1, "no axis of the right operand is adjacent"
    work = Work(
        others * ceil_div(rows, block),
        others / slabs * ceil_div(rows, height) * (depth + 8) * tile_cycles(height, panels),
        setup.itemsize * (_CHUNK + block + 2 * setup.lanes()) * panels.width
        + 8 * (2 * _CHUNK + block + height + _MOST_TILE_ROWS),
    )
    return _gathered.call(
        setup,
        work,
        _Schedule(panels, height, turns_right, turns_out),
        left_rows=_axes(left, 1, 1 + row_axes),
        left_depth=_axes(left, 1 + row_axes, left.rank),
        right=by_depth,
        column_stride=right.strides[-1],
        out=(out.viewed(lambda t: t.move_axis(2, 3)) if turns_out else out).argument(),
        block=block,
    )


def _axes(x: Tensor, start: int, stop: int) -> Tensor:
    """Return a view of the groups and some axes, as few as can be."""
    (merged,) = coalesce([x.view(x.shape[start:stop], x.strides[start:stop])])
    ones = max(0, _USUAL_RANK - merged.rank)
    return x.view(
        (x.shape[0], *[1] * ones, *merged.shape), (x.strides[0], *[0] * ones, *merged.strides)
    )


@Kernel
def _gathered(
    k: KernelBuilder,
    schedule: _Schedule,
    /,
    *,
    left_rows: Array,
    left_depth: Array,
    right: Array,
    column_stride: Int,
    out: MappedArray,
    block: Int,
) -> None:
    panels, height, width = schedule.panels, schedule.rows, schedule.panels.width
    slabs, groups, *sizes = out.shape
    rows, columns = sizes[::-1] if schedule.turns_out else sizes
    depth = product_of(right.shape[1:])
    panel = k.scratch
    sums = panel + (_CHUNK + k.lanes) * width
    depth_offsets = (sums + (block + k.lanes) * width).viewed_as("int64")
    row_offsets = depth_offsets + _CHUNK

    tasks = slabs, groups, ceil_div(columns, width), ceil_div(rows, block)
    for slab, group, number, part in k.tasks(*tasks):
        top, column = part * block, number * width
        count, origin = (rows - top).at_most(block), left_rows.at(group)
        _list_offsets(k, left_rows, top, count, row_offsets)
        for spare in range(height + _MOST_TILE_ROWS):
            (row_offsets + count + spare).write((row_offsets + (count - 1)).read())
        first, stop = depth * slab // slabs, depth * (slab + 1) // slabs
        chunk = ceil_div(stop - first, ceil_div(stop - first, _CHUNK))
        for start in k.range(first, stop, chunk):
            length = (stop - start).at_most(chunk)
            _list_offsets(k, left_depth, start, length, depth_offsets)
            source = right.at(group) + column * column_stride
            for position, offset, run in _runs(k, right, start, length):
                target = panel + position * width
                if schedule.turns_right:
                    used = (columns - column).at_most(width)
                    _turn_in(k, source + offset, column_stride, run, used, target, width)
                else:
                    used = columns - column
                    _copy_in(k, source + offset, right.strides[-1], run, used, target, panels)
            for masks in panels.masks(k, columns - column):
                for row in k.range(0, count, height):
                    tile, kept = Tile(k, height, panels, masks), sums + row * width
                    is_final = (start + length).equals(stop)
                    if not schedule.turns_out:
                        with k.when(is_final):
                            _prefetch(out, (slab, group), top + row, height, column, masks, k.lanes)
                    _multiply(
                        k, tile, origin, row_offsets + row, depth_offsets, length, panel, width
                    )
                    with k.when(start > first):
                        _add(k, tile, kept, width)
                    if schedule.turns_out:
                        tile.spill(kept, width)
                        continue
                    for stores in k.either(is_final):
                        if stores:
                            own = [top + (row + i).at_most(count - 1) for i in range(height)]
                            tile.store(out, [out.at(slab, group, i) for i in own], column)
                        else:
                            tile.spill(kept, width)
        if schedule.turns_out:
            used = (columns - column).at_most(width)
            _turn_out(k, sums, width, count, used, out, (slab, group, column), top)


def _runs(k: KernelBuilder, x: Array, first: Int, count: Int) -> Iterator[tuple[Int, Int, Int]]:
    """Loop over some elements of a group in runs along the last axis: position, offset, length."""
    position = Variable(k.integer(0))
    with k.while_(lambda: position.get() < count):
        point = unravel(first + position.get(), x.shape[1:])
        length = (x.shape[-1] - point[-1]).at_most(count - position.get())
        steps = zip(point, x.strides[1:], strict=True)
        yield position.get(), sum((i * stride for i, stride in steps), k.integer(0)), length
        position.set(position.get() + length)


def _list_offsets(k: KernelBuilder, x: Array, first: Int, count: Int, offsets: Pointer) -> None:
    for position, offset, length in _runs(k, x, first, count):
        for index in k.range(length):
            (offsets + position + index).write(offset + index * x.strides[-1])


def _copy_in(
    k: KernelBuilder,
    source: Pointer,
    stride: Int,
    run: Int,
    columns: Int,
    target: Pointer,
    panels: Panels,
) -> None:
    masks = {left: k.lanes_below(columns - left) for left in range(0, panels.width, k.lanes)}
    for index in k.range(run):
        for left, mask in masks.items():
            line = source + index * stride + left
            (line + 8 * stride).prefetch()
            (target + index * panels.width + left).store(line.load(mask))


def _turn_in(
    k: KernelBuilder,
    source: Pointer,
    stride: Int,
    run: Int,
    columns: Int,
    target: Pointer,
    width: int,
) -> None:
    """The last square overhangs, where the next run will be written."""
    for left in k.range(0, columns, k.lanes):
        for index in k.range(0, run, k.lanes):
            inside = k.lanes_below(run - index)
            line, loaded = source + left * stride + index, []
            for i in range(k.lanes):
                loaded.append(line.load(inside))
                line = (left + i + 1 < columns).select(line + stride, line).opaque()
            for i, vector in enumerate(transposed(loaded)):
                (target + (index + i) * width + left).store(vector)


def _multiply(
    k: KernelBuilder,
    tile: Tile,
    origin: Pointer,
    row_offsets: Pointer,
    depth_offsets: Pointer,
    length: Int,
    panel: Pointer,
    width: int,
) -> None:
    height = len(tile.sums)
    rows = [(origin + (row_offsets + i).read()).opaque() for i in range(height)]
    for index in k.range(length):
        offset = (depth_offsets + index).read()
        # The next tile's rows take turns, which covers them whichever axis is adjacent.
        following = (row_offsets + height + (index & _MOST_TILE_ROWS - 1)).read()
        (origin + following + offset).prefetch()
        factors = [(panel + index * width + i * k.lanes).load() for i in range(len(tile.sums[0]))]
        for row, totals in zip(rows, tile.sums, strict=True):
            element = (row + offset).broadcast()
            for factor, total in zip(factors, totals, strict=True):
                # Unpinned, all the rows are loaded first, and there are too few registers.
                total.set(element.fma(factor, total.get()).pinned())


def _add(k: KernelBuilder, tile: Tile, kept: Pointer, width: int) -> None:
    for row, totals in enumerate(tile.sums):
        for index, total in enumerate(totals):
            total.set(total.get() + (kept + row * width + index * k.lanes).load())


def _prefetch(
    out: MappedArray,
    lead: Sequence[Index],
    top: Int,
    height: int,
    column: Int,
    masks: Sequence[Mask | None],
    lanes: int,
) -> None:
    for row in range(height):
        for index in range(len(masks)):
            out.prefetch(out.at(*lead, top + row), column + index * lanes)


def _turn_out(
    k: KernelBuilder,
    sums: Pointer,
    width: int,
    rows: Int,
    columns: Int,
    out: MappedArray,
    corner: Sequence[Int],
    top: Int,
) -> None:
    square, start = k.local(k.lanes * k.lanes), out.at(*corner)
    for left in k.range(0, columns, k.lanes):
        for row in k.range(0, rows, k.lanes):
            loaded = [(sums + (row + i) * width + left).load() for i in range(k.lanes)]
            for i, vector in enumerate(transposed(loaded)):
                (square + i * k.lanes).store(vector)
            inside = k.lanes_below(rows - row)
            for step in k.range((columns - left).at_most(k.lanes)):
                place = out.moved(start, -2, left + step)
                out.prefetch(place, top + row + 4 * k.lanes, 2)
                out.column(place, top + row, inside).store(place, (square + step * k.lanes).load())

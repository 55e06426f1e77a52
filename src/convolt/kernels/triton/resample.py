"""Apply tables of taps to one axis, or two adjacent ones: resize, its gradient, and shuffle.

The tensor is seen as [planes, rows, columns, inner]. With one table there are no columns. A line
of the tile is a plane or, where that lets a program reuse the rows it reads, one output row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from convolt.geometry import Taps
from convolt.kernels.triton.launch import Launch, sum_type, upload
from convolt.kernels.triton.tiles import (
    THREADS,
    choose_tile,
    elements_of,
    index_types,
    line_block,
    lines_of,
    own_slots,
    vector_length,
)

MOST_UNROLLED_TAPS = 16


def resample(
    shape: Sequence[int],
    axis: int,
    tables: Sequence[Taps],
    types: tuple[torch.dtype, torch.dtype],
    device: torch.device,
) -> Launch:
    """Resample a dense tensor from an axis on. Types are those of it and of the result.

    Two tables may have up to MOST_UNROLLED_TAPS taps for an output, and one any number.
    """
    planes, (rows, *others) = math.prod(shape[:axis]), tables
    adjacent = math.prod(shape[axis + len(tables) :])
    vector = min(vector_length(adjacent, dtype) for dtype in types)
    inner, columns = adjacent // vector, math.prod(taps.count for taps in others)
    taps_per_output = math.prod(len(taps.indices) for taps in tables)
    is_copy = all(taps.is_picking for taps in tables)
    by_rows = not is_copy and vector > 1 and columns * inner >= THREADS
    lines, slots = planes, rows.count * columns * inner
    if by_rows:
        lines, slots = planes * rows.count, columns * inner
    tile = choose_tile(lines, slots, vector, elements=16 if taps_per_output <= 4 else 8)
    index, table_type = index_types(lines, slots * vector, math.prod(shape[axis:]))

    def on_device(position: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        if position == len(tables):
            return None, None
        taps, stride = tables[position], math.prod(shape[axis + position + 1 :]) // vector
        offsets = upload(np.where(taps.outside, -1, taps.indices * stride), table_type, device)
        return offsets, None if is_copy else upload(taps.weights, sum_type(types[0]), device)

    (row_offsets, row_weights), (column_offsets, column_weights) = on_device(0), on_device(1)
    return Launch(
        _resample,
        tile.grid(triton.cdiv(lines, tile.lines), slots),
        (lines * slots * vector, types[1]),
        row_offsets=row_offsets,
        row_weights=row_weights,
        column_offsets=column_offsets,
        column_weights=column_weights,
        plane_stride=math.prod(shape[axis:]) // vector,
        lines=lines,
        slots=slots,
        rows=rows.count,
        columns=columns,
        inner=inner,
        row_taps=len(rows.indices),
        unrolled_row_taps=len(rows.indices) if taps_per_output <= MOST_UNROLLED_TAPS else 0,
        column_taps=taps_per_output // len(rows.indices),
        has_gaps=any(taps.outside.any() for taps in tables),
        by_rows=by_rows,
        index=index,
        **tile.arguments(),
    )


@triton.jit(do_not_specialize=["plane_stride", "lines", "slots", "rows", "columns", "row_taps"])
def _resample(
    x: tl.tensor,
    out: tl.tensor,
    row_offsets: tl.tensor,
    row_weights: tl.tensor,
    column_offsets: tl.tensor,
    column_weights: tl.tensor,
    plane_stride: tl.tensor,
    lines: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inner: tl.tensor,
    row_taps: tl.tensor,
    unrolled_row_taps: tl.constexpr,
    column_taps: tl.constexpr,
    has_gaps: tl.constexpr,
    by_rows: tl.constexpr,
    index: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_slots: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    line, slot = lines_of(line_block(index), tile_lines), own_slots(tile_slots, index)
    target = out + line.to(tl.int64) * slots * vector + elements_of(slot, vector)
    is_stored = (line < lines) & (slot < slots)
    # What overhangs repeats the last output, so that loads need no mask.
    line, slot = tl.minimum(line, lines - 1), tl.minimum(slot, slots - 1)

    pixel = slot // inner
    if by_rows:
        plane = line // rows
        row, column = line - plane * rows, pixel
    elif column_offsets is None:
        plane, row, column = line, pixel, 0
    else:
        plane, row = line, pixel // columns
        column = pixel - row * columns
    source = x + plane.to(tl.int64) * plane_stride * vector
    within = slot - pixel * inner

    if row_weights is None:
        offset = tl.load(row_offsets + row)
        is_read = offset >= 0
        if column_offsets is not None:
            across = tl.load(column_offsets + column)
            offset, is_read = offset + across, is_read & (across >= 0)
        total = _read(source, offset + within, is_read, has_gaps, vector)
    else:
        row_offsets, row_weights = row_offsets + row, row_weights + row
        total = tl.zeros(target.shape, row_weights.dtype.element_ty)
        if unrolled_row_taps:
            for _ in tl.static_range(unrolled_row_taps):
                offset, weight = tl.load(row_offsets), tl.load(row_weights)
                if column_offsets is None:
                    value = _read(source, offset + within, offset >= 0, has_gaps, vector)
                else:
                    value = tl.zeros_like(total)
                    for tap in tl.static_range(column_taps):
                        across = tl.load(column_offsets + tap * columns + column)
                        share = tl.load(column_weights + tap * columns + column)
                        is_read = (offset >= 0) & (across >= 0)
                        part = _read(source, offset + (across + within), is_read, has_gaps, vector)
                        value = _add_weighted(value, share, part)
                total = _add_weighted(total, weight, value)
                row_offsets, row_weights = row_offsets + rows, row_weights + rows
        else:
            for tap in tl.range(row_taps, loop_unroll_factor=4):
                entry = tl.cast(tap, tl.int64) * rows
                offset = tl.load(row_offsets + entry)
                value = _read(source, offset + within, offset >= 0, has_gaps, vector)
                total = _add_weighted(total, tl.load(row_weights + entry), value)
    tl.store(target, total.to(out.dtype.element_ty), is_stored)


@triton.jit
def _read(
    source: tl.tensor,
    offset: tl.tensor,
    is_read: tl.tensor,
    has_gaps: tl.constexpr,
    vector: tl.constexpr,
) -> tl.tensor:
    """Gaps are the pixels of a gradient that nothing reaches."""
    pointer = source + elements_of(offset, vector)
    return tl.load(pointer, is_read, 0) if has_gaps else tl.load(pointer)


@triton.jit
def _add_weighted(total: tl.tensor, weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.fma(tl.broadcast_to(weight, total.shape), value.to(total.dtype), total)

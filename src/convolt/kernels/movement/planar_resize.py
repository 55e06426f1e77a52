"""Resize planes by two tables of taps, a band of rows at a time.

Rows are blended a vector at a time, and columns sampled by picking lanes, which costs more. So
that is done first if there are fewer rows before than after. The band between lies in scratch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import Array, DType, Index, Int, Mask, Pointer, Vec, ceil_div
from convolt.geometry import Taps
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.movement.taps import TapTable, reader, table_of, tap_table
from convolt.runtime import (
    Call,
    Composite,
    Kernel,
    KernelBuilder,
    Setup,
    Tensor,
    Work,
    aligned_zeros,
)

_LINES = 4  # rows that are sampled together, and so share the loads of the table
_BAND_BYTES = 16 * 1024
_FEWEST_ROWS_PER_TAP = 8  # of a band that samples first: its neighbours repeat some of its rows

_Indices = NDArray[np.int64]


class _Order(IntEnum):
    ONLY_COLUMNS, ROWS_FIRST, COLUMNS_FIRST = range(3)


class _Columns(NamedTuple):
    """The table of the columns inside a kernel, in whole vectors of outputs."""

    loads: int
    """How many vectors hold a tap's inputs. If too many would, 0: lanes are read one by one."""
    is_shared: bool
    """Whether all taps pick from the same vectors."""
    table: TapTable
    starts: Array
    """Where those vectors start: [taps or 1, vectors of outputs, loads]."""

    def sample(
        self, k: KernelBuilder, lines: Sequence[Pointer], offset: Int, mask: Mask | None
    ) -> list[Vec]:
        """Return one vector of outputs from each line. The mask is that of a short line."""

        def load(tap: Index) -> list[list[Vec]]:
            listed = self.starts.at(tap, offset // k.lanes)
            starts = [(listed + number).read() for number in range(self.loads)]
            return [[reader(k, line)(start, mask) for start in starts] for line in lines]

        shared = load(0) if self.is_shared else None

        def values(tap: Index) -> list[Vec]:
            lanes = (self.table.indices.at(tap) + offset).load()
            if self.loads:
                return [k.target.isa.pick(vectors, lanes) for vectors in shared or load(tap)]
            return [line.gather(lanes).cast(k.dtype) for line in lines]

        return self.table.blend(k, lambda tap: (self.table.weights.at(tap) + offset).load(), values)


def resize_planar(setup: Setup, x: Tensor, out: Mapped, rows: Taps, columns: Taps) -> Call:
    """Resize [..., height, width], with adjacent columns."""
    *lead, height, width = out.shape
    lanes, down = setup.lanes(), len(rows.indices)
    table, sampling = _columns(columns, lanes, setup.dtype)
    before, after = ceil_div(x.shape[-1], lanes), ceil_div(width, lanes)
    blending = 0 if rows.is_picking else down + 1

    def fitting(vectors: int) -> int:
        return ceil_div(_BAND_BYTES, _LINES * vectors * setup.target.vector_bytes) * _LINES

    band = max(fitting(after), _FEWEST_ROWS_PER_TAP * down)
    used, among_used = _used_rows(rows)
    spans = _spans(among_used, band)
    counts = spans[:, 1] - spans[:, 0]
    steps = int(counts.sum()) * after * sampling + height * after * (down + 1)
    order, lines, pitch = _Order.COLUMNS_FIRST, int(counts.max(initial=0)), after
    if (plain := height * (before * blending + after * sampling)) <= steps:
        order, steps = _Order.ROWS_FIRST if blending else _Order.ONLY_COLUMNS, plain
        band, pitch = fitting(before if blending else after), before
        lines = band if blending else 0
    work = Work(
        math.prod(lead) * ceil_div(height, band),
        math.prod(lead) * (40 + 4 * height + steps),
        lines * pitch * setup.target.vector_bytes,
    )
    return _planar.call(
        setup,
        work,
        order,
        x.shape[-1] < lanes and order != _Order.ROWS_FIRST,
        # A shuffle goes back and forth in short rows, which the CPU does not see as a stream.
        order == _Order.ONLY_COLUMNS and x.shape == out.shape,
        x=x,
        out=out.argument(),
        rows=tap_table(among_used if order == _Order.COLUMNS_FIRST else rows, setup.dtype),
        columns=table,
        band=band,
        pitch=pitch * lanes,
        used=Tensor.wrap(used),
        spans=Tensor.wrap(spans),
    )


@functools.lru_cache(maxsize=64)
def _used_rows(rows: Taps) -> tuple[_Indices, Taps]:
    """Return the rows that a table reads, and the table for an image of only those."""
    used = np.unique(rows.indices)
    return used, replace(rows, indices=np.searchsorted(used, rows.indices))


@functools.lru_cache(maxsize=64)
def _spans(rows: Taps, band: int) -> _Indices:
    """Return the start and the stop of the rows that each band reads."""
    tops = np.arange(0, rows.count, band)
    starts = np.minimum.reduceat(rows.indices.min(axis=0), tops)
    return np.stack([starts, np.maximum.reduceat(rows.indices.max(axis=0), tops) + 1], axis=1)


@functools.lru_cache(maxsize=64)
def _columns(taps: Taps, lanes: int, dtype: DType) -> tuple[Composite, int]:
    """Return what becomes `_Columns`, and about how many steps a vector of outputs takes."""
    count, outputs = taps.indices.shape
    wanted = np.pad(taps.indices, ((0, 0), (0, -outputs % lanes)), "edge").reshape(count, -1, lanes)
    most = lanes // 2 if dtype == np.float32 else 0
    picks, starts = _covering(wanted, (2,), most)
    loads = starts.shape[2]
    shared = _covering(wanted, (0, 2), loads + loads % 2) if count > 1 and loads else None
    if is_shared := shared is not None and shared[1].size > 0:
        picks, starts = shared
    indices, weights = (aligned_zeros((count, wanted[0].size), kind) for kind in (np.int32, dtype))
    indices[...] = picks.reshape(count, -1)
    weights[:, :outputs] = taps.weights
    arguments = table_of(indices, weights), Tensor.wrap(starts)
    steps = 1 + count * (1 + (loads or lanes))
    return Composite(_Columns, (starts.shape[2], is_shared), arguments), steps


def _covering(wanted: _Indices, axes: tuple[int, ...], most: int) -> tuple[_Indices, _Indices]:
    """Cover the indices along some axes by vectors. Return each one's lane, and their starts.

    If more than most are needed, return the indices themselves, and no starts.
    """
    lanes = wanted.shape[2]
    picks, starts, is_open = wanted.copy(), list[_Indices](), np.ones(wanted.shape, bool)
    last_start = max(0, int(wanted.max()) + 1 - lanes)
    while is_open.any() and len(starts) < most:
        start = np.where(is_open, wanted, last_start).min(axes, keepdims=True).clip(0, last_start)
        is_covered = is_open & (wanted < start + lanes)
        picks[is_covered] = (wanted - start + len(starts) * lanes)[is_covered]
        is_open &= ~is_covered
        starts.append(start)
    if is_open.any():
        return wanted, np.zeros((1, 1, 0), np.int64)
    return picks, np.concatenate(starts, 2)


@Kernel
def _planar(
    k: KernelBuilder,
    order: _Order,
    is_narrow: bool,
    fetches: bool,
    /,
    *,
    x: Array,
    out: MappedArray,
    rows: TapTable,
    columns: _Columns,
    band: Int,
    pitch: Int,
    used: Array,
    spans: Array,
) -> None:
    *lead, height, width = out.shape
    stride, inside = x.strides[-2], k.lanes_below(x.shape[-1]) if is_narrow else None

    def groups(start: Int, stop: Int) -> Iterator[list[Int]]:
        for first in k.range(start, stop, _LINES):
            yield [(first + number).at_most(stop - 1) for number in range(_LINES)]

    def sample_into_out(point: Sequence[Int], top: Int, bottom: Int, source: Pointer) -> None:
        for group in groups(top, bottom):
            if order == _Order.ONLY_COLUMNS:
                lines = [source + rows.indices.at(0, y).read() * stride for y in group]
            else:
                lines = [source + (y - top) * pitch for y in group]
            places = [out.at(*point, y) for y in group]
            for offset, mask in k.vectors(width):
                values = columns.sample(k, lines, offset, inside)
                for line in lines if fetches else ():
                    (line + offset + 2 * _LINES * stride).prefetch()
                column = out.column(places[0], offset, mask)
                for place, value in zip(places, values, strict=True):
                    column.store(place, value)

    for *point, number in k.tasks(*lead, ceil_div(height, band)):
        image, top = x.at(*point), number * band
        bottom = (top + band).at_most(height)
        if order == _Order.ONLY_COLUMNS:
            sample_into_out(point, top, bottom, image)
        elif order == _Order.ROWS_FIRST:
            for y in k.range(top, bottom):
                read = rows.sampler(k, y, stride, reader(k, image))
                for offset, mask in k.vectors(x.shape[-1]):
                    (k.scratch + (y - top) * pitch + offset).store(read(offset, mask))
            sample_into_out(point, top, bottom, k.scratch)
        else:
            start, stop = spans.at(number, 0).read(), spans.at(number, 1).read()
            sampled = k.scratch + (0 - start * pitch)
            for group in groups(start, stop):
                lines = [image + used.at(y).read() * stride for y in group]
                for offset in k.range(0, width, k.lanes):
                    values = columns.sample(k, lines, offset, inside)
                    for y, value in zip(group, values, strict=True):
                        (sampled + y * pitch + offset).store(value)
            for y in k.range(top, bottom):
                read, place = rows.sampler(k, y, pitch, reader(k, sampled)), out.at(*point, y)
                for offset, mask in k.vectors(width):
                    out.column(place, offset, mask).store(place, read(offset, mask))

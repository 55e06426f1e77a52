"""Resize two axes by their tables of taps: blend input rows into one line, then sample the line."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import (
    Array,
    DType,
    Index,
    Int,
    Mask,
    Pointer,
    Variable,
    Vec,
    ceil_div,
    product_of,
    unravel,
)
from convolt.geometry import Taps
from convolt.kernels.conv.pixels import consecutive
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.sums import RUN, guard_sums
from convolt.kernels.sweeps import tile_sweep
from convolt.runtime import (
    Call,
    Composite,
    Integers,
    Kernel,
    KernelBuilder,
    Setup,
    Tensor,
    Work,
    aligned_zeros,
)

_MOST_UNROLLED_TAPS = 4
_LINES = 4  # planar rows that are sampled together, and so share the loads of the table

_Read = Callable[[Int, Mask | None], Vec]
"""Gives the vector at an offset."""


class _Table(NamedTuple):
    """An axis's indices and weights inside a kernel, both [taps, outputs]."""

    unrolled: int | None
    is_copy: bool
    is_long: bool
    indices: Array
    weights: Array

    def blend(
        self, k: KernelBuilder, weight: Callable[[Index], Vec], values: Callable[[Index], list[Vec]]
    ) -> list[Vec]:
        """Return some sums over the taps, with shared weights. One tap of 1 is copied exactly."""
        if self.is_copy:
            return values(0)
        first = weight(0)
        totals = [Variable(value * first) for value in values(0)]
        guard = guard_sums(k, totals, is_long=self.is_long)
        for tap in range(1, self.unrolled) if self.unrolled else k.range(1, self.indices.shape[0]):
            factor = weight(tap)
            for total, value in zip(totals, values(tap), strict=True):
                total.set(value.fma(factor, total.get()))
            guard.count()
        guard.finish()
        return [total.get() for total in totals]

    def sampler(self, k: KernelBuilder, output: Int, stride: Index, read: _Read) -> _Read:
        """Return what reads an output: a blend of the inputs, which lie stride apart."""

        @functools.cache
        def start(tap: Index) -> Int:
            return (self.indices.at(tap) + output).read() * stride

        @functools.cache
        def weight(tap: Index) -> Vec:
            return (self.weights.at(tap) + output).broadcast()

        for tap in range(self.unrolled or 0):
            start(tap), weight(tap)  # emitted here, outside the caller's loop

        def blended(offset: Int, mask: Mask | None) -> Vec:
            # A loop over the taps must emit its first tap's loads again wherever it stands.
            at, by = (start, weight) if self.unrolled else (start.__wrapped__, weight.__wrapped__)
            return self.blend(k, by, lambda tap: [read(at(tap) + offset, mask)])[0]

        return blended

    def rows_of(self, k: KernelBuilder, image: Pointer, y: Int, stride: Int) -> _Read:
        """Return what reads a blended row, and meanwhile fetches the inputs of the next."""
        following = (y + 1).at_most(self.indices.shape[1] - 1)
        ahead = (self.indices.at(0, following).read() - self.indices.at(0, y).read()) * stride

        def read(offset: Int, mask: Mask | None) -> Vec:
            if self.unrolled:
                (image + offset + ahead).prefetch(level=2)
            return (image + offset).load(mask).cast(k.dtype)

        return self.sampler(k, y, stride, read)


def resize_channels_last(setup: Setup, x: Tensor, out: Mapped, rows: Taps, columns: Taps) -> Call:
    """Resize [..., height, width, channels], with adjacent channels."""
    *lead, width, channels = out.shape
    pitch = ceil_div(channels, setup.lanes()) * setup.lanes()
    steps = x.shape[-2] * len(rows.indices) + width * (2 + len(columns.indices))

    def read(outputs: Integers) -> tuple[Integers, Integers]:
        return rows.indices[:, outputs].min(axis=0), rows.indices[:, outputs].max(axis=0)

    work = Work(
        math.prod(lead),
        math.prod(lead) * steps * pitch / setup.lanes(),
        setup.itemsize * x.shape[-2] * pitch,
        lambda: tile_sweep([x], out, 1, read, (1, width)),
    )
    return _channels_last.call(
        setup,
        work,
        channels != pitch,
        # Blending the rows first pays only if each blended pixel is then read often.
        width * len(columns.indices) > 2 * x.shape[-2] and len(rows.indices) > 1,
        x=x,
        out=out.argument(),
        rows=_table(rows, setup.dtype),
        columns=_table(columns, setup.dtype),
    )


def resize_planar(setup: Setup, x: Tensor, out: Mapped, rows: Taps, columns: Taps) -> Call:
    """Resize [..., height, width], with adjacent columns."""
    *lead, width = out.shape
    lanes = setup.lanes()
    table, starts, loads = _lane_table(columns, lanes, setup.dtype)
    steps = x.shape[-1] * len(rows.indices) + width * (2 + len(columns.indices) * (loads or lanes))
    line = (ceil_div(x.shape[-1], lanes) + 1) * lanes
    work = Work(
        ceil_div(math.prod(lead), _LINES),
        math.prod(lead) * (20 + steps / lanes),
        setup.itemsize * _LINES * line,
    )
    return _planar.call(
        setup,
        work,
        loads,
        x.shape[-1] >= lanes,
        x=x,
        out=out.argument(),
        rows=_table(rows, setup.dtype),
        columns=table,
        starts=starts,
    )


@functools.lru_cache(maxsize=64)
def _table(taps: Taps, dtype: DType) -> Composite:
    return _as_argument(taps.indices, taps.weights.astype(dtype))


@functools.lru_cache(maxsize=64)
def _lane_table(taps: Taps, lanes: int, dtype: DType) -> tuple[Composite, Tensor, int]:
    """Return the table in whole vectors, where their inputs' loads start, and how many each takes.

    If too many would be needed, that number is 0, and the lanes are gathered one by one.
    """
    count, outputs = taps.indices.shape
    wanted = np.pad(taps.indices, ((0, 0), (0, -outputs % lanes)), "edge").reshape(count, -1, lanes)
    picks, starts, is_open = wanted.copy(), list[NDArray[np.int64]](), np.ones(wanted.shape, bool)
    last_start = max(0, int(wanted.max()) + 1 - lanes)
    while is_open.any() and len(starts) < lanes // 2 and dtype == np.float32:
        start = np.where(is_open, wanted, last_start).min(axis=2, keepdims=True).clip(0, last_start)
        is_covered = is_open & (wanted < start + lanes)
        picks[is_covered] = (wanted - start + len(starts) * lanes)[is_covered]
        is_open &= ~is_covered
        starts.append(start)
    loads = 0 if is_open.any() else len(starts)
    indices, weights = (aligned_zeros((count, wanted[0].size), kind) for kind in (np.int32, dtype))
    indices[...] = (picks if loads else wanted).reshape(count, -1)
    weights[:, :outputs] = taps.weights
    return (
        _as_argument(indices, weights),
        Tensor.wrap(np.concatenate(starts, 2) if loads else wanted),
        loads,
    )


def _as_argument(indices: np.ndarray, weights: np.ndarray) -> Composite:
    unrolled = len(indices) if len(indices) <= _MOST_UNROLLED_TAPS else None
    tensors = (Tensor.wrap(np.ascontiguousarray(array)) for array in (indices, weights))
    is_copy = unrolled == 1 and bool(np.isin(weights, (0, 1)).all())
    return Composite(_Table, (unrolled, is_copy, len(indices) > RUN), tuple(tensors))


@Kernel
def _channels_last(
    k: KernelBuilder,
    is_ragged: bool,
    keeps_line: bool,
    /,
    *,
    x: Array,
    out: MappedArray,
    rows: _Table,
    columns: _Table,
) -> None:
    *lead, width, channels = out.shape
    for *point, y in k.tasks(*lead):
        read, pitch = rows.rows_of(k, x.at(*point), y, x.strides[-3]), x.strides[-2]
        if keeps_line:
            pitch = ceil_div(channels, k.lanes) * k.lanes
            for column in k.range(x.shape[-2]):
                for channel, mask in k.vectors(channels, ragged=is_ragged):
                    (k.scratch + column * pitch + channel).store(
                        read(column * x.strides[-2] + channel, mask)
                    )
            read = _reader(k.scratch)
        start = out.at(*point, y)
        for column in k.range(width):
            place, sample = out.moved(start, -2, column), columns.sampler(k, column, pitch, read)
            for channel, mask in k.vectors(channels, ragged=is_ragged):
                out.column(place, channel, mask).store(place, sample(channel, mask))


def _reader(line: Pointer) -> _Read:
    return lambda offset, mask: (line + offset).load(mask)


@Kernel
def _planar(
    k: KernelBuilder,
    loads: int,
    is_wide: bool,
    /,
    *,
    x: Array,
    out: MappedArray,
    rows: _Table,
    columns: _Table,
    starts: Array,
) -> None:
    *lead, width = out.shape
    pitch = (ceil_div(x.shape[-1], k.lanes) + 1) * k.lanes

    def sample(lines: Sequence[Pointer], offset: Int) -> list[Vec]:
        def values(tap: Index) -> list[Vec]:
            lanes = (columns.indices.at(tap) + offset).load()
            firsts = [
                (starts.at(tap, offset // k.lanes) + number).read() for number in range(loads)
            ]
            if loads:
                return [line.pick(firsts, lanes, k.dtype) for line in lines]
            return [line.gather(lanes).cast(k.dtype) for line in lines]

        return columns.blend(k, lambda tap: (columns.weights.at(tap) + offset).load(), values)

    for (block,) in k.tasks(ceil_div(product_of(lead), _LINES)):
        points = consecutive(block * _LINES, _LINES, lead)
        if rows.is_copy and is_wide:
            lines = [x.at(*point, rows.indices.at(0, y).read()) for *point, y in points]
        else:
            lines = [k.scratch + number * pitch for number in range(_LINES)]
            for number in k.range(_LINES):
                *point, y = unravel((block * _LINES + number).at_most(product_of(lead) - 1), lead)
                read = rows.rows_of(k, x.at(*point), y, x.strides[-2])
                for offset, mask in k.vectors(x.shape[-1]):
                    (k.scratch + number * pitch + offset).store(read(offset, mask))
        places = [out.at(*point) for point in points]
        for offset, mask in k.vectors(width):
            column = out.column(places[0], offset, mask)
            for place, value in zip(places, sample(lines, offset), strict=True):
                column.store(place, value)

"""Resize two axes by their tables of taps: blend input rows into one line, then sample the line."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convolt.codegen import Array, DType, Index, Int, Mask, Pointer, Target, Variable, Vec, ceil_div
from convolt.geometry import Taps
from convolt.kernels.mapped import Mapped, MappedArray
from convolt.runtime import Call, Composite, Kernel, KernelBuilder, Tensor, Work, aligned_zeros

_MOST_UNROLLED_TAPS = 4
_MOST_LOADS = 4


class _Table(NamedTuple):
    """An axis's indices and weights inside a kernel, both [taps, outputs]."""

    unrolled: int | None
    is_copy: bool
    indices: Array
    weights: Array

    def blend(
        self, k: KernelBuilder, weight: Callable[[Index], Vec], value: Callable[[Index], Vec]
    ) -> Vec:
        """Return the weighted sum over the taps. A single tap of weight 1 is copied exactly."""
        if self.is_copy:
            return value(0)
        total = Variable(value(0) * weight(0))
        for tap in range(1, self.unrolled) if self.unrolled else k.range(1, self.indices.shape[0]):
            total.set(value(tap).fma(weight(tap), total.get()))
        return total.get()

    def sampler(
        self, k: KernelBuilder, output: Int, start: Pointer, stride: Index
    ) -> Callable[[Int, Mask | None], Vec]:
        """Return a function that blends a vector from each of the items that output reads."""

        def item(tap: Index) -> Pointer:
            return start + (self.indices.at(tap) + output).read() * stride

        def weight(tap: Index) -> Vec:
            return (self.weights.at(tap) + output).broadcast()

        if self.unrolled:
            # Emit the table's loads here, outside the caller's loop.
            item, weight = functools.cache(item), functools.cache(weight)
            for tap in range(self.unrolled):
                item(tap), weight(tap)
        return lambda offset, mask: self.blend(
            k, weight, lambda tap: (item(tap) + offset).load(mask)
        )


def resize_channels_last(target: Target, x: Tensor, out: Mapped, rows: Taps, columns: Taps) -> Call:
    """Resize [..., height, width, channels], with adjacent channels."""
    *lead, width, channels = out.shape
    pitch = ceil_div(channels, target.lanes()) * target.lanes()
    steps = x.shape[-2] * len(rows.indices) + width * (2 + len(columns.indices))
    work = Work(
        math.prod(lead),
        math.prod(lead) * steps * pitch / target.lanes(),
        target.itemsize * x.shape[-2] * pitch,
    )
    return _channels_last.call(
        target,
        work,
        channels != pitch,
        x=x,
        out=out.argument(),
        rows=_table(rows, target.dtype),
        columns=_table(columns, target.dtype),
    )


def resize_planar(target: Target, x: Tensor, out: Mapped, rows: Taps, columns: Taps) -> Call:
    """Resize [..., height, width], with adjacent columns."""
    *lead, width = out.shape
    lanes = target.lanes()
    table, starts, loads = _lane_table(columns, lanes, target.dtype)
    steps = x.shape[-1] * len(rows.indices) + width * (2 + len(columns.indices) * (loads or 8))
    work = Work(
        math.prod(lead),
        math.prod(lead) * (20 + steps / lanes),
        target.itemsize * (x.shape[-1] + _MOST_LOADS * lanes),
    )
    return _planar.call(
        target,
        work,
        loads,
        x=x,
        out=out.argument(),
        rows=_table(rows, target.dtype),
        columns=table,
        starts=starts,
    )


@functools.lru_cache(maxsize=64)
def _table(taps: Taps, dtype: DType) -> Composite:
    return _as_argument(taps.indices, taps.weights.astype(dtype))


@functools.lru_cache(maxsize=64)
def _lane_table(taps: Taps, lanes: int, dtype: DType) -> tuple[Composite, Tensor, int]:
    """Return indices relative to where each vector's inputs start, and those starts.

    The last result is how many loads cover a vector's inputs, or 0 if gathering is faster.
    """
    count, outputs = taps.indices.shape
    padded = np.pad(taps.indices, ((0, 0), (0, -outputs % lanes)), "edge").reshape(count, -1, lanes)
    starts = padded.min(axis=2)
    indices = aligned_zeros((count, padded[0].size), np.int32)
    indices[...] = (padded - starts[..., None]).reshape(count, -1)
    weights = aligned_zeros(indices.shape, dtype)
    loads = int(indices.max()) // lanes + 1
    weights[:, :outputs] = taps.weights
    return (
        _as_argument(indices, weights),
        Tensor.wrap(starts),
        loads if loads <= min(_MOST_LOADS, lanes // 4) and dtype == np.float32 else 0,
    )


def _as_argument(indices: np.ndarray, weights: np.ndarray) -> Composite:
    unrolled = len(indices) if len(indices) <= _MOST_UNROLLED_TAPS else None
    tensors = (Tensor.wrap(np.ascontiguousarray(array)) for array in (indices, weights))
    return Composite(
        _Table, (unrolled, unrolled == 1 and bool(np.isin(weights, (0, 1)).all())), tuple(tensors)
    )


@Kernel
def _channels_last(
    k: KernelBuilder,
    is_ragged: bool,
    /,
    *,
    x: Array,
    out: MappedArray,
    rows: _Table,
    columns: _Table,
) -> None:
    *lead, width, channels = out.shape
    for *point, y in k.tasks(*lead):
        image = x.at(*point)
        if rows.is_copy:
            line, pitch = image + (rows.indices.pointer + y).read() * x.strides[-3], x.strides[-2]
        else:
            line, pitch = k.scratch, ceil_div(channels, k.lanes) * k.lanes
            blend_rows = rows.sampler(k, y, image, x.strides[-3])
            for column in k.range(x.shape[-2]):
                for channel, mask in k.vectors(channels, ragged=is_ragged):
                    value = blend_rows(column * x.strides[-2] + channel, mask)
                    (line + column * pitch + channel).store(value)
        start = out.at(*point, y)
        for column in k.range(width):
            place, sample = out.moved(start, -2, column), columns.sampler(k, column, line, pitch)
            for channel, mask in k.vectors(channels, ragged=is_ragged):
                out.column(place, channel, mask).store(place, sample(channel, mask))


@Kernel
def _planar(
    k: KernelBuilder,
    loads: int,
    /,
    *,
    x: Array,
    out: MappedArray,
    rows: _Table,
    columns: _Table,
    starts: Array,
) -> None:
    def sample(offset: Int) -> Vec:
        def value(tap: Index) -> Vec:
            window = k.scratch + (starts.at(tap) + offset // k.lanes).read()
            lanes = (columns.indices.at(tap) + offset).load_indices()
            return window.pick(lanes, loads) if loads else window.gather(lanes)

        return columns.blend(k, lambda tap: (columns.weights.at(tap) + offset).load(), value)

    *lead, width = out.shape
    for *point, y in k.tasks(*lead):
        blend_rows = rows.sampler(k, y, x.at(*point), x.strides[-2])
        for offset, mask in k.vectors(x.shape[-1]):
            (k.scratch + offset).store(blend_rows(offset, mask))
        place = out.at(*point, y)
        for offset, mask in k.vectors(width):
            out.column(place, offset, mask).store(place, sample(offset))

"""Resize two axes by their tables of taps: blend input rows into one line, then sample the line."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convolt.codegen import Array, Index, Int, Mask, Pointer, Target, Variable, Vec, ceil_div
from convolt.geometry import Taps
from convolt.kernels.mapped import Mapped, MappedArray
from convolt.runtime import Call, Composite, Kernel, KernelBuilder, Tensor, Work, aligned_zeros

_MOST_UNROLLED_TAPS = 4


class _Table(NamedTuple):
    """An axis's indices and weights inside a kernel, both [taps, outputs]."""

    unrolled: int | None
    indices: Array
    weights: Array

    def blend(
        self, k: KernelBuilder, weight: Callable[[Index], Vec], value: Callable[[Index], Vec]
    ) -> Vec:
        """Return the weighted sum over the taps. A single tap is copied exactly."""
        if self.unrolled == 1:
            return value(0)
        total = Variable(k.constant(0))
        for tap in k.unrolled(self.unrolled or self.indices.shape[0]):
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
        math.prod(lead), math.prod(lead) * steps * pitch / target.lanes(), 4 * x.shape[-2] * pitch
    )
    return _channels_last.call(
        target,
        work,
        channels != pitch,
        x=x,
        out=out.argument(),
        rows=_table(rows),
        columns=_table(columns),
    )


def resize_planar(target: Target, x: Tensor, out: Mapped, rows: Taps, columns: Taps) -> Call:
    """Resize [..., height, width], with adjacent columns."""
    *lead, width = out.shape
    lanes = target.lanes()
    table, starts, is_near = _lane_table(columns, lanes)
    steps = x.shape[-1] * len(rows.indices) + width * (
        2 + len(columns.indices) * (1 if is_near else 8)
    )
    work = Work(math.prod(lead), math.prod(lead) * (20 + steps / lanes), 4 * (x.shape[-1] + lanes))
    return _planar.call(
        target,
        work,
        is_near,
        x=x,
        out=out.argument(),
        rows=_table(rows),
        columns=table,
        starts=starts,
    )


@functools.lru_cache(maxsize=64)
def _table(taps: Taps) -> Composite:
    return _as_argument(taps.indices, taps.weights.astype(np.float32))


@functools.lru_cache(maxsize=64)
def _lane_table(taps: Taps, lanes: int) -> tuple[Composite, Tensor, bool]:
    """Return indices relative to where each vector's inputs start, and those starts.

    The last result says whether one load always covers a vector's inputs.
    """
    count, outputs = taps.indices.shape
    padded = np.pad(taps.indices, ((0, 0), (0, -outputs % lanes)), "edge").reshape(count, -1, lanes)
    starts = padded.min(axis=2)
    indices = aligned_zeros((count, padded[0].size), np.int32)
    indices[...] = (padded - starts[..., None]).reshape(count, -1)
    weights = aligned_zeros(indices.shape)
    weights[:, :outputs] = taps.weights
    return _as_argument(indices, weights), Tensor.wrap(starts), bool(indices.max() < lanes)


def _as_argument(indices: np.ndarray, weights: np.ndarray) -> Composite:
    unrolled = len(indices) if len(indices) <= _MOST_UNROLLED_TAPS else None
    tensors = (Tensor.wrap(np.ascontiguousarray(array)) for array in (indices, weights))
    return Composite(_Table, (unrolled,), tuple(tensors))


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
        if rows.unrolled == 1:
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
    is_near: bool,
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
            return window.load().permute(lanes) if is_near else window.gather(lanes)

        return columns.blend(k, lambda tap: (columns.weights.at(tap) + offset).load(), value)

    *lead, width = out.shape
    for *point, y in k.tasks(*lead):
        blend_rows = rows.sampler(k, y, x.at(*point), x.strides[-2])
        for offset, mask in k.vectors(x.shape[-1]):
            (k.scratch + offset).store(blend_rows(offset, mask))
        place = out.at(*point, y)
        for offset, mask in k.vectors(width):
            out.column(place, offset, mask).store(place, sample(offset))

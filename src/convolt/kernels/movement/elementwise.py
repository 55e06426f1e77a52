"""Element-wise work between strided tensors: arithmetic, copies and transposes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from convolt.codegen import FLOAT32, Array, ceil_div, transposed
from convolt.kernels.epilogue.mapped import (
    Formula,
    Mapped,
    MappedArray,
    coalesce_mapped,
    working_type,
)
from convolt.kernels.sweeps import pixel_sweep
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Sweep, Tensor, Work

_SPAN = 2048  # elements of a row in one task
_TRANSPOSE_SPAN = 64
_AHEAD = 4  # vectors
_FEWEST_TO_TRANSPOSE = 4  # with a shorter axis, reading lane by lane is faster


def elementwise(setup: Setup, x: Tensor, out: Mapped) -> Call:
    """Write out's expression of x. The shapes are equal; any strides will do."""
    dtype = setup.dtype
    if not out.expression and x.dtype == out.tensor.dtype:
        x, out = as_bits(x), out.viewed(as_bits)
        dtype = np.promote_types(x.dtype, FLOAT32)
    order = out.tensor.order
    source, out = coalesce_mapped(
        [item.viewed(lambda t: t.permute(order)) for item in (Formula().over(x), out)]
    )
    if out.tensor.strides[-1] != 1:
        source, out = (item.viewed(lambda t: t.with_axis(t.rank)) for item in (source, out))
    if len(out.shape) == 1:
        source, out = (item.viewed(lambda t: t.with_axis(0)) for item in (source, out))
    for axis, stride in enumerate(source.tensor.strides[:-1]):
        if stride == -1 and abs(source.tensor.strides[-1]) > 1:  # as in a flipped filter
            backwards = axis, out.shape[axis] - 1, out.shape[axis], -1
            source, out = source.sliced(*backwards), out.sliced(*backwards)
    x, lanes = source.tensor, setup.lanes(dtype.itemsize)
    vectors = x.size // max(1, x.shape[-1]) * ceil_div(x.shape[-1], lanes)
    cycles = vectors * (4 + len(out.expression) + 2 * len(out.tensors))

    along = next((axis for axis in range(x.rank - 1) if x.strides[axis] == 1), None)
    if x.strides[-1] not in (0, 1) and along is not None and x.shape[along] >= _FEWEST_TO_TRANSPOSE:
        x, out = x.move_axis(along, -2), out.viewed(lambda t: t.move_axis(along, -2))
        *lead, rows, columns = x.shape
        tasks = math.prod(lead) * ceil_div(rows, lanes) * ceil_div(columns, _TRANSPOSE_SPAN)
        work = Work(tasks, 2 * cycles)
        return _transpose.call(setup, work, dtype=dtype, x=x, out=out.argument())
    work = Work(
        x.size // max(1, x.shape[-1]) * ceil_div(x.shape[-1], _SPAN), cycles, sweep=_sweep(x, out)
    )
    kernel = _map_one_by_one if x.shape[-1] == 1 else _map
    return kernel.call(setup, work, dtype=dtype, x=source.argument(), out=out.argument())


def _sweep(x: Tensor, out: Mapped) -> Callable[[], Sweep] | None:
    *rows, columns = x.shape
    if 0 < columns <= _SPAN:
        return lambda: pixel_sweep([x], out, _SPAN // columns, _SPAN // columns)
    if rows == [1]:
        return lambda: pixel_sweep([x.with_axis(2)], out.viewed(lambda t: t.with_axis(2)), 1, _SPAN)
    return None


def as_bits(tensor: Tensor) -> Tensor:
    """Return a view in the one type that stands for all of its size, so that copies share code."""
    size = tensor.dtype.itemsize
    return tensor._replace(dtype=np.dtype(f"{'f' if size >= 4 else 'u'}{size}"))


@Kernel
def _map(k: KernelBuilder, /, *, x: MappedArray, out: MappedArray) -> None:
    *lead, rows, columns = out.shape
    for *point, span, row in k.tasks(*lead, ceil_div(columns, _SPAN), rows):
        source, target = x.at(*point, row), out.at(*point, row)
        for offset, mask in k.vectors((columns - span * _SPAN).at_most(_SPAN)):
            value = x.column(source, span * _SPAN + offset, mask).load(source)
            out.column(target, span * _SPAN + offset, mask).store(target, value)


@Kernel
def _map_one_by_one(k: KernelBuilder, /, *, x: MappedArray, out: MappedArray) -> None:
    """Rows have one element. With a constant mask, the compiler makes scalar stores."""
    zero, mask = k.integer(0), k.lanes_below(1)
    for point in k.tasks(*out.shape[:-1]):
        source, target = x.at(*point), out.at(*point)
        out.column(target, zero, mask).store(target, x.column(source, zero, mask).load(source))


@Kernel
def _transpose(k: KernelBuilder, /, *, x: Array, out: MappedArray) -> None:
    """The next-to-last axis is adjacent in x, and the last is adjacent in out."""
    *lead, rows, columns = out.shape
    square = k.local(k.lanes * k.lanes, working_type(x.pointer.dtype))
    for *point, span, band in k.tasks(
        *lead, ceil_div(columns, _TRANSPOSE_SPAN), ceil_div(rows, k.lanes)
    ):
        top, start = band * k.lanes, span * _TRANSPOSE_SPAN
        source, target = x.at(*point, top), out.at(*point, top)
        inside = k.lanes_below(rows - top)
        for left in k.range(start, (start + _TRANSPOSE_SPAN).at_most(columns), k.lanes):
            column = out.column(target, left, k.lanes_below(columns - left))
            is_whole = (left + k.lanes <= columns) & (top + k.lanes <= rows)
            for is_quick in k.either(is_whole) if not out.expression[1:] else [False]:
                line, loaded = source + left * x.strides[-1], []
                for i in range(k.lanes):
                    loaded.append(line.load(None if is_quick else inside).cast(square.dtype))
                    # Each line starts a stream of its own, and the CPU follows only a few.
                    (line + _AHEAD * k.lanes).prefetch(2)
                    following = line + x.strides[-1]
                    if not is_quick:
                        following = (left + i + 1 < columns).select(following, line)
                    line = following.opaque()
                if is_quick:
                    place, whole = target, out.column(target, left, None)
                    for vector in transposed(loaded):
                        out.prefetch(place, left + _TRANSPOSE_SPAN, 2)
                        whole.store(place, vector)
                        place = out.stepped(place, -2)
                    continue
                for row, vector in enumerate(transposed(loaded)):
                    (square + row * k.lanes).store(vector)
                for step in k.range((rows - top).at_most(k.lanes)):
                    place = out.moved(target, -2, step)
                    out.prefetch(place, left + _TRANSPOSE_SPAN, 2)
                    column.store(place, (square + step * k.lanes).load())

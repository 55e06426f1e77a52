"""Apply tables of taps to some axes of a tensor, in passes over two axes at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from convolt.geometry import Taps
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.movement.planar_resize import resize_planar
from convolt.kernels.movement.resize import resize_channels_last
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Shape, Tensor


def resampled_shape(shape: Shape, tables: Mapping[int, Taps]) -> Shape:
    return tuple(
        [tables[axis].count if axis in tables else size for axis, size in enumerate(shape)]
    )


def filling_outside(b: PlanBuilder, rank: int, tables: Mapping[int, Taps], value: float) -> Formula:
    """Return the epilogue that gives a value to the pixels which no input reaches."""
    formula = Formula()
    for axis, taps in tables.items():
        if taps.outside.any():
            mask = taps.outside.reshape(-1, *[1] * (rank - 1 - axis))
            formula = formula.then("Replace", b.tensor(mask), b.scalar(value))
    return formula


def resample_into(
    b: PlanBuilder, x: Tensor, tables: Mapping[int, Taps], out: Mapped, along: int
) -> Tensor:
    """Vectors run along an axis that is adjacent in x and out: the last, or one that is kept."""
    pending = sorted(axis for axis, taps in tables.items() if not taps.is_identity)
    if not pending or not out.tensor.size:
        return b.map([x], out) if out.tensor.size else out.tensor
    while pending:
        pending, axes = pending[:-2], pending[-2:]
        now = {axis: tables[axis] for axis in axes}
        order = [*(axis for axis in range(x.rank) if axis != along), along]
        between = Tensor.empty(resampled_shape(x.shape, now), b.setup.dtype, order)
        x = _one_pass(b, x, Formula().over(between) if pending else out, now, along)
    return x


@functools.lru_cache(maxsize=64)
def _unchanged(size: int) -> Taps:
    return Taps.picking(range(size))


def _one_pass(
    b: PlanBuilder, x: Tensor, out: Mapped, tables: Mapping[int, Taps], along: int
) -> Tensor:
    is_planar, (*_, last) = along in tables, tables
    inner = [a for a in range(last + 1, x.rank) if a != along and x.shape[a] > 1]
    if len(tables) == 1 and inner and not is_planar:
        # A task then goes along a row, as memory does, and not down a column.
        tables = {**tables, inner[-1]: _unchanged(x.shape[inner[-1]])}
    elif len(tables) == 1 and is_planar and (outer := [a for a in range(last) if x.shape[a] > 1]):
        tables = {outer[-1]: _unchanged(x.shape[outer[-1]]), **tables}  # rows share a table's loads
    others = [axis for axis in range(x.rank) if axis not in tables and axis != along]
    order = [*others, *tables] if is_planar else [*others, *tables, along]
    taps = list(tables.values())

    def arranged(tensor: Tensor) -> Tensor:
        tensor = tensor.permute(order)
        return tensor if len(tables) == 2 else tensor.with_axis(len(others))

    rows, columns = taps if len(taps) == 2 else [_unchanged(1), *taps]
    kernel = resize_planar if is_planar else resize_channels_last
    call = kernel(b.setup, arranged(x), out.viewed(arranged), rows, columns)
    return b.emit("resize", [x], out, call, flops=2 * out.tensor.size * (len(columns.indices) - 1))

"""Reductions and global pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import resolve_axis
from convolt.geometry.statistics import reduced_axes
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.reduce import Reduction, reduce
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder, Planned, Static
from convolt.runtime import Shape, Tensor

_TWO_PASS_ELEMENTS = 16_384
_INDEX_PIECE = 2**20  # elements that share one table of indices, which float32 holds exactly


class _Recipe(NamedTuple):
    reduction: Reduction
    before: str | None = None
    after: str | None = None
    is_mean: bool = False
    is_shifted: bool = False
    """Whether the maximum is taken out first and added back, so that Exp cannot overflow."""


_RECIPES = {
    "ReduceSum": _Recipe("sum"),
    "ReduceMean": _Recipe("sum", is_mean=True),
    "ReduceMax": _Recipe("max"),
    "ReduceMin": _Recipe("min"),
    "ReduceProd": _Recipe("product"),
    "ReduceL1": _Recipe("sum", before="Abs"),
    "ReduceL2": _Recipe("sum", before="Square", after="Sqrt"),
    "ReduceSumSquare": _Recipe("sum", before="Square"),
    "ReduceLogSum": _Recipe("sum", after="Log"),
    "ReduceLogSumExp": _Recipe("sum", before="Exp", after="Log", is_shifted=True),
}


def reduced(
    b: PlanBuilder, reduction: Reduction, x: Mapped, axes: Sequence[int], after: Formula
) -> Tensor:
    """Return a new tensor with size 1 on the axes, to which after has been applied."""
    return _reduce_into(
        b,
        reduction,
        x,
        after.over(b.new_like(x.tensor, _kept(x.shape, axes), b.setup.dtype)),
        axes,
    )


def mean_formula(b: PlanBuilder, shape: Shape, axes: Sequence[int]) -> Formula:
    """Return what turns a sum over the axes into a mean."""
    return Formula().then("Div", b.scalar(math.prod(shape[axis] for axis in axes)))


@lowering("GlobalAveragePool", has_epilogue=True)
def global_average_pool(b: PlanBuilder, x: Planned) -> Tensor:
    return _apply(b, _RECIPES["ReduceMean"], x, range(2, len(x.shape)), keep=True)


@lowering("GlobalMaxPool", has_epilogue=True)
def global_max_pool(b: PlanBuilder, x: Planned) -> Tensor:
    return _apply(b, _RECIPES["ReduceMax"], x, range(2, len(x.shape)), keep=True)


@lowering("ArgMax")
def arg_max(
    b: PlanBuilder, x: Planned, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    return _index_of(b, "max", b.tensor(x), axis, keep=bool(keepdims), last=bool(select_last_index))


@lowering("ArgMin")
def arg_min(
    b: PlanBuilder, x: Planned, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    return _index_of(b, "min", b.tensor(x), axis, keep=bool(keepdims), last=bool(select_last_index))


def _index_of(
    b: PlanBuilder, reduction: Reduction, x: Tensor, axis: int, *, keep: bool, last: bool
) -> Tensor:
    """Find the best value, then the lowest index that holds it. Negated, that is the last."""
    axis = resolve_axis(axis, x.rank)
    size = x.shape[axis]
    if not size:
        raise ShapeError(f"axis {axis} must not be empty, got shape {list(x.shape)}")
    best = reduced(b, reduction, Formula().over(x), [axis], Formula())
    sign, trailing = -1 if last else 1, [1] * (x.rank - 1 - axis)
    table = b.tensor(
        sign * np.arange(min(size, _INDEX_PIECE), dtype=np.float32).reshape(-1, *trailing)
    )
    result = b.new_like(x, best.shape, np.dtype(np.int64))
    out = Formula().then("Abs").over(result)

    def search(start: int, into: Mapped) -> None:
        count = min(size - start, _INDEX_PIECE)
        matches = Formula().then("IndexOf", best, table.slice(0, 0, count))
        _reduce_into(b, "min", matches.over(x.slice(axis, start, count)), into, [axis])

    if size <= _INDEX_PIECE:
        search(0, out)
    else:
        starts = range(0, size, _INDEX_PIECE)
        found = b.new_like(x, (*x.shape[:axis], len(starts), *x.shape[axis + 1 :]))
        for number, start in enumerate(starts):
            search(start, Formula().over(found.slice(axis, number, 1)))
        offsets = b.tensor(sign * np.array(starts, np.float64).reshape(-1, *trailing))
        wide = replace(b.setup, dtype=offsets.dtype)
        indices = Formula().then("Cast", to="float64").then("Add", offsets).over(found)
        b.emit("reduce", [found], out, reduce(wide, "min", indices, out, [axis]))
    return result if keep else b.reshape(result, x.shape[:axis] + x.shape[axis + 1 :])


def _register(op_type: str, recipe: _Recipe) -> None:
    @lowering(op_type, has_epilogue=True)
    def lower(
        b: PlanBuilder,
        x: Planned,
        axes_input: Static | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        given = axes if axes_input is None else axes_input.ravel().tolist()
        chosen = reduced_axes(len(x.shape), given, empty_is_none=bool(noop_with_empty_axes))
        return _apply(b, recipe, x, chosen, keep=bool(keepdims))


for _op_type, _recipe in _RECIPES.items():
    _register(_op_type, _recipe)


def _apply(
    b: PlanBuilder, recipe: _Recipe, value: Planned, axes: Sequence[int], *, keep: bool
) -> Tensor:
    x, kept = b.tensor(value), _kept(value.shape, axes)
    before = Formula().then(recipe.before) if recipe.before else Formula()
    after = mean_formula(b, x.shape, axes) if recipe.is_mean else Formula()
    after = after.then(recipe.after) if recipe.after else after
    shape = kept if keep else tuple(size for axis, size in enumerate(kept) if axis not in axes)
    if recipe.is_shifted:
        peak = reduced(b, "max", Formula().over(x), axes, Formula().then("Finite"))
        before, after = (
            Formula().then("Sub", peak) + before,
            after.then("Add", b.reshape(peak, shape)),
        )
    result = b.reshape(b.new_like(x, kept), shape)
    out = b.finish(result, after)
    _reduce_into(
        b, recipe.reduction, before.over(x), out.viewed(lambda t: b.reshape(t, kept)), axes
    )
    return result


def _reduce_into(
    b: PlanBuilder, reduction: Reduction, x: Mapped, out: Mapped, axes: Sequence[int]
) -> Tensor:
    calls, source = [], x.tensor
    order = [axis for axis in x.tensor.order if x.shape[axis] > 1]
    long_axes = [axis for axis in order if axis in axes]
    if len(long_axes) > 1 and order[-1] not in axes and x.tensor.size > _TWO_PASS_ELEMENTS:
        # Reducing each row first lets threads share an image by rows, as they made it.
        rows = Formula().over(b.new_like(x.tensor, _kept(x.shape, long_axes[1:]), b.setup.dtype))
        calls.append(reduce(b.setup, reduction, x, rows, long_axes[1:]))
        x = rows
    return b.emit(
        "reduce",
        [source],
        out,
        *calls,
        reduce(b.setup, reduction, x, out, axes),
        flops=source.size,
    )


def _kept(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])

"""Reductions and global pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convolt.codegen import FLOAT64, INT64
from convolt.errors import ShapeError
from convolt.geometry import resolve_axis
from convolt.geometry.statistics import reduced_axes
from convolt.graph.nodes import FLOATS, WORDS
from convolt.kernels.epilogue.mapped import Formula, Mapped, working_type
from convolt.kernels.reduce import Reduction
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.reduction import kept_shape, reduce_into, reduced
from convolt.plan.values import Planned, Static, Unwritten, Widened
from convolt.runtime import Shape, Tensor

_INDEX_PIECE = 2**20  # elements that share one table of indices, which float32 holds exactly
_REALS = FLOATS | {ir.DataType.DOUBLE}


class _Recipe(NamedTuple):
    reduction: Reduction
    before: str | None = None
    after: str | None = None
    is_mean: bool = False
    is_shifted: bool = False
    """Whether the maximum is taken out first and added back, so that Exp cannot overflow."""
    dtypes: frozenset[ir.DataType] = WORDS


_RECIPES = {
    "ReduceSum": _Recipe("sum"),
    "ReduceMean": _Recipe("sum", is_mean=True, dtypes=_REALS),
    "ReduceMax": _Recipe("max"),
    "ReduceMin": _Recipe("min"),
    "ReduceProd": _Recipe("product"),
    "ReduceL1": _Recipe("sum", before="Abs"),
    "ReduceL2": _Recipe("sum", before="Square", after="Sqrt", dtypes=_REALS),
    "ReduceSumSquare": _Recipe("sum", before="Square"),
    "ReduceLogSum": _Recipe("sum", after="Log", dtypes=FLOATS),
    "ReduceLogSumExp": _Recipe("sum", before="Exp", after="Log", is_shifted=True, dtypes=FLOATS),
}


def mean_formula(b: PlanBuilder, shape: Shape, axes: Sequence[int]) -> Formula:
    """Return what turns a sum over the axes into a mean."""
    return Formula().then("Div", b.scalar(math.prod(shape[axis] for axis in axes)))


@lowering("GlobalAveragePool")
def global_average_pool(b: PlanBuilder, x: Planned) -> Unwritten:
    return _apply(b, _RECIPES["ReduceMean"], x, range(2, len(x.shape)), keep=True)


@lowering("GlobalMaxPool")
def global_max_pool(b: PlanBuilder, x: Planned) -> Unwritten:
    return _apply(b, _RECIPES["ReduceMax"], x, range(2, len(x.shape)), keep=True)


@lowering("ArgMax", dtypes=WORDS)
def arg_max(
    b: PlanBuilder, x: Planned, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    return _index_of(b, "max", b.tensor(x), axis, keep=bool(keepdims), last=bool(select_last_index))


@lowering("ArgMin", dtypes=WORDS)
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
    best = reduced(
        b.computing_in(working_type(x.dtype)), reduction, Formula().over(x), [axis], Formula()
    )
    sign, trailing = -1 if last else 1, [1] * (x.rank - 1 - axis)
    table = b.tensor(
        sign * np.arange(min(size, _INDEX_PIECE), dtype=np.float32).reshape(-1, *trailing)
    )
    result = b.new_like(x, best.shape, INT64)
    out = Formula().then("Abs").over(result)

    def search(start: int, into: Mapped) -> None:
        count = min(size - start, _INDEX_PIECE)
        matches = Formula().then("IndexOf", best, table.slice(0, 0, count))
        reduce_into(b, "min", matches.over(x.slice(axis, start, count)), into, [axis])

    if size <= _INDEX_PIECE:
        search(0, out)
    else:
        starts = range(0, size, _INDEX_PIECE)
        found = b.new_like(x, (*x.shape[:axis], len(starts), *x.shape[axis + 1 :]))
        for number, start in enumerate(starts):
            search(start, Formula().over(found.slice(axis, number, 1)))
        offsets = b.tensor(sign * np.array(starts, np.float64).reshape(-1, *trailing))
        indices = Formula().then("Cast", to="float64").then("Add", offsets).over(found)
        reduce_into(b.computing_in(FLOAT64), "min", indices, out, [axis])
    return result if keep else b.reshape(result, x.shape[:axis] + x.shape[axis + 1 :])


def _register(op_type: str, recipe: _Recipe) -> None:
    @lowering(op_type, dtypes=recipe.dtypes)
    def lower(
        b: PlanBuilder,
        x: Planned,
        axes_input: Static | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Unwritten:
        given = axes if axes_input is None else axes_input.ravel().tolist()
        chosen = reduced_axes(len(x.shape), given, empty_is_none=bool(noop_with_empty_axes))
        return _apply(b, recipe, x, chosen, keep=bool(keepdims))


for _op_type, _recipe in _RECIPES.items():
    _register(_op_type, _recipe)


def _apply(
    b: PlanBuilder, recipe: _Recipe, value: Planned, axes: Sequence[int], *, keep: bool
) -> Unwritten:
    b = b.computing_in(working_type(value.dtype))
    x = b.readable(value) if isinstance(value, Widened) and recipe.is_mean else b.tensor(value)
    kept = kept_shape(x.shape, axes)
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

    def write(out: Mapped) -> Tensor:
        into = out.viewed(lambda t: b.reshape(t, kept))
        reduce_into(b, recipe.reduction, before.over(x), into, axes)
        return out.tensor

    return Unwritten(b.reshape(b.new_like(x, kept, b.setup.dtype), shape), write, after)

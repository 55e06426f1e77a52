"""Reductions, global pooling and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Progression, resolve_axis
from convolt.geometry.statistics import reduced_axes
from convolt.host.arithmetic import divide
from convolt.host.arrays import Array, accumulator, expect_rank, extremes, integers, scalar
from convolt.host.movement import sliced
from convolt.host.registry import host_operator

Axes = tuple[int, ...]

# These keep their axes, and may return a wider type.


def total(x: Array, axes: Axes) -> Array:
    return np.asarray(x.sum(axes, accumulator(x.dtype), keepdims=True))


def mean(x: Array, axes: Axes) -> Array:
    sums, count = total(x, axes), math.prod(x.shape[axis] for axis in axes)
    return divide(sums, np.array(count if x.dtype.kind == "f" else max(count, 1), sums.dtype))


def largest(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=extremes(x.dtype)[0])


def norm(x: Array, axes: Axes, p: int) -> Array:
    if p < 1:
        raise ShapeError(f"p must be at least 1, got {p}")
    return total(np.abs(x, dtype=np.float64) ** p, axes) ** (1 / p)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = x.astype(np.float64)
    peak = np.nan_to_num(largest(x, axes), posinf=0, neginf=0)
    return np.log(total(np.exp(x - peak), axes)) + peak


_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceMax": largest,
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True, initial=extremes(x.dtype)[1]),
    "ReduceProd": lambda x, axes: x.prod(axes, x.dtype, keepdims=True),
    "ReduceL1": lambda x, axes: total(np.abs(x), axes),
    "ReduceL2": lambda x, axes: norm(x, axes, 2),
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
    "ReduceLogSum": lambda x, axes: np.log(total(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _register_reduction(op_type: str, reduction: Callable[[Array, Axes], Array]) -> None:
    @host_operator(op_type)
    def reduce(
        x: Array,
        axes_input: Array | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        given = integers(axes_input) or axes
        chosen = tuple(reduced_axes(x.ndim, given, empty_is_none=bool(noop_with_empty_axes)))
        result = np.asarray(reduction(x, chosen)).astype(x.dtype, copy=False)
        return result if keepdims else result.squeeze(chosen)


for _op_type, _reduction in _REDUCTIONS.items():
    _register_reduction(_op_type, _reduction)


@host_operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return mean(x, spatial_axes(x)).astype(x.dtype)


@host_operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return largest(x, spatial_axes(x))


@host_operator("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return norm(x, spatial_axes(x), p).astype(x.dtype)


def spatial_axes(x: Array) -> Axes:
    expect_rank("the input", x, 2)
    return tuple(range(2, x.ndim))


def _register_running(op_type: str, operation: np.ufunc) -> None:
    @host_operator(op_type)
    def running(x: Array, axis_input: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = resolve_axis(scalar("axis", axis_input), x.ndim)
        x = np.flip(x, axis) if reverse else x
        if exclusive and x.size:
            first = np.full_like(sliced(x, axis, Progression(0, 1)), operation.identity)
            x = np.concatenate(
                [first, sliced(x, axis, Progression.between(0, x.shape[axis] - 1))], axis
            )
        result = operation.accumulate(x, axis, accumulator(x.dtype)).astype(x.dtype, copy=False)
        return np.flip(result, axis) if reverse else result


_register_running("CumSum", np.add)
_register_running("CumProd", np.multiply)

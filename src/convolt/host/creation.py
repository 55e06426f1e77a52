"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from convolt.errors import InputError
from convolt.geometry.creation import affine_grid_shape, grid_places, one_hot_shape
from convolt.host.arrays import (
    Array,
    along,
    check_size,
    expect_rank,
    integers,
    scalar,
)
from convolt.host.casting import numpy_type
from convolt.host.registry import host_operator


@host_operator("Constant")
def constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Array:
    """Loading turns most of these into weights, but function bodies bring more."""
    if value is not None:
        return value
    if value_string is not None or value_strings is not None:
        return np.array(value_strings if value_string is None else value_string, object)
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    return np.array(value_floats if value_float is None else value_float, np.float32)


@host_operator("ConstantOfShape", grows=True)
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.zeros(1, np.float32) if value is None else value
    check_size(sizes := integers(shape), fill.dtype)
    return np.ndarray(
        sizes, fill.dtype, np.array([scalar("value", fill)], fill.dtype), 0, [0] * len(sizes)
    )


@host_operator("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    expect_rank("the input", x, 2, 2)
    is_on_diagonal = np.eye(x.shape[0], x.shape[1], k, bool)
    return is_on_diagonal.astype(x.dtype if dtype is None else numpy_type(dtype))


@host_operator("Range", grows=True)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, stop, step = scalar("start", start), scalar("limit", limit), scalar("delta", delta)
    if not step or not math.isfinite((stop - first) / step):
        raise InputError(f"there is no range from {first} to {stop} in steps of {step}")
    if start.dtype.kind == "f":
        # The difference is rounded to the inputs' type, as in ONNX Runtime.
        count = math.ceil(float(start.dtype.type(stop - first)) / step)
    else:
        count = -((first - stop) // step)
    check_size([max(count, 0)], np.int64)
    if start.dtype.kind != "f" and max(abs(first), abs(stop), abs(step)) < 2**50:
        return np.arange(first, stop, step, dtype=start.dtype)  # which counts in float64
    return (np.arange(max(count, 0)) * step + first).astype(start.dtype, copy=False)


@host_operator("OneHot", grows=True)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    count = int(scalar("depth", depth))
    shape, axis = one_hot_shape(indices.shape, count, values.shape, axis)
    check_size(shape, values.dtype)
    picks = np.expand_dims(indices.astype(np.int64), axis)
    is_hot = np.where(picks < 0, picks + count, picks) == along(np.arange(count), axis, picks.ndim)
    return np.where(is_hot, values[1:], values[:1])


@host_operator("AffineGrid", grows=True)
def affine_grid(theta: Array, size: Array, *, align_corners: Literal[0, 1] = 0) -> Array:
    batch, *sizes, rank = shape = affine_grid_shape(theta.shape, size)
    check_size(shape, theta.dtype)
    columns = theta.reshape(batch, *[1] * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, count in enumerate(sizes):
        places = grid_places(count, theta.dtype, bool(align_corners))
        # Coordinates list the last axis first.
        grid = grid + along(places, axis, rank + 1) * columns[..., rank - 1 - axis]
    return grid

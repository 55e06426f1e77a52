"""Gathering and scattering by index."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import resolve_axis
from convolt.host.arrays import (
    Array,
    accumulator,
    check_range,
    check_size,
    expect_shape,
    resolve_indices,
)
from convolt.host.registry import host_operator

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_REDUCERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@host_operator("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = resolve_axis(axis, x.ndim)
    check_range("an index", indices, -x.shape[axis], x.shape[axis] - 1)
    if indices.size > 1:
        check_size((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return x.take(indices, axis)


@host_operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_element_places(x, indices, axis)]


@host_operator("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if not 0 <= batch_dims < indices.ndim or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ShapeError(
            f"shapes {list(x.shape)} and {list(indices.shape)} do not share {batch_dims} batch axes"
        )
    rows, numbers, rest = _as_rows(x, indices, batch_dims)
    check_size((*numbers.shape, *rest), x.dtype)
    return rows.take(numbers, 0).reshape((*numbers.shape, *rest))


@host_operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    expect_shape("the updates", updates, indices.shape)
    places = _element_places(x, indices, axis)
    if not indices.size:
        return x
    numbers = np.ravel_multi_index(places, x.shape).ravel()
    return _scattered(x.ravel(), numbers, updates.ravel(), reduction).reshape(x.shape)


@host_operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    rows, numbers, rest = _as_rows(x, indices, 0)
    expect_shape("the updates", updates, (*numbers.shape, *rest))
    new_rows = updates.reshape(numbers.size, *rest)
    return _scattered(rows, numbers.ravel(), new_rows, reduction).reshape(x.shape)


@host_operator("TensorScatter")
def tensor_scatter(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis = resolve_axis(axis, cache.ndim)
    room, count = cache.shape[axis], update.shape[axis] if update.ndim == cache.ndim else 0
    if axis == 0 or count > room:
        raise ShapeError(f"cannot write {count} steps into axis {axis} of {list(cache.shape)}")
    expect_shape("the update", update, (*cache.shape[:axis], count, *cache.shape[axis + 1 :]))
    expect_shape("write_indices", starts, cache.shape[:1])
    starts = np.zeros(len(cache), np.int64) if starts is None else starts
    if mode == "linear":
        check_range("write_indices", starts, 0, room - count)
    steps, result = (starts[:, None] + np.arange(count)) % max(room, 1), cache.copy()
    result.swapaxes(1, axis)[np.arange(len(cache))[:, None], steps] = update.swapaxes(1, axis)
    return result


def _element_places(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """Return each index's own coordinates, with its value in place of the one on the axis."""
    axis = resolve_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(
        indices.shape[other] > x.shape[other] for other in range(x.ndim) if other != axis
    ):
        raise ShapeError(
            f"indices of shape {list(indices.shape)} do not fit {list(x.shape)} off axis {axis}"
        )
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = resolve_indices(indices, x.shape[axis])
    return tuple(places)


def _as_rows(x: Array, indices: Array, batch_axes: int) -> tuple[Array, Array, tuple[int, ...]]:
    """Return x with its indexed axes merged, the row that each tuple picks, and a row's shape."""
    if not indices.ndim or batch_axes + indices.shape[-1] > x.ndim:
        raise ShapeError(
            f"indices of shape {list(indices.shape)} do not address a tensor of {list(x.shape)}"
        )
    depth, places = batch_axes + indices.shape[-1], indices.shape[:-1]
    batches = np.indices(places, sparse=True)[:batch_axes]
    numbers = np.zeros(places, np.int64)
    for size, picks in zip(x.shape, (*batches, *np.moveaxis(indices, -1, 0)), strict=False):
        numbers = numbers * size + resolve_indices(np.asarray(picks), size)
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]), numbers, x.shape[depth:]


def _scattered(rows: Array, numbers: Array, updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        return _averaged(rows, numbers, updates)
    result = rows.astype(accumulator(rows.dtype) if reduction == "add" else rows.dtype)
    if reduction == "none":
        result[numbers] = updates
    else:
        _REDUCERS[reduction].at(result, numbers, updates.astype(result.dtype, copy=False))
    return result.astype(rows.dtype, copy=False)


def _averaged(rows: Array, numbers: Array, updates: Array) -> Array:
    """Dividing before summing cannot overflow. Integers sum their remainders apart, and floor."""
    wide = accumulator(rows.dtype)
    counts = (np.bincount(numbers, minlength=len(rows)) + 1).astype(wide)
    counts = counts.reshape(len(rows), *[1] * (rows.ndim - 1))
    if wide.kind == "f":
        mean = _scattered(rows / counts, numbers, updates / counts[numbers], "add")
    else:
        wholes = _scattered(rows // counts, numbers, updates // counts[numbers], "add")
        mean = (
            wholes + _scattered(rows % counts, numbers, updates % counts[numbers], "add") // counts
        )
    return mean.astype(rows.dtype)

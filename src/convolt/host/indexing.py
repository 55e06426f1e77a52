"""Gathering and scattering by index."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import resolve_axis
from convolt.geometry.indexing import check_updates, element_axis, tuple_axes
from convolt.host.arrays import (
    Array,
    accumulator,
    check_range,
    check_size,
    expect_shape,
    taken,
)
from convolt.host.registry import host_operator
from convolt.runtime import new_result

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
    check_range("indices", indices, -x.shape[axis], x.shape[axis] - 1)
    if indices.size > 1:
        check_size((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return taken(x, indices, axis)


@host_operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = element_axis(x.shape, indices.shape, axis)
    rows, numbers = _rows_of_elements(x, indices, axis)
    return rows.take(numbers, 0)


@host_operator("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    rows, numbers = _rows_of_tuples(x, indices, batch_dims)
    check_size(numbers.shape + rows.shape[1:], x.dtype)
    return rows.take(numbers, 0)


@host_operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    check_updates(updates.shape, indices.shape)
    rows, numbers = _rows_of_elements(x, indices, element_axis(x.shape, indices.shape, axis))
    new_rows = updates.reshape(numbers.size, *rows.shape[1:])
    return _scattered(rows, numbers.ravel(), new_rows, reduction).reshape(x.shape)


@host_operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    rows, numbers = _rows_of_tuples(x, indices, 0)
    check_updates(updates.shape, numbers.shape + rows.shape[1:])
    new_rows = updates.reshape(numbers.size, *rows.shape[1:])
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


def _rows_of_elements(x: Array, indices: Array, axis: int) -> tuple[Array, Array]:
    """Return x with its leading axes merged, and the row that each index picks.

    A row is one element, or all the last axes along which the indices are broadcast.
    """
    depth = x.ndim
    while (
        depth - 1 > axis and not indices.strides[-1] and indices.shape[-1] == x.shape[depth - 1] > 0
    ):
        indices, depth = indices[..., 0], depth - 1
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = _from_front(indices, x.shape[axis])
    return _numbered_rows(x, places, indices.shape)


def _rows_of_tuples(x: Array, indices: Array, batch_axes: int) -> tuple[Array, Array]:
    """Return x with its indexed axes merged, and the row that each tuple picks."""
    axes, shape = tuple_axes(x.shape, indices.shape, batch_axes), indices.shape[:-1]
    batches = np.indices(shape, sparse=True)[:batch_axes] if batch_axes else ()
    picks = [_from_front(indices[..., axis - batch_axes], x.shape[axis]) for axis in axes]
    return _numbered_rows(x, [*batches, *picks], shape)


def _numbered_rows(x: Array, places: list[Array], shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Places are coordinates on the leading axes, which broadcast to the shape."""
    numbers, rows = np.zeros(shape, np.int64), 1
    for axis in reversed(range(len(places))):
        numbers += places[axis] if rows == 1 else places[axis] * np.int64(rows)
        rows *= x.shape[axis]
    return x.reshape(rows, *x.shape[len(places) :]), numbers


def _from_front(indices: Array, size: int) -> Array:
    if not indices.size or 0 <= indices.min() <= indices.max() < size:
        return indices
    check_range("indices", indices, -size, size - 1)
    return np.where(indices < 0, indices + np.int64(size), indices)


def _scattered(rows: Array, numbers: Array, updates: Array, reduction: str) -> Array:
    if not updates.size:
        return rows
    if reduction == "mean":
        return _averaged(rows, numbers, updates)
    dtype = accumulator(rows.dtype) if reduction == "add" else rows.dtype
    result = (np.empty if dtype.hasobject else new_result)(rows.shape, dtype)
    result[...] = rows
    if reduction == "none":
        result[numbers] = updates
        return result
    # `at` is quick only on vectors.
    width = math.prod(rows.shape[1:])
    elements = (numbers[:, None] * width + np.arange(width)).ravel()
    _REDUCERS[reduction].at(
        result.ravel(), elements, updates.astype(result.dtype, copy=False).ravel()
    )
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

"""Operators that pick elements by their values."""

from __future__ import annotations

import numpy as np

from convolt.codegen import INT64, current_target
from convolt.errors import ShapeError
from convolt.geometry import resolve_axis
from convolt.geometry.indexing import best_count
from convolt.host.arrays import Array, expect_rank, scalar, taken, zero_of
from convolt.host.registry import host_operator
from convolt.kernels.indexing.nonzero import list_true
from convolt.runtime import Setup, Tensor, new_result, run_once

_FEWEST_FOR_A_KERNEL = 8192  # below this, and for vectors, NumPy finds the true elements as quickly


@host_operator("TopK")
def top_k(
    x: Array,
    k_input: Array | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,  # noqa: A002 (a sorted result is right in any case)
) -> tuple[Array, Array]:
    """Among equals the first wins. NaN is the largest value."""
    axis = resolve_axis(axis, x.ndim)
    k = best_count(k if k_input is None else scalar("k", k_input), x.shape[axis])
    rows = x.swapaxes(axis, -1)
    picks = _shortlist(rows, k, is_largest=bool(largest))
    # A stable sort ascends, so for the largest it runs from the far end.
    direction = -1 if largest else 1
    picks = picks[..., ::direction]
    order = np.argsort(np.take_along_axis(rows, picks, -1), kind="stable")[..., ::direction]
    picks = np.take_along_axis(picks, order[..., :k], -1).swapaxes(axis, -1)
    return np.take_along_axis(x, picks, axis), picks


def _shortlist(rows: Array, k: int, *, is_largest: bool) -> Array:
    """Return ascending indices that include each row's best k. Sorting all is much slower."""
    size = rows.shape[-1]
    if not 0 < 4 * k < size or np.isnan(rows).any():
        return np.broadcast_to(np.arange(size), rows.shape)
    rank = size - k if is_largest else k - 1
    bar = np.partition(rows, rank)[..., rank : rank + 1]
    is_better, is_tied = rows > bar if is_largest else rows < bar, rows == bar
    if np.count_nonzero(is_better) + np.count_nonzero(is_tied) > k * bar.size:
        is_tied &= is_tied.cumsum(-1) <= k - is_better.sum(-1, keepdims=True)
    return (np.flatnonzero(is_better | is_tied) % size).reshape(*rows.shape[:-1], k)


@host_operator("NonZero")
def non_zero(x: Array) -> Array:
    is_set = x if x.dtype == bool else x != zero_of(x.dtype)
    if not x.ndim:
        return np.zeros((0, int(is_set)), np.int64)
    if x.ndim == 1:
        return is_set.nonzero()[0][None]
    if x.size < _FEWEST_FOR_A_KERNEL:
        return np.array(is_set.nonzero(), np.int64)
    mask, result = (
        np.ascontiguousarray(is_set),
        new_result((x.ndim, int(np.count_nonzero(is_set))), INT64),
    )
    run_once(list_true(Setup(current_target()), Tensor.wrap(mask), Tensor.wrap(result)))
    return result


@host_operator("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    expect_rank("the condition", condition, 1, 1)
    x, axis = (x.ravel(), 0) if axis is None else (x, resolve_axis(axis, x.ndim))
    return taken(x, condition[: x.shape[axis]].nonzero()[0], axis)


@host_operator("Unique")
def unique(
    x: Array,
    *,
    axis: int | None = None,
    sorted: int = 1,  # noqa: A002
) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, resolve_axis(axis, x.ndim))
    keys = x
    if x.ndim > 1:
        # Slices are compared by the ranks of their elements, which serves any type.
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        keys = np.moveaxis(ranks, axis, 0)
    _, firsts, inverse, counts = np.unique(keys, True, True, True, axis=0 if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    return x.take(firsts, axis), firsts, inverse.ravel(), counts


def index_of_best(x: Array, axis: int, *, is_largest: bool, is_last: bool) -> Array:
    """Return indices with size 1 on the axis. NaN beats any number."""
    if not x.shape[axis]:
        raise ShapeError(f"axis {axis} of {list(x.shape)} is empty, so it has no best element")
    find = np.argmax if is_largest else np.argmin
    if is_last:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=True)
    return find(x, axis, keepdims=True)


def _register_search(op_type: str, *, is_largest: bool) -> None:
    @host_operator(op_type)
    def search(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = resolve_axis(axis, x.ndim)
        found = index_of_best(x, axis, is_largest=is_largest, is_last=bool(select_last_index))
        return found if keepdims else found.squeeze(axis)


_register_search("ArgMax", is_largest=True)
_register_search("ArgMin", is_largest=False)

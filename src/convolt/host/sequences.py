"""Sequences, which are lists, and optional values, which are None when empty."""

from __future__ import annotations

from typing import Any

import numpy as np

from convolt.errors import InputError, ShapeError
from convolt.geometry import resolve_axis
from convolt.geometry.movement import split_ranges
from convolt.host.arrays import Array, integers, scalar
from convolt.host.movement import concat, sliced
from convolt.host.registry import host_operator


@host_operator("SequenceEmpty", "SequenceConstruct")
def construct(*items: Array, dtype: int = 1) -> list[Array]:
    return list(items)


@host_operator("SequenceLength")
def length(items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


@host_operator("SequenceAt")
def item_at(items: list[Array], position: Array) -> Array:
    return items[_index(items, position, len(items) - 1)]


@host_operator("SequenceInsert")
def insert(items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    index = _index(items, position, len(items))
    return [*items[:index], item, *items[index:]]


@host_operator("SequenceErase")
def erase(items: list[Array], position: Array | None = None) -> list[Array]:
    index = _index(items, position, len(items) - 1)
    return [*items[:index], *items[index + 1 :]]


@host_operator("SplitToSequence")
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = resolve_axis(axis, x.ndim)
    size, sizes = x.shape[axis], integers(split)
    if split is None or not split.ndim:
        (share,) = sizes or [1]
        if share < 1:
            raise InputError(f"split must be at least 1, got {share}")
        sizes = [min(share, size - start) for start in range(0, size, share)]
    parts = [
        sliced(x, axis, part) for part in split_ranges(size, sizes, len(sizes), is_uneven=False)
    ]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@host_operator("ConcatFromSequence")
def concat_from_sequence(items: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not items:
        raise ShapeError("the sequence is empty, so the result has no shape")
    if new_axis:
        items = [np.expand_dims(item, resolve_axis(axis, item.ndim + 1)) for item in items]
    return concat(*items, axis=axis)


@host_operator("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:  # noqa: A002
    return x


@host_operator("OptionalHasElement")
def has_element(x: Any = None) -> Array:
    return np.array(x is not None)


@host_operator("OptionalGetElement")
def get_element(x: Any) -> Any:
    if x is None:
        raise InputError("the optional value is empty")
    return x


def _index(items: list[Array], position: Array | None, last: int) -> int:
    """Return a position counted from the front, by default the last."""
    index = last if position is None else scalar("position", position)
    if not -len(items) <= index <= last:
        raise InputError(f"a sequence of {len(items)} has no position {index}")
    return index + len(items) if index < 0 else index

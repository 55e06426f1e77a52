"""Which tensors of indices fit a tensor."""

from __future__ import annotations

from convolt.errors import InputError, ShapeError
from convolt.geometry.shapes import resolve_axis

Shape = tuple[int, ...]


def element_axis(shape: Shape, indices: Shape, axis: int) -> int:
    """Return the axis on which each index replaces its own coordinate."""
    axis = resolve_axis(axis, len(shape))
    if len(indices) != len(shape) or any(
        indices[other] > shape[other] for other in range(len(shape)) if other != axis
    ):
        raise ShapeError(
            f"indices of shape {list(indices)} do not fit {list(shape)} off axis {axis}"
        )
    return axis


def tuple_axes(shape: Shape, indices: Shape, batch_axes: int = 0) -> range:
    """Return the axes that the tuples along the last axis of the indices address."""
    if not indices or batch_axes + indices[-1] > len(shape):
        raise ShapeError(
            f"indices of shape {list(indices)} do not address a tensor of {list(shape)}"
        )
    if not 0 <= batch_axes < len(indices) or shape[:batch_axes] != indices[:batch_axes]:
        raise ShapeError(
            f"shapes {list(shape)} and {list(indices)} do not share {batch_axes} batch axes"
        )
    return range(batch_axes, batch_axes + indices[-1])


def check_updates(updates: Shape, expected: Shape) -> None:
    if updates != expected:
        raise ShapeError(f"the updates must have shape {list(expected)}, got {list(updates)}")


def best_count(k: int, size: int) -> int:
    """Return how many of a row's elements TopK keeps."""
    if not 0 <= k <= size:
        raise InputError(f"k must be in [0, {size}], got {k}")
    return k

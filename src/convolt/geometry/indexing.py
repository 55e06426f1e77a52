"""Which tensors of indices fit a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from convolt.errors import InputError, ShapeError
from convolt.geometry.shapes import resolve_axis
from convolt.geometry.window import Window, place_transposed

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


def unpooled_shape(
    shape: Shape,
    indices: Shape,
    given: NDArray[Any] | None,
    window: Window,
    pads: Sequence[int] | None,
) -> Shape:
    """Return the shape of MaxUnpool's result, over all of which its indices count."""
    if indices != shape:
        raise ShapeError(f"the indices must have shape {list(shape)}, got {list(indices)}")
    sizes = place_transposed(shape[2:], window, pads).output
    if given is None:
        return (*shape[:2], *sizes)
    if given.shape != (len(shape),) or given.min() < 0:
        raise ShapeError(f"output_shape must be {len(shape)} sizes, got {given.tolist()}")
    return tuple(given.tolist())


def best_count(k: int, size: int) -> int:
    """Return how many of a row's elements TopK keeps."""
    if not 0 <= k <= size:
        raise InputError(f"k must be in [0, {size}], got {k}")
    return k

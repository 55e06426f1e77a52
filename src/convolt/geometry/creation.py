"""Shapes and coordinates of the operators that make masks, one-hot rows and grids."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convolt.errors import InputError, ShapeError
from convolt.geometry.shapes import resolve_axis

Shape = tuple[int, ...]


def kept_diagonals(shape: Shape, offset: int, *, is_upper: bool) -> NDArray[np.bool]:
    """Return whether a triangle keeps an element, at `rows + column - row`."""
    if len(shape) < 2:
        raise ShapeError(f"the input must have at least two axes, got shape {list(shape)}")
    diagonals = np.arange(-shape[-2], shape[-1] + 1)
    return diagonals >= offset if is_upper else diagonals <= offset


def one_hot_shape(indices: Shape, depth: int, values: Shape, axis: int) -> tuple[Shape, int]:
    """Return the result's shape, and its new axis."""
    axis = resolve_axis(axis, len(indices) + 1)
    if depth < 1:
        raise InputError(f"depth must be at least 1, got {depth}")
    if values != (2,):
        raise ShapeError(f"values must have shape [2], got {list(values)}")
    return (*indices[:axis], depth, *indices[axis:]), axis


def affine_grid_shape(theta: Shape, size: NDArray[Any]) -> Shape:
    """Size is the shape of the image that sampling by the grid will give."""
    if size.shape not in ((4,), (5,)) or size[2:].min() < 0:
        raise ShapeError(f"size must have 4 or 5 values, none negative, got {size.tolist()}")
    batch, _, *sizes = size.tolist()
    if theta != (expected := (batch, len(sizes), len(sizes) + 1)):
        raise ShapeError(f"theta must have shape {list(expected)}, got {list(theta)}")
    return batch, *sizes, len(sizes)


def grid_places(count: int, dtype: DTypeLike, aligns_corners: bool) -> NDArray[Any]:
    """Return the centres of an axis's pixels. A lone one is at the far end, as in ONNX Runtime."""
    reach = 1 if aligns_corners else 1 - 1 / max(count, 1)
    return np.linspace(reach, -reach, count, dtype=dtype)[::-1]

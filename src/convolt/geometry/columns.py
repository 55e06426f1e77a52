"""The shapes of im2col and col2im, as a plain matrix and in the fractal layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from convolt.errors import ShapeError
from convolt.geometry.convolution import Padding, PerAxis, per_axis, place, window_of
from convolt.geometry.window import Placement, Sizes, Window

FRACTAL_ROWS = 16


def place_columns(
    sizes: Sequence[int], kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[Window, Placement]:
    """Check the options of im2col or col2im against an image's spatial sizes."""
    if not isinstance(sizes, Sequence) or not 1 <= len(sizes) <= 3:
        raise ShapeError(f"there must be 1 to 3 spatial sizes, got {sizes}")
    window = window_of(per_axis("kernel", kernel, len(sizes)), stride, dilation)
    return window, place(per_axis("size", sizes, len(sizes)), window, padding)


def folded_shape(
    columns: Sequence[int],
    size: Sequence[int],
    window: Window,
    placement: Placement,
    *,
    channels_last: bool = False,
) -> Sizes:
    """Check a matrix of columns, and return the [N, C, *size] that it sums to."""
    count, (values, windows) = math.prod(placement.output), (2, 1) if channels_last else (1, 2)
    if len(columns) != 3 or columns[values] % window.taps or columns[windows] != count:
        raise ShapeError(
            f"columns must hold {count} windows of a multiple of {window.taps} values, "
            f"got shape {list(columns)}"
        )
    return (columns[0], columns[values] // window.taps, *size)


def fractal_blocks(windows: Sequence[int]) -> int:
    """Return how many blocks hold the windows, given their count along each axis."""
    return (math.prod(windows) + FRACTAL_ROWS - 1) // FRACTAL_ROWS


def fractal_shape(blocked: Sequence[int], taps: int, windows: Sequence[int]) -> Sizes:
    """Return the shape of the fractal columns of [N, C1, *spatial, C0]."""
    return (blocked[0], fractal_blocks(windows), blocked[1] * taps, FRACTAL_ROWS, blocked[-1])


def folded_fractal_shape(
    columns: Sequence[int], size: Sequence[int], window: Window, placement: Placement
) -> Sizes:
    """Check fractal columns, and return the [N, C1, *size, C0] that they sum to."""
    blocks = fractal_blocks(placement.output)
    if len(columns) != 5 or columns[1::2] != (blocks, FRACTAL_ROWS) or columns[2] % window.taps:
        raise ShapeError(
            f"columns must be [N, {blocks}, C1 * {window.taps}, 16, C0], got {list(columns)}"
        )
    return (columns[0], columns[2] // window.taps, *size, columns[4])


def covering_windows(
    size: int, axis: int, window: Window, placement: Placement
) -> NDArray[np.int64]:
    """Return `[i, pixel] = (tap, window)`: the i-th reading of each pixel along an axis.

    Where a pixel is read less often than others, both are -1.
    """
    kernel, stride, dilation = (values[axis] for values in window)
    starts = np.arange(placement.output[axis]) * stride - placement.before[axis]
    pixels = np.arange(kernel)[:, None] * dilation + starts
    taps, windows = np.nonzero((pixels >= 0) & (pixels < size))
    read = pixels[taps, windows]
    order, counts = np.argsort(read, kind="stable"), np.bincount(read, minlength=size)
    turns = np.arange(len(read)) - (np.cumsum(counts) - counts)[read[order]]
    table = np.full((max(1, counts.max()), size, 2), -1, np.int64)
    table[turns, read[order]] = np.stack([taps, windows], axis=1)[order]
    return table

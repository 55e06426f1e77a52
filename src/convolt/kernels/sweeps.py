"""How kernels move through their images, which lets them be chained."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.kernels.epilogue.mapped import Mapped
from convolt.runtime import Integers, Point, Reach, Sweep, Tensor

Rows = Callable[[Integers], tuple[Integers, Integers]]
"""Gives the first and last input row that each output row reads."""


def window_rows(window: Window, pads: Sequence[int]) -> Rows | None:
    """Return the rows of a 2-D window. Other windows do not move through their input in order."""
    if len(window.kernel) != 2:
        return None
    stride, span, pad = window.strides[-2], window.spans[-2], pads[-2]
    return lambda rows: (rows * stride - pad, rows * stride - pad + span - 1)


def pixel_sweep(
    sources: Sequence[Tensor],
    out: Mapped,
    part_tasks: int,
    part_pixels: int,
    rows: Rows | None = None,
) -> Sweep:
    """Describe parts that are runs of pixels. Without rows, each pixel reads only its own place."""
    grid = out.shape[:-1]
    firsts = np.arange(0, math.prod(grid), part_pixels)
    lasts = np.minimum(firsts + part_pixels, math.prod(grid)) - 1
    first, last = np.unravel_index(firsts, grid), np.unravel_index(lasts, grid)
    read = (first, last) if rows is None else _rows_read(rows, first[:-1], last[:-1])
    return _sweep(part_tasks, out, (first, last), sources, read)


def tile_sweep(
    sources: Sequence[Tensor],
    out: Mapped,
    part_tasks: int,
    rows: Rows,
    tile: tuple[int, int],
    edges: Sequence[int] = (),
) -> Sweep:
    """Describe parts that are runs of tiles: between edges, or else a whole row of them.

    Tensors are [..., height, width, channels]. A tile reads for its rows below the image too.
    """
    *lead, height, width, _ = out.shape
    grid = (*lead, ceil_div(height, tile[0]), ceil_div(width, tile[1]))
    ends = np.minimum(edges or np.arange(0, math.prod(grid) + 1, grid[-1]), math.prod(grid))
    *first, top, _ = np.unravel_index(ends[:-1], grid)
    *last, bottom, _ = np.unravel_index(ends[1:] - 1, grid)
    written = [*first, top * tile[0]], [*last, (bottom + 1) * tile[0] - 1]
    return _sweep(part_tasks, out, written, sources, _rows_read(rows, *written))


def _rows_read(rows: Rows, first: Point, last: Point) -> tuple[Point, Point]:
    (top, _), (_, bottom) = rows(np.asarray(first[-1])), rows(np.asarray(last[-1]))
    return [*first[:-1], top], [*last[:-1], bottom]


def _sweep(
    part_tasks: int,
    out: Mapped,
    written: tuple[Point, Point],
    sources: Sequence[Tensor],
    read: tuple[Point, Point],
) -> Sweep:
    uses = [(x, read) for x in sources] + [(x, written) for x in out.tensors[1:]]
    reaches = [Reach.between(x, *ends) for x, ends in uses if not x.is_constant]
    return Sweep(part_tasks, Reach.between(out.tensor, *written), reaches)

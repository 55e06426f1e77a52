"""im2col and its adjoint col2im, as a plain matrix and in the fractal layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt.codegen import ceil_div
from convolt.errors import ShapeError
from convolt.geometry import (
    FRACTAL_ROWS,
    Padding,
    PerAxis,
    Placement,
    Window,
    folded_fractal_shape,
    folded_shape,
    fractal_shape,
    place_columns,
    whole_number,
)
from convolt.ops.launch import Array, ArrayLike, Threads, check_types, launch
from convolt.ops.layout import as_given, as_image, bands, new_image_like
from convolt.ops.windows import sum_windows, windows_of
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Schedule, Shape, Tensor


def im2col(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Spread [N, C, *spatial] into [N, C * taps, windows].

    With channels_last, spread [N, *spatial, C] into [N, windows, taps * C].
    """
    return launch(
        _im2col, (x,), (kernel, stride, padding, dilation, channels_last), out, threads, schedule
    )


def col2im(
    columns: ArrayLike,
    size: Sequence[int],
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Sum columns into an image of a spatial size. This and `im2col` are each other's gradient."""
    return launch(
        _col2im,
        (columns,),
        (size, kernel, stride, padding, dilation, channels_last),
        out,
        threads,
        schedule,
    )


def im2col_fractal(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Spread [N, C1, *spatial, C0] into [N, ceil(windows / 16), C1 * taps, 16, C0]."""
    return launch(
        _im2col_fractal, (x,), (kernel, stride, padding, dilation), out, threads, schedule
    )


def col2im_fractal(
    columns: ArrayLike,
    size: Sequence[int],
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """The adjoint of `im2col_fractal`. It ignores the last block's unused rows."""
    return launch(
        _col2im_fractal,
        (columns,),
        (size, kernel, stride, padding, dilation),
        out,
        threads,
        schedule,
    )


def to_blocked(
    x: ArrayLike,
    block: int = 16,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
) -> Array:
    """Turn [N, C, *spatial] into [N, ceil(C / block), *spatial, block], filled up with zeros."""
    return launch(_to_blocked, (x,), (block, channels_last), out, threads)


def from_blocked(
    x: ArrayLike,
    channels: int,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
) -> Array:
    """Undo `to_blocked`."""
    return launch(_from_blocked, (x,), (channels, channels_last), out, threads)


def _as_windows(matrix: Tensor, channels_last: bool, window: Window, output: Shape) -> Tensor:
    """View a matrix of columns as [N, C, *kernel, *output]."""
    batch, rows, count = (
        matrix.strides[0],
        *(matrix.strides[:0:-1] if channels_last else matrix.strides[1:]),
    )
    channels = matrix.shape[2 if channels_last else 1] // window.taps
    tap, channel = (rows * channels, rows) if channels_last else (rows, rows * window.taps)
    within, between = (
        [unit * s for s in Tensor.empty(shape).strides]
        for unit, shape in ((tap, window.kernel), (count, output))
    )
    return matrix.view(
        (matrix.shape[0], channels, *window.kernel, *output), (batch, channel, *within, *between)
    )


def _spread(
    b: PlanBuilder, x: Tensor, window: Window, placement: Placement, out: Tensor, along: int
) -> None:
    """Copy the windows of [N, *lead, *spatial] in bands, which keep the padded copy small."""
    rank = len(window.kernel)
    row_bytes = x.size // max(1, x.shape[0]) // placement.output[0] * x.dtype.itemsize
    for band in bands(x.shape[0], placement.output[0], row_bytes, b.setup.target.l2_bytes):
        part, pads = band.under(x, window, placement.before, x.rank - rank)
        result = band.of(out, out.rank - rank)
        b.copy(windows_of(b, part, window, pads, result.shape[-rank:], along), result)


def _collect(
    b: PlanBuilder, windows: Tensor, window: Window, placement: Placement, out: Tensor, along: int
) -> None:
    """Sum windows into [N, C, ...], a few images or channels at a time."""
    plane_bytes = math.prod(out.shape[2:]) * b.setup.itemsize
    whole = along == 1  # adjacent channels stay together
    for band in bands(
        out.shape[0],
        1 if whole else out.shape[1],
        plane_bytes * (out.shape[1] if whole else 1),
        b.setup.target.l2_bytes,
    ):
        part = band._replace(rows=range(out.shape[1])) if whole else band
        sum_windows(b, part.of(windows, 1), window, placement.before, part.of(out, 1), along)


def _im2col(
    b: PlanBuilder,
    x: Tensor,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    channels_last: bool,
) -> Tensor:
    check_types(None, x=x)
    image = as_image(x, channels_last)
    window, placement = place_columns(image.shape[2:], kernel, stride, padding, dilation)
    sizes = (image.shape[1] * window.taps, math.prod(placement.output))
    matrix = Tensor.empty((x.shape[0], *(sizes[::-1] if channels_last else sizes)), x.dtype)
    _spread(
        b,
        image,
        window,
        placement,
        _as_windows(matrix, channels_last, window, placement.output),
        1 if channels_last else -1,
    )
    return matrix


def _col2im(
    b: PlanBuilder,
    columns: Tensor,
    size: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    channels_last: bool,
) -> Tensor:
    check_types(columns=columns)
    window, placement = place_columns(size, kernel, stride, padding, dilation)
    shape = folded_shape(columns.shape, size, window, placement, channels_last=channels_last)
    order = [0, *range(2, 2 + len(size)), 1] if channels_last else None
    image = Tensor.empty(shape, columns.dtype, order)
    _collect(
        b,
        _as_windows(columns, channels_last, window, placement.output),
        window,
        placement,
        image,
        1 if channels_last else -1,
    )
    return as_given(image, channels_last)


def _unblocked_rows(
    fractal: Tensor, window: Window, output: Shape
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a buffer of unbroken rows: seen as the fractal, as windows, and its surplus."""
    batch, blocks, columns, _, lanes = fractal.shape
    rows, count = (
        Tensor.empty((batch, columns, blocks * FRACTAL_ROWS, lanes), fractal.dtype),
        math.prod(output),
    )
    used = rows.slice(2, 0, count).move_axis(3, 1)
    windows = used.reshaped((batch, lanes, columns // window.taps, *window.kernel, *output))
    assert windows is not None, "only axes are split"
    as_fractal = rows.split_axis(2, blocks).move_axis(2, 1)
    return as_fractal, windows.move_axis(1, 2), rows.slice(2, count, rows.shape[2] - count)


def _im2col_fractal(
    b: PlanBuilder, x: Tensor, kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> Tensor:
    check_types(None, x=x)
    window, placement = place_columns(x.shape[2:-1], kernel, stride, padding, dilation)
    fractal = Tensor.empty(fractal_shape(x.shape, window.taps, placement.output), x.dtype)
    for image, group in np.ndindex(x.shape[:2]):
        part = fractal.slice(0, image, 1).slice(2, group * window.taps, window.taps)
        as_fractal, windows, surplus = _unblocked_rows(part, window, placement.output)
        b.copy(b.tensor(np.zeros((), x.dtype)), surplus)
        _spread(
            b,
            x.slice(0, image, 1).slice(1, group, 1).move_axis(-1, 2),
            window,
            placement,
            windows,
            2,
        )
        b.copy(as_fractal, part)
    return fractal


def _col2im_fractal(
    b: PlanBuilder,
    columns: Tensor,
    size: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> Tensor:
    check_types(columns=columns)
    window, placement = place_columns(size, kernel, stride, padding, dilation)
    x = Tensor.empty(folded_fractal_shape(columns.shape, size, window, placement), columns.dtype)
    for image, group in np.ndindex(x.shape[:2]):
        part = columns.slice(0, image, 1).slice(2, group * window.taps, window.taps)
        as_fractal, windows, _ = _unblocked_rows(part, window, placement.output)
        b.copy(part, as_fractal)
        sum_windows(
            b,
            windows,
            window,
            placement.before,
            x.slice(0, image, 1).slice(1, group, 1).move_axis(-1, 2),
            2,
        )
    return x


def _in_blocks(image: Tensor, blocked: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return matching views of the whole blocks, and of the used part of the last."""
    block, blocks = blocked.shape[-1], blocked.move_axis(-1, 2)
    whole, rest = divmod(image.shape[1], block)
    return [
        (
            image.slice(1, first * block, count * width).split_axis(1, count),
            blocks.slice(1, first, count).slice(2, 0, width),
        )
        for first, count, width in ((0, whole, block), (whole, 1, rest))
        if count and width
    ]


def _to_blocked(b: PlanBuilder, x: Tensor, block: int, channels_last: bool) -> Tensor:
    check_types(None, x=x)
    if x.rank < 3 or whole_number("block", block) < 1:
        raise ShapeError(
            f"x must have rank 3 or more and block be positive, got {list(x.shape)} and {block}"
        )
    image = as_image(x, channels_last)
    batch, channels, *sizes = image.shape
    blocked = Tensor.empty((batch, ceil_div(channels, block), *sizes, block), x.dtype)
    if channels % block:
        b.copy(b.tensor(np.zeros((), x.dtype)), blocked.slice(1, channels // block, 1))
    for plain, in_blocks in _in_blocks(image, blocked):
        b.copy(plain, in_blocks)
    return blocked


def _from_blocked(b: PlanBuilder, x: Tensor, channels: int, channels_last: bool) -> Tensor:
    check_types(None, x=x)
    if (
        x.rank < 4
        or not x.shape[-1]
        or not 0 <= whole_number("channels", channels) <= x.shape[1] * x.shape[-1]
    ):
        raise ShapeError(
            f"x must be [N, C1, *spatial, C0] with room for {channels} "
            f"channels, got {list(x.shape)}"
        )
    shape = (x.shape[0], channels, *x.shape[2:-1])
    image = new_image_like(Tensor.empty(shape, x.dtype), shape, channels_last)
    for plain, in_blocks in _in_blocks(image, x):
        b.copy(in_blocks, plain)
    return as_given(image, channels_last)

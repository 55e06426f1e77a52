"""im2col and its adjoint col2im, as a plain matrix and in the fractal layout."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.geometry import Padding, PerAxis
from convolt.ops.columns import blocks, planners
from convolt.ops.launch import Array, ArrayLike, Threads, launch
from convolt.runtime import Schedule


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
    options = (kernel, stride, padding, dilation, channels_last)
    return launch(planners.im2col, (x,), options, out, threads, schedule)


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
    options = (size, kernel, stride, padding, dilation, channels_last)
    return launch(planners.col2im, (columns,), options, out, threads, schedule)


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
    options = (kernel, stride, padding, dilation)
    return launch(planners.im2col_fractal, (x,), options, out, threads, schedule)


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
    options = (size, kernel, stride, padding, dilation)
    return launch(planners.col2im_fractal, (columns,), options, out, threads, schedule)


def to_blocked(
    x: ArrayLike,
    block: int = 16,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
) -> Array:
    """Turn [N, C, *spatial] into [N, ceil(C / block), *spatial, block], filled up with zeros."""
    return launch(blocks.to_blocked, (x,), (block, channels_last), out, threads)


def from_blocked(
    x: ArrayLike,
    channels: int,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
) -> Array:
    """Undo `to_blocked`."""
    return launch(blocks.from_blocked, (x,), (channels, channels_last), out, threads)

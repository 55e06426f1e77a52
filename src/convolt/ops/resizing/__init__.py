"""Resize, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.ops.launch import Array, ArrayLike, Threads, launch
from convolt.ops.resizing import planners
from convolt.runtime import Schedule


def resize(
    x: ArrayLike,
    size: int | Sequence[int] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    like: ArrayLike | None = None,
    keep_odd: bool = False,
    round_to: str | None = None,
    mode: str = "linear",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    exclude_outside: bool | None = None,
    cubic_coefficient: float | None = None,
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Resize the last 1 to 3 axes or, with channels_last, those before the last.

    docs/operators.md explains the options, whose names and meanings follow ONNX.
    """
    like_shape = None if like is None else tuple(like.shape)
    sizing = size, scale, like_shape, keep_odd, round_to, roi, channels_last
    style = mode, coordinates, rounding, antialias, exclude_outside, cubic_coefficient
    options = sizing, style, extrapolation_value, None
    return launch(planners.resize, (x,), options, out, threads, schedule)


def resize_grad(
    dy: ArrayLike,
    input_shape: Sequence[int],
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "linear",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    exclude_outside: bool | None = None,
    cubic_coefficient: float | None = None,
    roi: Sequence[float] | None = None,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `resize`'s input. Give scale only if that alone gave the size."""
    like_shape = tuple(dy.shape) if scale is None else None
    sizing = None, scale, like_shape, False, None, roi, channels_last
    style = mode, coordinates, rounding, antialias, exclude_outside, cubic_coefficient
    return launch(planners.resize, (dy,), (sizing, style, 0.0, input_shape), out, threads, schedule)

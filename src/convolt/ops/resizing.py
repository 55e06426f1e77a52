"""Resize, and its gradient."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Sampling, Stretch, Taps, per_axis, resize_tables, resized_sizes
from convolt.ops.launch import FLOATS, Array, ArrayLike, Threads, check_types, launch
from convolt.plan.builder import PlanBuilder
from convolt.plan.resampling import filling_outside, resample_into, resampled_shape
from convolt.runtime import Schedule, Shape, Tensor

_PIXELS = (*FLOATS, np.dtype(np.uint8))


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
    sizing = (
        size,
        scale,
        None if like is None else tuple(like.shape),
        keep_odd,
        round_to,
        roi,
        channels_last,
    )
    style = mode, coordinates, rounding, antialias, exclude_outside, cubic_coefficient
    return launch(_resize, (x,), (sizing, style, extrapolation_value, None), out, threads, schedule)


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
    sizing = (
        None,
        scale,
        tuple(dy.shape) if scale is None else None,
        False,
        None,
        roi,
        channels_last,
    )
    style = mode, coordinates, rounding, antialias, exclude_outside, cubic_coefficient
    return launch(_resize, (dy,), (sizing, style, 0.0, input_shape), out, threads, schedule)


def _resize(
    b: PlanBuilder,
    x: Tensor,
    sizing: tuple[Any, ...],
    style: tuple[Any, ...],
    outside: float,
    input_shape: Shape | None,
) -> Tensor:
    mode, coordinates, rounding, antialias, exclude_outside, cubic = style
    # With antialiasing, the defaults are those of Pillow and PyTorch.
    exclude_outside = antialias if exclude_outside is None else exclude_outside
    cubic = (-0.5 if antialias else -0.75) if cubic is None else cubic
    sampling = Sampling(mode, coordinates, rounding, bool(antialias), bool(exclude_outside), cubic)
    if (sizing[5] is None) == (coordinates == "tf_crop_and_resize"):
        raise ShapeError("roi must be given with coordinates='tf_crop_and_resize', and only then")
    if input_shape is not None:
        input_shape = per_axis("input_shape", input_shape, len(input_shape))
    stretches = _stretches(x.shape if input_shape is None else input_shape, *sizing)
    if input_shape is not None:
        expected = tuple(
            stretches[a].after if a in stretches else n for a, n in enumerate(input_shape)
        )
        if expected != x.shape:
            raise ShapeError(f"dy must have shape {list(expected)}, got {list(x.shape)}")
    return resample(b, x, stretches, sampling, outside, is_gradient=input_shape is not None)


def _stretches(
    shape: Shape,
    size: Any,
    scale: Any,
    like: Shape | None,
    keep_odd: bool,
    round_to: str | None,
    roi: Any,
    channels_last: bool,
) -> dict[int, Stretch]:
    """Return the stretch of each resized axis."""
    given = [
        name
        for name, value in (("size", size), ("scale", scale), ("like", like))
        if value is not None
    ]
    if len(given) > 1 or not (given or round_to) or (keep_odd and scale is None):
        raise ShapeError(
            f"give one of size, scale (perhaps with keep_odd), like and round_to, got {given}"
        )
    listed = next((value for value in (size, scale) if isinstance(value, Sequence)), None)
    stop = len(shape) - bool(channels_last)
    # Without a list to count them, the axes are those after a batch and channels, if there are any.
    count = (
        len(listed)
        if listed is not None
        else len(roi) // 2
        if roi
        else len(shape) - 2
        if len(shape) > 3
        else min(2, stop)
    )
    if listed is None and not roi and len(shape) == 3 and like is None and not channels_last:
        raise ShapeError(
            f"shape {list(shape)} could be [N, C, W] or [C, H, W]; give one size or scale per axis"
        )
    if not 1 <= count <= min(3, stop) or (
        like is not None and len(like) < count + bool(channels_last)
    ):
        raise ShapeError(f"cannot resize {count} axes of shape {list(shape)}")
    axes, before = range(stop - count, stop), shape[stop - count : stop]
    if like is not None:
        size = like[len(like) - bool(channels_last) - count :][:count]
    if scale is not None:
        scale = scale if isinstance(scale, Sequence) else (scale,) * count
        if not all(isinstance(factor, numbers.Real) for factor in scale):
            raise TypeError(f"scale must be numbers, got {scale!r}")
    wanted = before if size is None else per_axis("size", size, count)
    if min(wanted) < 1:
        raise ShapeError(f"sizes must be at least 1, got {list(wanted)}")
    after = resized_sizes(wanted, scale=scale, keep_odd=keep_odd, round_to=round_to)
    if scale is not None and not keep_odd and round_to is None:
        stretches = list(map(Stretch.by_scale, before, scale))
    else:
        stretches = [Stretch.to_size(old, new or 0) for old, new in zip(before, after, strict=True)]
    if roi is not None:
        if len(roi) != 2 * count or not np.isfinite(roi).all():
            raise ShapeError(f"roi must be {count} starts and then {count} ends, got {list(roi)}")
        stretches = [
            stretch._replace(crop=tuple(roi[i::count])) for i, stretch in enumerate(stretches)
        ]
    return dict(zip(axes, stretches, strict=True))


def resample(
    b: PlanBuilder,
    x: Tensor,
    stretches: Mapping[int, Stretch],
    sampling: Sampling,
    outside: float = 0.0,
    *,
    is_gradient: bool,
) -> Tensor:
    """Return x resized, in its own layout, or for a gradient, the adjoint of that."""
    check_types(FLOATS if is_gradient else _PIXELS, x=x)
    tables = resize_tables(stretches, sampling, is_gradient=is_gradient)
    is_framework = sampling.precision is not None
    if x.dtype == np.uint8 and sampling.mode == "cubic" and (sampling.antialias or is_framework):
        # Pillow and PyTorch clip the overshoot after each axis. They start with the width, except
        # that Pillow does not if the height loses more than twice as many pixels.
        losses = [stretch.before - stretch.after for stretch in stretches.values()]
        for axis in sorted(tables, reverse=is_framework or losses[0] <= max(0, 2 * losses[-1])):
            x = _apply(b, x, {axis: tables[axis]}, outside)
        return x
    return _apply(b, x, tables, outside)


def _apply(b: PlanBuilder, x: Tensor, tables: Mapping[int, Taps], outside: float) -> Tensor:
    last = max(tables)
    is_spread = any(x.shape[axis] > 1 for axis in tables)
    along = next(
        (
            a
            for a in range(x.rank)
            if a not in tables and x.strides[a] == 1 and x.shape[a] > 1 and (is_spread or a > last)
        ),
        x.rank - 1,
    )
    order = [*(axis for axis in range(x.rank) if axis != along), along]
    result = Tensor.empty(resampled_shape(x.shape, tables), x.dtype, order)
    if x.strides[along] != 1 and x.shape[along] > 1:
        x = b.copy(x, Tensor.empty(x.shape, x.dtype, order))
    formula = filling_outside(b, x.rank, tables, outside)
    is_exact = not formula.expression and all(len(taps.indices) == 1 for taps in tables.values())
    out = (formula.then("ToByte") if x.dtype == np.uint8 and not is_exact else formula).over(result)

    channels, final = x.shape[along], order[-2] if x.rank > 1 else -1
    if (
        along not in tables
        and final in tables
        and 2 * channels <= b.setup.lanes()
        and x.strides[final] == channels
        and not formula.expression
    ):
        # A few interleaved channels, as in a photo: treat each row as one line of numbers.
        def as_lines(tensor: Tensor) -> Tensor:
            stored = tensor.permute(order)
            return stored.view(
                (*stored.shape[:-2], stored.shape[-2] * channels), (*stored.strides[:-2], 1)
            )

        lines = {
            order.index(a): taps.interleaved(channels) if a == final else taps
            for a, taps in tables.items()
        }
        resample_into(b, as_lines(x), lines, out.viewed(as_lines), x.rank - 2)
    else:
        resample_into(b, x, tables, out, along)
    return result

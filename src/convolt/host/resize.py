"""Resize and Upsample, from the same tables as the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Sampling, Taps
from convolt.geometry.resize import Coordinates, Rounding
from convolt.geometry.resize_inputs import Resizing, resolve_resize, resolve_upsample
from convolt.host.arrays import Array, along, check_size, extremes
from convolt.host.registry import host_operator


@host_operator("Resize", since=11, grows=True)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Array:
    sampling = Sampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        bool(antialias),
        bool(exclude_outside),
        cubic_coeff_a,
    )
    resizing = resolve_resize(
        x.shape, sampling, roi, scales, sizes, axes=axes, policy=keep_aspect_ratio_policy
    )
    result = _resized(x, resizing, truncates=mode == "linear" and not antialias)
    for axis, taps in resizing.tables.items():
        if taps.outside.any():
            fill = np.array(extrapolation_value).astype(x.dtype)
            result = np.where(along(taps.outside, axis, x.ndim), fill, result)
    return result


@host_operator("Resize", "Upsample", before=11, grows=True)
def resize_by_scales(
    x: Array,
    scales_input: Array | None = None,
    *,
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
    scales: Sequence[float] = (),
) -> Array:
    factors = np.array(scales) if scales_input is None else scales_input
    return _resized(x, resolve_upsample(x.shape, factors, mode), truncates=True)


def _resized(x: Array, resizing: Resizing, *, truncates: bool) -> Array:
    """ONNX Runtime truncates the integers of a plain linear resize, and rounds the others."""
    check_size(resizing.shape, x.dtype)
    if 0 in resizing.shape:
        return np.empty(resizing.shape, x.dtype)
    result = x
    # Shrinking comes first, so that nothing on the way is larger than both ends.
    for axis in sorted(resizing.tables, key=lambda axis: resizing.shape[axis] / x.shape[axis]):
        if not resizing.tables[axis].is_identity:
            result = _resampled(result, axis, resizing.tables[axis])
    if result.dtype == x.dtype:
        return result
    # What should be a whole number must not be truncated for its rounding error.
    whole = np.trunc(result.round(6)) if truncates else np.rint(result)
    return np.clip(whole, *extremes(x.dtype)).astype(x.dtype)


def _resampled(x: Array, axis: int, taps: Taps) -> Array:
    if taps.is_picking:
        return x.take(taps.indices[0], axis)
    if x.dtype.kind in "Ob":
        raise ShapeError("strings and truth values can be resized only in mode 'nearest'")
    weights = taps.weights.astype(x.dtype if x.dtype.kind == "f" else np.float64)
    first = x.take(taps.indices[0], axis) * along(weights[0], axis, x.ndim)
    total = first.astype(np.result_type(first, np.float64), copy=False)
    for indices, factors in zip(taps.indices[1:], weights[1:], strict=True):
        total += x.take(indices, axis) * along(factors, axis, x.ndim)
    return total.astype(first.dtype, copy=False)

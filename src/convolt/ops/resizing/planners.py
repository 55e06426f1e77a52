"""Plan a resize, or its gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Sampling, Stretch, Taps, per_axis, resize_tables
from convolt.ops.launch import FLOATS, check_types
from convolt.ops.resizing.sizing import Sizing
from convolt.plan.builder import PlanBuilder
from convolt.plan.resampling import filling_outside, resample_into, resampled_shape
from convolt.runtime import Shape, Tensor

_PIXELS = (*FLOATS, np.dtype(np.uint8))


def resize(
    b: PlanBuilder,
    x: Tensor,
    sizing_fields: tuple[Any, ...],
    style: tuple[Any, ...],
    outside: float,
    input_shape: Shape | None,
) -> Tensor:
    """Resize x or, given the input's shape, take x for the result's gradient."""
    sizing = Sizing(*sizing_fields)
    mode, coordinates, rounding, antialias, exclude_outside, cubic = style
    # With antialiasing, the defaults are those of Pillow and PyTorch.
    exclude_outside = antialias if exclude_outside is None else exclude_outside
    cubic = (-0.5 if antialias else -0.75) if cubic is None else cubic
    sampling = Sampling(mode, coordinates, rounding, bool(antialias), bool(exclude_outside), cubic)
    if (sizing.roi is None) == (coordinates == "tf_crop_and_resize"):
        raise ShapeError("roi must be given with coordinates='tf_crop_and_resize', and only then")
    if input_shape is not None:
        input_shape = per_axis("input_shape", input_shape, len(input_shape))
    stretches = sizing.stretches(x.shape if input_shape is None else input_shape)
    if input_shape is not None:
        expected = tuple(
            stretches[a].after if a in stretches else n for a, n in enumerate(input_shape)
        )
        if expected != x.shape:
            raise ShapeError(f"dy must have shape {list(expected)}, got {list(x.shape)}")
    return resample(b, x, stretches, sampling, outside, is_gradient=input_shape is not None)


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
    adjacent = [a for a in range(x.rank) if x.strides[a] == 1 and x.shape[a] > 1]
    along = next((a for a in adjacent if a not in tables and (is_spread or a > last)), x.rank - 1)
    order = [*(axis for axis in range(x.rank) if axis != along), along]
    result = Tensor.empty(resampled_shape(x.shape, tables), x.dtype, order)
    if x.strides[along] != 1 and x.shape[along] > 1:
        x = b.copy(x, Tensor.empty(x.shape, x.dtype, order))
    target, channels, final = result, x.shape[along], order[-2] if x.rank > 1 else -1
    if (
        along not in tables
        and final in tables
        and 2 * channels <= b.setup.lanes()
        and x.strides[final] == channels
    ):
        # A few interleaved channels, as in a photo: treat each row as one line of numbers.
        def as_lines(tensor: Tensor) -> Tensor:
            stored = tensor.permute(order)
            return stored.view(
                (*stored.shape[:-2], stored.shape[-2] * channels), (*stored.strides[:-2], 1)
            )

        tables = {
            order.index(a): taps.interleaved(channels) if a == final else taps
            for a, taps in tables.items()
        }
        x, target, along = as_lines(x), as_lines(result), x.rank - 2
    formula = filling_outside(b, x.rank, tables, outside)
    is_exact = not formula.expression and all(len(taps.indices) == 1 for taps in tables.values())
    if x.dtype == np.uint8 and not is_exact:
        formula = formula.then("ToByte")
    resample_into(b, x, tables, formula.over(target), along)
    return result

"""Resize and Upsample, as passes over two axes at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from convolt.geometry import Sampling, Taps
from convolt.geometry.resize_inputs import Resizing, resolve_resize, resolve_upsample
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.resampling import filling_outside, resample_into, resampled_shape
from convolt.plan.values import Planned, Static, Unwritten, Widened, is_channels_last
from convolt.runtime import Tensor


@lowering("Resize", since=11)
def resize(
    b: PlanBuilder,
    x: Planned,
    roi: Static | None = None,
    scales: Static | None = None,
    sizes: Static | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Unwritten | Tensor:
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
    return _resized(b, x, resizing, extrapolation_value)


@lowering("Resize", "Upsample", before=11)
def resize_by_scales(
    b: PlanBuilder,
    x: Planned,
    scales_input: Static | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Unwritten | Tensor:
    factors = np.array(scales) if scales_input is None else scales_input
    return _resized(b, x, resolve_upsample(x.shape, factors, mode))


def _resized(
    b: PlanBuilder, x: Planned, resizing: Resizing, outside: float = 0.0
) -> Unwritten | Tensor:
    if resizing.tables:
        return resample(b, x if isinstance(x, Widened) else b.tensor(x), resizing.tables, outside)
    return b.tensor(x) if resizing.shape == x.shape else Tensor.empty(resizing.shape)


def resample(
    b: PlanBuilder, x: Tensor | Widened, tables: Mapping[int, Taps], outside: float = 0.0
) -> Unwritten:
    """Apply a table of taps to each of some axes."""
    shape, rank = resampled_shape(x.shape, tables), len(x.shape)
    # Vectors run along the channels if there are enough, unless the result must be planar anyway.
    is_wanted_planar = b.origin.is_final and math.prod(shape) > math.prod(x.shape)
    is_deep = (
        is_channels_last(x)
        and 2 * x.shape[1] >= b.setup.lanes()
        and (1 not in tables or tables[1].is_identity)
    )
    along = 1 if is_deep and not is_wanted_planar else rank - 1
    result = b.new_image(shape) if along == 1 and rank > 2 else Tensor.empty(shape)
    source = b.readable(x, adjacent=along) if rank else b.tensor(x)
    write = functools.partial(resample_into, b, source, tables, along=along)
    return Unwritten(result, write, filling_outside(b, rank, tables, outside), is_retypable=True)

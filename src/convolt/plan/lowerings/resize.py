"""Resize and Upsample, as passes over two axes at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Sampling, Stretch, Taps, resize_taps, resolve_axes
from convolt.plan.builder import PlanBuilder, Static, Value, is_channels_last
from convolt.plan.registry import lowering
from convolt.plan.resampling import filling_outside, resample_into, resampled_shape
from convolt.runtime import Tensor


@lowering("Resize", since=11, has_epilogue=True)
def resize(
    b: PlanBuilder,
    x: Value,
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
) -> Tensor:
    sampling = Sampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        bool(antialias),
        bool(exclude_outside),
        cubic_coeff_a,
    )
    if mode == "area":
        raise ShapeError("mode must be nearest, linear or cubic, got 'area'")
    chosen = resolve_axes(range(len(x.shape)) if axes is None else axes, len(x.shape))
    before = [x.shape[axis] for axis in chosen]
    # Old opsets mark an unused input with an empty tensor.
    has_scales, has_sizes = (given is not None and given.size > 0 for given in (scales, sizes))
    if has_scales == has_sizes:
        raise ShapeError("exactly one of scales and sizes must be given")
    if has_scales:
        stretches = list(map(Stretch.by_scale, before, _per_axis("scales", scales, len(chosen))))
    else:
        stretches = _to_sizes(
            before, _per_axis("sizes", sizes, len(chosen)), keep_aspect_ratio_policy
        )
    if sampling.coordinates == "tf_crop_and_resize":
        ends = _per_axis("roi", roi, 2 * len(chosen))
        if not np.isfinite(ends).all():
            raise ShapeError(f"roi must be finite, got {ends}")
        stretches = [
            s._replace(crop=(ends[i], ends[i + len(chosen)])) for i, s in enumerate(stretches)
        ]
    elif all(stretch.before == stretch.after for stretch in stretches):
        return b.tensor(x)  # as ONNX Runtime does, whatever the scales
    if any(stretch.after == 0 for stretch in stretches):
        sizes_by_axis = {
            axis: stretch.after for axis, stretch in zip(chosen, stretches, strict=True)
        }
        return Tensor.empty(
            tuple(sizes_by_axis.get(axis, size) for axis, size in enumerate(x.shape))
        )
    tables = {
        axis: resize_taps(stretch, sampling)
        for axis, stretch in zip(chosen, stretches, strict=True)
        if stretch.scale != 1 or stretch.crop != (0, 1)
    }
    return resample(b, b.tensor(x), tables, extrapolation_value)


@lowering("Resize", "Upsample", before=11, has_epilogue=True)
def resize_by_scales(
    b: PlanBuilder,
    x: Value,
    scales_input: Static | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Tensor:
    factors = _per_axis(
        "scales", np.array(scales) if scales_input is None else scales_input, len(x.shape)
    )
    sampling = Sampling(mode.replace("bilinear", "linear"), "asymmetric")
    tables = {
        # ONNX Runtime rounds down when it enlarges, and up when it shrinks.
        axis: resize_taps(
            Stretch.by_scale(size, factor),
            replace(sampling, rounding="ceil" if factor < 1 else "floor"),
        )
        for axis, (size, factor) in enumerate(zip(x.shape, factors, strict=True))
    }
    return resample(b, b.tensor(x), tables)


def resample(b: PlanBuilder, x: Tensor, tables: Mapping[int, Taps], outside: float = 0.0) -> Tensor:
    """Apply a table of taps to each of some axes."""
    shape = resampled_shape(x.shape, tables)
    # Vectors run along the channels if there are enough, unless the result must be planar anyway.
    is_wanted_planar = b.task.is_final and math.prod(shape) > x.size
    is_deep = (
        is_channels_last(x)
        and 2 * x.shape[1] >= b.target.lanes()
        and (1 not in tables or tables[1].is_identity)
    )
    along = 1 if is_deep and not is_wanted_planar else x.rank - 1
    result = b.new_image(shape) if along == 1 and x.rank > 2 else Tensor.empty(shape)
    out = b.finish(result, filling_outside(b, x.rank, tables, outside))
    return resample_into(b, b.floats(x, adjacent=along) if x.rank else x, tables, out, along)


def _to_sizes(before: Sequence[int], wanted: Sequence[float], policy: str) -> list[Stretch]:
    stretches = [
        Stretch.to_size(size, int(after)) for size, after in zip(before, wanted, strict=True)
    ]
    if policy == "stretch":
        return stretches
    if policy not in ("not_larger", "not_smaller"):
        raise ShapeError(
            f"keep_aspect_ratio_policy must be stretch, not_larger or not_smaller, got {policy!r}"
        )
    scale = (min if policy == "not_larger" else max)(stretch.scale for stretch in stretches)
    return [Stretch(size, math.floor(2 * scale * size + 1) // 2, scale) for size in before]


def _per_axis(name: str, values: Static | None, count: int) -> list[float]:
    if values is None or values.shape != (count,):
        raise ShapeError(
            f"{name} must have {count} values, got {None if values is None else values.tolist()}"
        )
    return list(values.tolist())

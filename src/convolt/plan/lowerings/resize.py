"""Resize and Upsample, as passes over two axes at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Sampling, Stretch, Taps, resize_taps, resolve_axes
from convolt.kernels.mapped import Formula, Mapped
from convolt.kernels.resize import resize_channels_last, resize_planar
from convolt.plan.builder import PlanBuilder, Static, Value, is_channels_last
from convolt.plan.registry import lowering
from convolt.runtime import FLOAT32, Tensor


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
    shape = tuple(
        tables[axis].count if axis in tables else size for axis, size in enumerate(x.shape)
    )
    if not math.prod(shape):
        return Tensor.empty(shape)
    cropping = Formula()
    for axis, taps in tables.items():
        if taps.outside.any():
            mask = taps.outside.reshape(-1, *[1] * (x.rank - 1 - axis))
            cropping = cropping.then("Replace", b.tensor(mask), b.scalar(outside))
    pending = sorted(axis for axis, taps in tables.items() if not taps.is_identity)
    if not pending:
        return b.map([x], b.finish(b.new_like(x, shape), cropping))

    # Vectors run along the channels if there are enough, unless the result must be planar anyway.
    is_wanted_planar = b.task.is_final and math.prod(shape) > x.size
    is_deep = is_channels_last(x) and 2 * x.shape[1] >= b.target.lanes() and 1 not in pending
    along = 1 if is_deep and not is_wanted_planar else x.rank - 1
    x = b.floats(x, adjacent=along)
    while pending:
        # The planar kernel's second axis is always the last.
        count = 2 if along == 1 or along in pending else 1
        pending, axes = pending[:-count], pending[-count:]
        sizes = tuple(shape[axis] if axis in axes else size for axis, size in enumerate(x.shape))
        result = b.new_image(sizes) if along == 1 and x.rank > 2 else Tensor.empty(sizes, FLOAT32)
        out = Formula().over(result) if pending else b.finish(result, cropping)
        x = _one_pass(b, x, out, {axis: tables[axis] for axis in axes}, along)
    return x


def _one_pass(
    b: PlanBuilder, x: Tensor, out: Mapped, tables: Mapping[int, Taps], along: int
) -> Tensor:
    is_planar = along in tables
    others = [axis for axis in range(x.rank) if axis not in tables and axis != along]
    order = [*others, *tables] if is_planar else [*others, *tables, along]
    taps = list(tables.values())

    def arranged(tensor: Tensor) -> Tensor:
        tensor = tensor.permute(order)
        return tensor if len(tables) == 2 else tensor.with_axis(len(others))

    rows, columns = taps if len(taps) == 2 else [Taps.picking(range(1)), *taps]
    kernel = resize_planar if is_planar else resize_channels_last
    call = kernel(b.target, arranged(x), out.viewed(arranged), rows, columns)
    return b.emit("resize", [x], out, call, flops=2 * out.tensor.size * (len(columns.indices) - 1))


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

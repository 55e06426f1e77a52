"""The tables of a resize, from scales, sizes and crops as ONNX gives them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import ShapeError
from convolt.geometry.resize import Sampling, Stretch, Taps, resize_taps
from convolt.geometry.shapes import resolve_axes

_Given = NDArray[Any] | None


class Resizing(NamedTuple):
    shape: tuple[int, ...]
    tables: dict[int, Taps]
    """By axis. There are none if the result is empty, or is the input."""


def resolve_resize(
    shape: tuple[int, ...],
    sampling: Sampling,
    roi: _Given,
    scales: _Given,
    sizes: _Given,
    *,
    axes: Sequence[int] | None,
    policy: str,
) -> Resizing:
    """Resolve a Resize of opset 11 or later."""
    chosen = resolve_axes(range(len(shape)) if axes is None else axes, len(shape))
    before = [shape[axis] for axis in chosen]
    # Old opsets mark an unused input with an empty tensor.
    has_scales, has_sizes = (given is not None and given.size > 0 for given in (scales, sizes))
    if has_scales == has_sizes:
        raise ShapeError("exactly one of scales and sizes must be given")
    if has_scales:
        stretches = list(map(Stretch.by_scale, before, _per_axis("scales", scales, len(chosen))))
    else:
        stretches = _to_sizes(before, _per_axis("sizes", sizes, len(chosen)), policy)
    if sampling.coordinates == "tf_crop_and_resize":
        ends = _per_axis("roi", roi, 2 * len(chosen))
        if not np.isfinite(ends).all():
            raise ShapeError(f"roi must be finite, got {ends}")
        stretches = [
            s._replace(crop=(ends[i], ends[i + len(chosen)])) for i, s in enumerate(stretches)
        ]
    elif all(stretch.before == stretch.after for stretch in stretches):
        return Resizing(shape, {})  # as ONNX Runtime does, whatever the scales
    by_axis = dict(zip(chosen, stretches, strict=True))
    result = tuple(by_axis[a].after if a in by_axis else size for a, size in enumerate(shape))
    tables = {
        axis: resize_taps(stretch, sampling)
        for axis, stretch in by_axis.items()
        if 0 not in result and (stretch.scale != 1 or stretch.crop != (0, 1))
    }
    return Resizing(result, tables)


def resolve_upsample(shape: tuple[int, ...], scales: NDArray[Any], mode: str) -> Resizing:
    """Resolve an Upsample, or a Resize of opset 10."""
    stretches = list(map(Stretch.by_scale, shape, _per_axis("scales", scales, len(shape))))
    sampling = Sampling(mode.replace("bilinear", "linear"), "asymmetric")
    result = tuple(stretch.after for stretch in stretches)
    tables = {
        # ONNX Runtime rounds down when it enlarges, and up when it shrinks.
        axis: resize_taps(s, replace(sampling, rounding="ceil" if s.scale < 1 else "floor"))
        for axis, s in enumerate(stretches)
        if 0 not in result and result != shape
    }
    return Resizing(result, tables)


def _to_sizes(before: Sequence[int], wanted: Sequence[float], policy: str) -> list[Stretch]:
    stretches = [
        Stretch.to_size(size, int(after)) for size, after in zip(before, wanted, strict=True)
    ]
    if policy == "stretch":
        return stretches
    scale = (min if policy == "not_larger" else max)(stretch.scale for stretch in stretches)
    return [Stretch(size, math.floor(2 * scale * size + 1) // 2, scale) for size in before]


def _per_axis(name: str, values: _Given, count: int) -> list[float]:
    if values is None or values.shape != (count,):
        raise ShapeError(
            f"{name} must have {count} values, got {None if values is None else values.tolist()}"
        )
    return list(values.tolist())

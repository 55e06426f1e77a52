"""Turn each operator into launches of Triton kernels.

A planner takes the input without its data, its device, and the operator's options. It checks them
by the rules in `geometry`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt import geometry
from convolt.kernels import triton as kernels
from convolt.ops.layout import is_channels_last

Sizes = Sequence[int]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NUMBERS = (*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Passes(NamedTuple):
    """Each launch reads what the one before it wrote. With none, the result is the input."""

    launches: Sequence[kernels.Launch]
    reads_channels_last: bool = False


def interpolate(
    x: Tensor,
    device: torch.device,
    sizes: Sizes,
    scales: Sequence[float],
    mode: str,
    coordinates: str,
    antialias: bool,
    is_gradient: bool,
) -> Passes:
    _check_type(x, (*_FLOATS, torch.uint8) if mode == "nearest" else _FLOATS)
    stretches, sampling = geometry.framework_resize(
        x.shape,
        sizes,
        scales,
        mode,
        coordinates,
        antialias,
        is_gradient=is_gradient,
        is_double=x.dtype == torch.float64,
    )
    tables = geometry.resize_tables(stretches, sampling, is_gradient=is_gradient)
    changing = {axis: taps for axis, taps in tables.items() if not taps.is_identity}
    return _resample(x, device, changing)


def channel_shuffle(x: Tensor, device: torch.device, groups: int) -> Passes:
    _check_type(x, _NUMBERS)
    geometry.check_shuffle(x.shape, groups)
    return _resample(x, device, {1: geometry.shuffle_taps(x.shape[1], groups)} if x.numel() else {})


def unfold(x: Tensor, device: torch.device, *options: Any) -> Passes:
    """Spread [N, C, H, W] or, into the fractal layout, [N, C1, H, W, C0]."""
    _check_type(x, _NUMBERS)
    columns = kernels.Columns(x.shape, *geometry.place_columns(x.shape[2:4], *options), x.dtype)
    is_last = x.dim() == 4 and is_channels_last(x.shape, x.stride())
    return Passes([kernels.unfold(columns, channels_last=is_last)] if x.numel() else [], is_last)


def fold(x: Tensor, device: torch.device, size: Sizes, *options: Any) -> Passes:
    """Sum a plain matrix or, if it has rank 5, a fractal one."""
    _check_type(x, _FLOATS)
    windows = geometry.place_columns(size, *options)
    image_shape = geometry.folded_fractal_shape if x.dim() == 5 else geometry.folded_shape
    columns = kernels.Columns(image_shape(x.shape, size, *windows), *windows, x.dtype)
    return Passes([kernels.fold(columns, device)] if x.numel() else [])


def _resample(x: Tensor, device: torch.device, tables: Mapping[int, geometry.Taps]) -> Passes:
    if not x.numel():
        return Passes([])
    is_last = is_channels_last(x.shape, x.stride())
    order = [0, *range(2, x.dim()), 1] if is_last else list(range(x.dim()))
    shape = [x.shape[axis] for axis in order]
    stored = {order.index(axis): taps for axis, taps in tables.items()}
    is_copy = all(taps.is_picking for taps in tables.values())
    between = x.dtype if is_copy else kernels.sum_type(x.dtype)
    groups, launches = _grouped(shape, stored), list[kernels.Launch]()
    for axes in groups:
        types = (between if launches else x.dtype, x.dtype if axes is groups[-1] else between)
        launches.append(kernels.resample(shape, axes[0], [stored[a] for a in axes], types, device))
        for axis in axes:
            shape[axis] = stored[axis].count
    return Passes(launches, is_last)


def _grouped(shape: Sizes, tables: Mapping[int, geometry.Taps]) -> list[list[int]]:
    """Return the axes of each pass. Two share one unless that multiplies many taps."""
    groups = [[axis] for axis in sorted(tables)]
    if len(groups) > 1:
        (rows,), (columns,) = groups[-2:]
        taps = len(tables[rows].indices) * len(tables[columns].indices)
        if rows + 1 == columns and taps <= kernels.MOST_UNROLLED_TAPS:
            groups[-2:] = [[rows, columns]]

    def turn(axes: Sequence[int]) -> tuple[bool, int]:
        """Shrink first and grow last. Outer axes read whole rows, so they get the most data."""
        grows = math.prod(tables[a].count for a in axes) > math.prod(shape[a] for a in axes)
        return grows, -axes[0] if grows else axes[0]

    return sorted(groups, key=turn)


def _check_type(x: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if x.dtype not in allowed:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
        raise TypeError(f"on a GPU, the input must be one of {names}; got {x.dtype}")

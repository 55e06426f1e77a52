"""Resize, with the fields of Paddle's `interpolate`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from convolt import ops
from convolt.bench.problem import Problem
from convolt.errors import InputError
from convolt.geometry import per_axis, resized_sizes
from convolt.runtime import Shape

KINDS = {
    "nearest": "nearest",
    "area": "area",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}
_TAPS = {"area": 2, "linear": 2, "cubic": 4}
_PADDLE_COUNTS = {"paddle_nominal_flops": 23, "paddle_nominal_elements_moved": 5}  # per output


def interp(
    mode: str,
    *,
    x: Shape,
    channels_last: bool,
    size: Any = None,
    scale_factor: Any = None,
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str = "",
) -> Problem:
    rank, kind, sizes = len(x) - 2, KINDS[mode], _sizes(x[2:], size, scale_factor)
    shape = (*x[:2], *sizes)
    count = math.prod(shape)
    usual = "asymmetric" if kind == "nearest" else "half_pixel"
    unaligned = "asymmetric" if kind == "linear" and align_mode == 1 else usual
    coordinates = "align_corners" if align_corners else unaligned
    style: dict[str, Any] = {"mode": kind, "coordinates": coordinates, "rounding": "floor"}
    style["channels_last"] = channels_last
    corners = align_corners if kind in ("linear", "cubic") else None  # or PyTorch refuses

    def in_torch(f: Any, image: Any) -> Any:
        return f.interpolate(image, sizes, None, mode, corners)

    def in_paddle(f: Any, image: Any) -> Any:
        layout = data_format or None
        return f.interpolate(image, list(sizes), None, mode, align_corners, align_mode, layout)

    def in_opencv(cv2: Any, image: Any, out: Any) -> Any:
        flag = getattr(cv2, f"INTER_{kind.upper()}")
        return cv2.resize(image, sizes[::-1], out, interpolation=flag)

    def in_onnx(program: Any, image: str) -> Any:
        rules = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        return program.op("Resize", image, "", "", np.array(shape, np.int64), mode=kind, **rules)

    return Problem(
        inputs=[x],
        output=shape,
        channels_last=channels_last,
        flops=0 if kind == "nearest" else (2 * _TAPS[kind] ** rank - 1) * count,
        convolt=functools.partial(ops.resize, size=sizes, **style),
        gradients=[lambda dy, image, **how: ops.resize_grad(dy, image.shape, **style, **how)],
        functional=in_torch if coordinates == usual or corners else None,
        paddle=in_paddle,
        opencv=in_opencv if coordinates == usual and kind != "area" and rank == 2 else None,
        onnx=in_onnx if kind != "area" else None,
        nominal={name: n * count for name, n in _PADDLE_COUNTS.items() if mode == "bilinear"},
    )


def _sizes(before: Shape, size: Any, scale: Any) -> Any:
    if size is not None:
        return per_axis("size", size, len(before))
    if scale is None:
        raise InputError("field 'size': give it, or scale_factor")
    return resized_sizes(before, scale=scale if isinstance(scale, list) else [scale] * len(before))

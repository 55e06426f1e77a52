"""The operators that can be benchmarked. A definition's keywords are the fields of its cases."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convolt import ops
from convolt.bench.config import Case
from convolt.bench.problem import Problem
from convolt.errors import InputError
from convolt.geometry import (
    conv_shape,
    explicit_or_named,
    fractal_shape,
    per_axis,
    place,
    place_transposed,
    resized_sizes,
    window_of,
)
from convolt.runtime import Shape

_KINDS = {
    "nearest": "nearest",
    "area": "area",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}
_TAPS = {"nearest": 1, "area": 2, "linear": 2, "cubic": 4}


def interp(
    mode: str,
    *,
    x: Shape,
    last: bool,
    size: Any = None,
    scale_factor: Any = None,
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str = "",
) -> Problem:
    rank, kind = len(x) - 2, _KINDS[mode]
    scale = (
        None
        if size is not None or scale_factor is None
        else scale_factor
        if isinstance(scale_factor, list)
        else [scale_factor] * rank
    )
    if size is None and scale is None:
        raise InputError("field 'size': give it, or scale_factor")
    sizes: Any = (
        per_axis("size", size, rank) if scale is None else resized_sizes(x[2:], scale=scale)
    )
    is_asymmetric = kind == "nearest" or (kind == "linear" and align_mode == 1)
    coordinates = (
        "align_corners" if align_corners else "asymmetric" if is_asymmetric else "half_pixel"
    )
    style: dict[str, Any] = {
        "mode": kind,
        "coordinates": coordinates,
        "rounding": "floor",
        "channels_last": last,
    }
    shape, flag = (
        (*x[:2], *sizes),
        {"nearest": "NEAREST", "linear": "LINEAR", "cubic": "CUBIC"}.get(kind),
    )
    is_usual = coordinates == ("asymmetric" if kind == "nearest" else "half_pixel")
    corners = align_corners if kind in ("linear", "cubic") else None

    def as_torch(f: Any, image: Any) -> Any:
        return f.interpolate(image, sizes, None, mode, corners)

    def as_onnx(program: Any, image: str) -> Any:
        options = {
            "mode": kind,
            "coordinate_transformation_mode": coordinates,
            "nearest_mode": "floor",
        }
        return program.op("Resize", image, "", "", np.array(shape, np.int64), **options)

    return Problem(
        [x],
        shape,
        last,
        (2 * _TAPS[kind] ** rank - 1) * math.prod(shape) * (kind != "nearest"),
        lambda image, **how: ops.resize(image, sizes, **style, **how),
        [lambda dy, image, **how: ops.resize_grad(dy, image.shape, **style, **how)],
        torch=as_torch if is_usual or corners else None,
        gpu=as_torch if is_usual or corners else None,
        paddle=lambda f, image: f.interpolate(
            image, list(sizes), None, mode, align_corners, align_mode, data_format or None
        ),
        opencv=(
            lambda cv2, image, out: cv2.resize(
                image, sizes[::-1], out, interpolation=getattr(cv2, f"INTER_{flag}")
            )
        )
        if is_usual and flag and rank == 2
        else None,
        onnx=as_onnx if flag else None,
        nominal={
            "paddle_nominal_flops": 23 * math.prod(shape),
            "paddle_nominal_elements_moved": 5 * math.prod(shape),
        }
        if mode == "bilinear"
        else {},
    )


def conv(
    is_transposed: bool,
    *,
    x: Shape,
    last: bool,
    weight: Shape,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,
    data_format: str = "",
) -> Problem:
    rank = len(x) - 2
    dilation = 1 if str(padding).upper() == "SAME" else dilation  # as in Paddle
    window = window_of(weight[2:], stride, dilation)
    options: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }
    extra: dict[str, Any] = (
        {"output_padding": per_axis("output_padding", output_padding, rank)}
        if is_transposed
        else {}
    )
    if is_transposed:
        placement = place_transposed(x[2:], window, *explicit_or_named(padding, rank), **extra)
        shape, name = (x[0], weight[1] * groups, *placement.output), "conv_transpose"
    else:
        conv_shape(x, weight, **options)
        placement = place(x[2:], window, padding)
        shape, name = (x[0], weight[0], *placement.output), "conv"
    forward, grad_input, grad_weights = (
        getattr(ops, name + part) for part in ("", "_grad_input", "_grad_weights")
    )
    ours, theirs = (
        options | {"channels_last": last},
        options | extra | {"padding": placement.before},
    )
    attributes = {
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": placement.before + placement.after,
        "group": groups,
    }
    paddle_name, paddle_options = (
        f"conv{rank}d" + "_transpose" * is_transposed,
        options | extra | ({"data_format": data_format} if data_format else {}),
    )
    return Problem(
        [x, weight],
        shape,
        last,
        2 * math.prod(x if is_transposed else shape) * math.prod(weight[1:]),
        lambda image, w, **how: forward(image, w, **ours, **extra, **how),
        [
            lambda dy, image, w, **how: grad_input(dy, w, image.shape, **ours, **how),
            lambda dy, image, w, **how: grad_weights(dy, image, w.shape, **ours, **how),
        ],
        torch=(lambda f, *tensors: getattr(f, f"{name}{rank}d")(*tensors, **theirs))
        if placement.before == placement.after
        else None,
        fixing_weights=None if is_transposed else lambda w: ops.Conv(w, **ours),
        paddle=lambda f, *tensors: getattr(f, paddle_name)(*tensors, **paddle_options),
        onnx=lambda program, *names: program.op(
            "ConvTranspose" if is_transposed else "Conv", *names, **attributes, **extra
        ),
    )


def unfold(
    is_fractal: bool,
    *,
    x: Shape,
    last: bool,
    kernel_sizes: Any,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    data_format: str = "",
) -> Problem:
    """A fractal case's x is the blocked [N, C1, H, W, C0]."""
    sizes = x[2:-1] if is_fractal else x[2:]
    window = window_of(per_axis("kernel_sizes", kernel_sizes, len(sizes)), strides, dilations)
    placement = place(sizes, window, paddings)
    count, rows = math.prod(placement.output), x[1] * window.taps
    options: dict[str, Any] = {
        "kernel": window.kernel,
        "stride": strides,
        "padding": paddings,
        "dilation": dilations,
    }
    if is_fractal:
        return Problem(
            [x],
            fractal_shape(x, window.taps, placement.output),
            False,
            0,
            lambda image, **how: ops.im2col_fractal(image, **options, **how),
            [lambda dy, image, **how: ops.col2im_fractal(dy, sizes, **options, **how)],
            gpu=lambda f, image: f.im2col_fractal(image, **options),
        )
    is_common = len(sizes) == 2 and placement.before == placement.after
    arguments = (
        list(window.kernel),
        list(window.dilations),
        list(placement.before),
        list(window.strides),
    )

    as_torch = (lambda f, image: f.unfold(image, *arguments)) if is_common else None

    # Whatever the image's layout, the columns are those of PyTorch.
    def as_first(image: Any) -> Any:
        return np.moveaxis(image, -1, 1) if last else image

    def as_given(image: Any) -> Any:
        return np.moveaxis(image, 1, -1) if last else image

    return Problem(
        [x],
        (x[0], rows, count),
        last,
        0,
        lambda image, **how: as_given(ops.im2col(as_first(image), **options, **how)),
        [lambda dy, image, **how: as_given(ops.col2im(as_first(dy), sizes, **options, **how))],
        torch=as_torch,
        gpu=as_torch,
        paddle=(
            lambda f, image: f.unfold(image, arguments[0], arguments[3], arguments[2], arguments[1])
        )
        if is_common and not last
        else None,
    )


def channel_shuffle(*, x: Shape, last: bool, groups: int, data_format: str = "") -> Problem:
    def as_onnx(program: Any, image: str) -> Any:
        grouped = program.op(
            "Reshape", image, np.array([x[0], groups, x[1] // groups, -1], np.int64)
        )
        return program.op(
            "Reshape", program.op("Transpose", grouped, perm=(0, 2, 1, 3)), np.array(x, np.int64)
        )

    return Problem(
        [x],
        x,
        last,
        0,
        lambda image, **how: ops.channel_shuffle(image, groups, channels_last=last, **how),
        [lambda dy, image, **how: ops.channel_shuffle_grad(dy, groups, channels_last=last, **how)],
        torch=lambda f, image: f.channel_shuffle(image, groups),
        gpu=lambda f, image: f.channel_shuffle(image, groups),
        paddle=lambda f, image: f.channel_shuffle(image, groups, data_format or "NCHW"),
        onnx=as_onnx,
    )


OPERATORS: dict[str, Callable[..., Problem]] = {
    **{f"interp_{mode}": functools.partial(interp, mode) for mode in _KINDS},
    **dict.fromkeys(
        ("conv1d", "conv2d", "conv3d", "depthwise_conv2d"), functools.partial(conv, False)
    ),
    **dict.fromkeys(
        ("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose"),
        functools.partial(conv, True),
    ),
    "unfold": functools.partial(unfold, False),
    "unfold_fractal": functools.partial(unfold, True),
    "channel_shuffle": channel_shuffle,
}
_FORMATS = ("NCW", "NCL", "NCHW", "NCDHW", "NWC", "NLC", "NHWC", "NDHWC")


def define(case: Case) -> Problem:
    """Return a case's problem, or raise an error that names the field at fault."""
    if case.op not in OPERATORS:
        raise InputError(f"field 'op': expected one of {', '.join(OPERATORS)}, got {case.op!r}")
    definition, fields = OPERATORS[case.op], dict(case.fields)
    fields.pop("mode", None) if fields.get("mode") == case.op.removeprefix("interp_") else None
    parameters = {
        name: p for name, p in inspect.signature(definition).parameters.items() if name != "last"
    }
    for name in sorted(set(fields) - set(parameters)):
        raise InputError(f"field {name!r}: {case.op} takes only {', '.join(parameters)}")
    for name in [
        name for name, p in parameters.items() if p.default is p.empty and name not in fields
    ]:
        raise InputError(f"field {name!r} is missing")
    layout, x = fields.get("data_format", "NCHW"), fields["x"]
    if layout not in _FORMATS:
        raise InputError(
            f"field 'data_format': expected one of {', '.join(_FORMATS)}, got {layout!r}"
        )
    if not 3 <= len(x) <= 5:
        raise InputError(f"field 'x': expected rank 3 to 5, got {list(x)}")
    last = layout.endswith("C") and case.op != "unfold_fractal"
    return definition(**fields | {"x": (x[0], x[-1], *x[1:-1]) if last else x, "last": last})

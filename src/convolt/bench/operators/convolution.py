"""Convolution, plain and transposed, with the fields of Paddle's."""

from __future__ import annotations

import math
from typing import Any

from convolt import geometry, ops
from convolt.bench.problem import Problem
from convolt.precision import FULL
from convolt.runtime import Shape


def conv(
    is_transposed: bool,
    *,
    x: Shape,
    channels_last: bool,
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
    window = geometry.window_of(weight[2:], stride, dilation)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    extra: dict[str, Any] = {}
    if is_transposed:
        extra["output_padding"] = geometry.per_axis("output_padding", output_padding, rank)
        pads = geometry.explicit_or_named(padding, rank)
        placement = geometry.place_transposed(x[2:], window, *pads, **extra)
        channels, suffix = weight[1] * groups, "_transpose"
    else:
        geometry.conv_shape(x, weight, **options)
        placement = geometry.place(x[2:], window, padding)
        channels, suffix = weight[0], ""
    shape = (x[0], channels, *placement.output)
    forward = getattr(ops, f"conv{suffix}")
    grad_input = getattr(ops, f"conv{suffix}_grad_input")
    grad_weights = getattr(ops, f"conv{suffix}_grad_weights")
    ours = options | {"channels_last": channels_last}
    torch_options = options | extra | {"padding": placement.before}
    paddle_options = options | extra | ({"data_format": data_format} if data_format else {})

    def in_torch(f: Any, *tensors: Any) -> Any:
        return getattr(f, f"conv{suffix}{rank}d")(*tensors, **torch_options)

    def in_paddle(f: Any, *tensors: Any) -> Any:
        return getattr(f, f"conv{rank}d{suffix}")(*tensors, **paddle_options)

    def in_onnx(program: Any, *names: str) -> Any:
        kind = "ConvTranspose" if is_transposed else "Conv"
        steps = {"strides": window.strides, "dilations": window.dilations}
        pads = placement.before + placement.after
        return program.op(kind, *names, **steps, pads=pads, group=groups, **extra)

    return Problem(
        inputs=[x, weight],
        output=shape,
        channels_last=channels_last,
        flops=2 * math.prod(x if is_transposed else shape) * math.prod(weight[1:]),
        convolt=lambda image, w, **how: forward(image, w, **ours, **extra, **how),
        gradients=[
            lambda dy, image, w, **how: grad_input(dy, w, image.shape, **ours, **how),
            lambda dy, image, w, **how: grad_weights(dy, image, w.shape, **ours, **how),
        ],
        fixing_weights=None if is_transposed else lambda w: ops.Conv(w, precision=FULL, **ours),
        functional=in_torch if placement.before == placement.after else None,
        offered_by=("torch",),
        paddle=in_paddle,
        onnx=in_onnx,
    )

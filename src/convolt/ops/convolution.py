"""Convolution, transposed convolution and their gradients.

Weights are [outputs, inputs per group, *kernel] in either layout of the data. A transposed
convolution's are [inputs, outputs per group, *kernel].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import (
    Padding,
    PerAxis,
    Placement,
    Window,
    check_filters,
    conv_shape,
    explicit_or_named,
    per_axis,
    place,
    place_transposed,
    transposed_filter_shape,
    whole_number,
    window_of,
)
from convolt.kernels.epilogue.mapped import Formula
from convolt.lower.operators.reduce import reduced
from convolt.ops import conv_plans
from convolt.ops.launch import (
    FLOATS,
    Array,
    ArrayLike,
    Launcher,
    Threads,
    as_array,
    check_types,
    launch,
)
from convolt.ops.layout import as_given, as_image, new_image_like
from convolt.ops.options import plain
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Schedule, Shape, Tensor

_Options = tuple[PerAxis, Padding, PerAxis, int, bool]  # stride, padding, dilation, groups, layout


def conv(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Convolve over 1 to 3 spatial axes. To use the same weights often, see `Conv`."""
    inputs = (x, weights) if bias is None else (x, weights, bias)
    return launch(
        _conv, inputs, ((stride, padding, dilation, groups, channels_last),), out, threads, schedule
    )


class Conv:
    """A convolution with fixed weights, which are copied now and packed once."""

    def __init__(
        self,
        weights: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        channels_last: bool = False,
    ) -> None:
        arrays = [
            np.array(as_array(array), order="C") for array in (weights, bias) if array is not None
        ]
        shape = arrays[0].shape
        stride, padding, dilation, groups = plain((stride, padding, dilation, groups))
        conv_shape(
            [None] * len(shape),
            shape,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
        )
        constants, options = (
            list(map(Tensor.wrap, arrays)),
            (stride, padding, dilation, groups, channels_last),
        )
        self._planner = lambda b, x: _conv(b, x, *constants, options)
        self._launch = Launcher()

    def __call__(
        self,
        x: ArrayLike,
        *,
        out: ArrayLike | None = None,
        threads: Threads = None,
        schedule: Schedule | None = None,
    ) -> Array:
        return self._launch(self._planner, (x,), (), out, threads, schedule)


def conv_transpose(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Apply the adjoint of a convolution. Padding crops the result; output_padding extends it."""
    inputs = (x, weights) if bias is None else (x, weights, bias)
    options = (stride, padding, dilation, groups, channels_last)
    return launch(_conv_transpose, inputs, ((options, output_padding),), out, threads, schedule)


def conv_grad_input(
    dy: ArrayLike,
    weights: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv`'s input, given that of its result."""
    options = (stride, padding, dilation, groups, channels_last)
    return launch(_grad_input, (dy, weights), (input_shape, options), out, threads, schedule)


def conv_grad_weights(
    dy: ArrayLike,
    x: ArrayLike,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv`'s weights."""
    options = (stride, padding, dilation, groups, channels_last)
    return launch(_grad_weights, (dy, x), (weight_shape, options, False), out, threads, schedule)


def conv_grad_bias(
    dy: ArrayLike,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
) -> Array:
    """Return the gradient of the bias of `conv` or `conv_transpose`."""
    return launch(_grad_bias, (dy,), (channels_last,), out, threads)


def conv_transpose_grad_input(
    dy: ArrayLike,
    weights: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv_transpose`'s input. The shapes imply its output_padding."""
    options = (stride, padding, dilation, groups, channels_last)
    return launch(
        _transpose_grad_input, (dy, weights), (input_shape, options), out, threads, schedule
    )


def conv_transpose_grad_weights(
    dy: ArrayLike,
    x: ArrayLike,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv_transpose`'s weights."""
    options = (stride, padding, dilation, groups, channels_last)
    return launch(_grad_weights, (x, dy), (weight_shape, options, True), out, threads, schedule)


def _whole_shapes(*shapes: Shape) -> list[Shape]:
    return [per_axis("a shape", shape, len(shape)) for shape in shapes]


def _geometry(
    input_shape: Shape, weight_shape: Shape, options: _Options, result: Shape | None = None
) -> tuple[Window, Placement]:
    """Check a convolution and, if one is given, the shape of its result."""
    stride, padding, dilation, groups, channels_last = options
    input_shape, weight_shape = _whole_shapes(input_shape, weight_shape)
    found = conv_shape(
        input_shape,
        weight_shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        channels_last=channels_last,
    )
    if min(input_shape) < 0 or result not in (None, found.output):
        raise ShapeError(
            f"an input of {list(input_shape)} gives {list(found.output)}, but the "
            f"gradient is {list(result or ())}"
        )
    window = window_of(weight_shape[2:], stride, dilation)
    return window, place(input_shape[1:-1] if channels_last else input_shape[2:], window, padding)


def _transposed_geometry(
    image: Shape, weight_shape: Shape, options: _Options, extra: PerAxis
) -> tuple[Window, Placement, int]:
    """Check a transposed convolution of [N, C, *spatial]. The last result is its channels."""
    stride, padding, dilation, groups, _ = options
    if not 3 <= len(image) <= 5 or len(weight_shape) != len(image):
        raise ShapeError(
            "x and the weights must share a rank of 3 to 5, got "
            f"{list(image)} and {list(weight_shape)}"
        )
    forward, rank = (
        transposed_filter_shape(weight_shape, whole_number("groups", groups)),
        len(image) - 2,
    )
    check_filters(image[1], forward, groups)
    window = window_of(weight_shape[2:], stride, dilation)
    extras = per_axis("output_padding", extra, rank)
    return (
        window,
        place_transposed(
            image[2:], window, *explicit_or_named(padding, rank), output_padding=extras
        ),
        forward[0],
    )


def _adjoint_geometry(
    small: Shape, large: Shape, weight_shape: Shape, options: _Options
) -> tuple[Window, Placement]:
    """Return the convolution from large to small that a transposed one is the adjoint of."""
    small, weight_shape = _whole_shapes(small, weight_shape)
    window, placement, channels = _transposed_geometry(small, weight_shape, options, 0)
    is_fitting = len(large) == len(small) and large[:2] == (small[0], channels)
    if not is_fitting or any(
        size < least for size, least in zip(large[2:], placement.output, strict=True)
    ):
        raise ShapeError(
            f"dy of {list(large)} is not the result for an input of {list(small)}, channels first"
        )
    return window, placement._replace(output=small[2:])


def _with_bias(b: PlanBuilder, result: Tensor, bias: Sequence[Tensor]) -> Any:
    if not bias:
        return Formula().over(result)
    if bias[0].shape != result.shape[1:2]:
        raise ShapeError(f"the bias must have shape [{result.shape[1]}], got {list(bias[0].shape)}")
    return (
        Formula()
        .then("Add", b.reshape(bias[0], (result.shape[1], *[1] * (result.rank - 2))))
        .over(result)
    )


def _conv(b: PlanBuilder, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    *bias, options = rest
    check_types(x=x, weights=weights, bias=next(iter(bias), None))
    window, placement = _geometry(x.shape, weights.shape, options)
    image = as_image(x, options[-1])
    result = new_image_like(image, (x.shape[0], weights.shape[0], *placement.output), options[-1])
    conv_plans.forward(
        b, image, weights.split_axis(0, options[3]), window, placement, _with_bias(b, result, bias)
    )
    return as_given(result, options[-1])


def _conv_transpose(b: PlanBuilder, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    *bias, (options, extra) = rest
    check_types(x=x, weights=weights, bias=next(iter(bias), None))
    image = as_image(x, options[-1])
    window, placement, channels = _transposed_geometry(image.shape, weights.shape, options, extra)
    result = new_image_like(image, (x.shape[0], channels, *placement.output), options[-1])
    filters = weights.split_axis(0, options[3]).move_axis(1, 2)
    conv_plans.transposed(b, image, filters, window, placement, _with_bias(b, result, bias))
    return as_given(result, options[-1])


def _grad_input(
    b: PlanBuilder, dy: Tensor, weights: Tensor, input_shape: Shape, options: _Options
) -> Tensor:
    check_types(dy=dy, weights=weights)
    window, placement = _geometry(input_shape, weights.shape, options, dy.shape)
    grads = as_image(dy, options[-1])
    result = new_image_like(
        grads, as_image(Tensor.empty(tuple(input_shape)), options[-1]).shape, options[-1]
    )
    filters = weights.split_axis(0, options[3]).move_axis(1, 2)
    conv_plans.transposed(b, grads, filters, window, placement, Formula().over(result))
    return as_given(result, options[-1])


def _transpose_grad_input(
    b: PlanBuilder, dy: Tensor, weights: Tensor, input_shape: Shape, options: _Options
) -> Tensor:
    check_types(dy=dy, weights=weights)
    grads, shape = (
        as_image(dy, options[-1]),
        as_image(Tensor.empty(tuple(input_shape)), options[-1]).shape,
    )
    window, placement = _adjoint_geometry(shape, grads.shape, weights.shape, options)
    result = new_image_like(grads, shape, options[-1])
    conv_plans.forward(
        b, grads, weights.split_axis(0, options[3]), window, placement, Formula().over(result)
    )
    return as_given(result, options[-1])


def _grad_weights(
    b: PlanBuilder,
    small: Tensor,
    large: Tensor,
    weight_shape: Shape,
    options: _Options,
    is_transposed: bool,
) -> Tensor:
    """Small is the result of the plain convolution, or its gradient, and large its input."""
    check_types(
        FLOATS, **({"x": small, "dy": large} if is_transposed else {"dy": small, "x": large})
    )
    grads, image = as_image(small, options[-1]), as_image(large, options[-1])
    if is_transposed:
        window, placement = _adjoint_geometry(grads.shape, image.shape, weight_shape, options)
    else:
        window, placement = _geometry(large.shape, weight_shape, options, small.shape)
    result = Tensor.empty(tuple(weight_shape), small.dtype)
    conv_plans.weight_gradient(b, image, grads, window, placement, result.split_axis(0, options[3]))
    return result


def _grad_bias(b: PlanBuilder, dy: Tensor, channels_last: bool) -> Tensor:
    check_types(dy=dy)
    if dy.rank < 2:
        raise ShapeError(f"dy must have a batch and channels, got shape {list(dy.shape)}")
    grads = as_image(dy, channels_last)
    sums = reduced(b, "sum", Formula().over(grads), [0, *range(2, dy.rank)], Formula())
    return b.copy(b.reshape(sums, grads.shape[1:2]), Tensor.empty(grads.shape[1:2], dy.dtype))

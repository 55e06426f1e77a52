"""Statically quantised operators: each dequantises, computes in floats and quantises again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import onnx_ir as ir

from convolt.errors import ModelError
from convolt.geometry import resolve_axis
from convolt.graph.microsoft.integers import dequantize, quantize
from convolt.graph.microsoft.registry import expansion
from convolt.graph.microsoft.windows import conv, in_layout
from convolt.graph.writer import Omittable, Value, Writer, rank

_Flag = Literal[0, 1]


@expansion("QuantizeLinear")
def quantize_linear(w: Writer, x: Value, scale: Value, zero: Omittable, *, axis: int = 1) -> Value:
    return quantize(w, x, scale, zero, None, axis)


@expansion("DequantizeLinear")
def dequantize_linear(
    w: Writer, x: Value, scale: Value, zero: Omittable, *, axis: int = 1
) -> Value:
    return dequantize(w, x, scale, zero, axis)


@expansion("QLinearAdd", "QLinearMul")
def arithmetic(
    w: Writer,
    left: Value,
    left_scale: Value,
    left_zero: Omittable,
    right: Value,
    right_scale: Value,
    right_zero: Omittable,
    scale: Value,
    zero: Omittable,
) -> Value:
    terms = (
        dequantize(w, left, left_scale, left_zero),
        dequantize(w, right, right_scale, right_zero),
    )
    return quantize(w, w.op(_float_name(w), *terms), scale, zero, left.dtype)


@expansion("QLinearWhere")
def where(
    w: Writer,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    choices = dequantize(w, x, x_scale, x_zero), dequantize(w, y, y_scale, y_zero)
    return quantize(w, w.where(condition, *choices), scale, zero, x.dtype)


@expansion("QLinearConcat")
def concat(w: Writer, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3 or None in triples:
        raise ModelError("each tensor must come with a scale and a zero point")
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    floats = [dequantize(w, x, x_scale, x_zero) for x, x_scale, x_zero in parts]
    if w.opset < 11:
        axis = resolve_axis(axis, rank(triples[0]))
    return quantize(w, w.op("Concat", *floats, axis=axis), scale, zero, None)


@expansion("QGemm")
def gemm(
    w: Writer,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    addend: Omittable,
    scale: Omittable,
    zero: Omittable,
    *,
    alpha: float = 1.0,
    transA: _Flag = 0,
    transB: _Flag = 0,
) -> Value:
    result = w.gemm(
        dequantize(w, left, left_scale, left_zero),
        dequantize(w, right, right_scale, right_zero, axis=1 - transB),
        _bias(w, addend, left_scale, right_scale),
        alpha=alpha,
        beta=alpha,  # the addend joins the integer sums before they are scaled
        transA=transA,
        transB=transB,
    )
    return result if scale is None else quantize(w, result, scale, zero, left.dtype)


@expansion("QLinearConv", forwards_to=conv)
def linear_conv(
    w: Writer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    filters: Value,
    filter_scale: Value,
    filter_zero: Value,
    scale: Value,
    zero: Value,
    bias: Omittable,
    *,
    channels_last: _Flag = 0,
    **window: Any,
) -> Value:
    weights = dequantize(w, filters, filter_scale, filter_zero, axis=0)
    bias = _bias(w, bias, x_scale, filter_scale)

    def layer(image: Value) -> Value:
        result = conv(w, dequantize(w, image, x_scale, x_zero), weights, bias, **window)
        return quantize(w, result, scale, zero, x.dtype)

    return in_layout(w, x, channels_last, layer)


def _of_one_input(op_type: str) -> Callable[[Callable[..., Value]], None]:
    """Register a function of floats, which have the shape of the node's first input."""

    def register(function: Callable[..., Value]) -> None:
        @expansion(op_type, forwards_to=function)
        def write(
            w: Writer,
            x: Value,
            x_scale: Value,
            x_zero: Omittable,
            scale: Value,
            zero: Omittable,
            **options: Any,
        ) -> Value:
            floats = dequantize(w, x, x_scale, x_zero)
            floats.shape = x.shape
            return quantize(w, function(w, floats, **options), scale, zero, x.dtype)

    return register


@_of_one_input("QLinearSigmoid")
def sigmoid(w: Writer, x: Value) -> Value:
    return w.op("Sigmoid", x)


@_of_one_input("QLinearLeakyRelu")
def leaky_relu(w: Writer, x: Value, *, alpha: float = 0.01) -> Value:
    return w.op("LeakyRelu", x, alpha=alpha)


@_of_one_input("QLinearReduceMean")
def reduce_mean(w: Writer, x: Value, *, axes: Sequence[int], keepdims: _Flag) -> Value:
    return w.reduce("ReduceMean", x, axes, keepdims)


@_of_one_input("QLinearGlobalAveragePool")
def global_average_pool(w: Writer, x: Value, *, channels_last: _Flag = 0) -> Value:
    return in_layout(w, x, channels_last, lambda image: w.op("GlobalAveragePool", image))


@_of_one_input("QLinearAveragePool")
def average_pool(
    w: Writer,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str | None = None,
    ceil_mode: _Flag = 0,
    channels_last: _Flag = 0,
    count_include_pad: _Flag = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    window = {"kernel_shape": kernel_shape, "strides": strides, "auto_pad": auto_pad, "pads": pads}

    def layer(image: Value) -> Value:
        options = window | _since_opset_10(w, ceil_mode=ceil_mode or None)
        return w.op("AveragePool", image, count_include_pad=count_include_pad, **options)

    return in_layout(w, x, channels_last, layer)


@expansion("NhwcMaxPool")
def max_pool(
    w: Writer,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str | None = None,
    ceil_mode: _Flag = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    window = {"kernel_shape": kernel_shape, "strides": strides, "auto_pad": auto_pad, "pads": pads}
    gaps = dilations if set(dilations) - {1} else None
    options = window | _since_opset_10(w, ceil_mode=ceil_mode or None, dilations=gaps)

    def layer(image: Value) -> Value:
        if w.opset >= 12:
            return w.op("MaxPool", image, **options)
        floats = w.op("Cast", image, to=ir.DataType.FLOAT)  # MaxPool takes no bytes yet
        return w.op("Cast", w.op("MaxPool", floats, **options), to=x.dtype)

    return in_layout(w, x, 1, layer)


@_of_one_input("QLinearSoftmax")
def softmax(w: Writer, x: Value, *, opset: int, axis: int = -1) -> Value:
    """Before opset 13, Softmax spans all axes from its own. The node's opset decides."""
    if x.shape is not None:
        axis = resolve_axis(axis, rank(x))
    if (opset < 13) == (w.opset < 13) or axis == len(x.shape or ()) - 1:
        return w.op("Softmax", x, axis=axis)
    axes = range(axis, 0 if axis < 0 else rank(x)) if opset < 13 else [axis]
    powers = w.op("Exp", w.op("Sub", x, w.reduce("ReduceMax", x, axes)))
    return w.op("Div", powers, w.reduce("ReduceSum", powers, axes))


def _since_opset_10(w: Writer, **options: Any) -> dict[str, Any]:
    for name, option in options.items():
        if option is not None and w.opset < 10:
            raise ModelError(f"{name} needs opset 10 or later, but the model has {w.opset}")
    return options


def _float_name(w: Writer) -> str:
    return w.node.op_type.removeprefix("QLinear")


def _bias(w: Writer, bias: Omittable, x_scale: Value, weight_scale: Value) -> Omittable:
    scale = w.op("Mul", x_scale, weight_scale)
    return bias and w.op("Mul", w.op("Cast", bias, to=ir.DataType.FLOAT), scale)

"""The arithmetic of quantisation, written with float32 operators."""

from __future__ import annotations

import onnx_ir as ir

from convolt.codegen import ROUNDER
from convolt.graph.exactness import make_exact
from convolt.graph.writer import Omittable, Value, Writer, rank

_FLOAT, _UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


def along(w: Writer, parameter: Value, like: Value, axis: int) -> Value:
    """Return a scale or zero point as floats that broadcast along an axis of like."""
    floats = w.op("Cast", parameter, to=_FLOAT)
    if rank(parameter) != 1:
        return floats
    if parameter.shape == ir.Shape([1]):
        return w.op("Reshape", floats, [])
    trailing = -1 - axis if axis < 0 else rank(like) - 1 - axis
    return w.op("Reshape", floats, [-1] + [1] * trailing)


def centred(w: Writer, x: Value, zero: Omittable, axis: int) -> Value:
    floats = w.op("Cast", x, to=_FLOAT)
    return floats if zero is None else w.op("Sub", floats, along(w, zero, x, axis))


def dequantized(w: Writer, x: Value, scale: Value, zero: Omittable, axis: int) -> Value:
    return w.op("Mul", centred(w, x, zero, axis), along(w, scale, x, axis))


def integers(w: Writer, sums: Value) -> Value:
    make_exact(sums)
    return w.op("Cast", sums, to=ir.DataType.INT32, is_integral=True)


def quantized(w: Writer, x: Value, scale: Value, zero: Omittable, dtype: ir.DataType) -> Value:
    """Scale and zero are floats that broadcast."""
    steps = w.plus(_rounded(w, w.op("Div", x, scale)), zero)
    low, high = float(dtype.min), float(dtype.max)
    if w.opset < 8:  # Min and Max do not broadcast yet
        clamped = w.clip(steps, low, high)
    else:
        clamped = w.op("Min", w.op("Max", steps, w.number(low, _FLOAT)), w.number(high, _FLOAT))
    return w.op("Cast", clamped, to=dtype, is_integral=True)


def quantized_dynamically(w: Writer, x: Value) -> list[Value]:
    """Return uint8 values that span the range of x, with their scale and zero point."""
    low = w.op("Min", w.op("ReduceMin", x, keepdims=0), 0.0)
    spread = w.op("Sub", w.op("Max", w.op("ReduceMax", x, keepdims=0), 0.0), low)
    scale = w.where(w.op("Greater", spread, 0.0), w.op("Div", spread, 255.0), 1.0)
    zero = _rounded(w, w.op("Div", w.op("Neg", low), scale))
    point = w.op("Cast", zero, to=_UINT8, is_integral=True)
    scale.shape = point.shape = ir.Shape([])  # along() may ask before they are inferred
    return [quantized(w, x, scale, zero, _UINT8), scale, point]


def integer_product(
    w: Writer, left: Value, right: Value, left_zero: Omittable, right_zero: Omittable
) -> Value:
    factors = centred(w, left, left_zero, -2), centred(w, right, right_zero, -1)
    return integers(w, w.op("MatMul", *factors))


def _rounded(w: Writer, x: Value) -> Value:
    rounder = w.number(ROUNDER, _FLOAT)  # opset 10 has no Round
    return w.op("Sub", w.op("Add", x, rounder), rounder)

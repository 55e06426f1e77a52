"""ONNX's quantising operators where the opset has them, and else their arithmetic in floats.

The standard operators are what engines with integer kernels look for.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from convolt.graph import quantization
from convolt.graph.writer import Omittable, Value, Writer

_FLOAT, _UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8
_OLDEST_TYPES = (None, _FLOAT, _UINT8, ir.DataType.INT8, ir.DataType.INT32)


def dequantize(
    w: Writer, x: Value, scale: Value, zero: Omittable, axis: int | None = None
) -> Value:
    """Without an axis, there is one scale."""
    axis = None if _is_single(scale) else axis
    if _is_standard(w, axis, x, scale):
        return w.op("DequantizeLinear", x, scale, zero, axis=axis)
    floats = quantization.dequantized(w, x, scale, zero, -1 if axis is None else axis)
    return w.op("Cast", floats, to=scale.dtype or _FLOAT)


def quantize(
    w: Writer,
    x: Value,
    scale: Value,
    zero: Omittable,
    dtype: ir.DataType | None,
    axis: int | None = None,
) -> Value:
    """The result has the zero point's type, or else dtype."""
    dtype = (zero and zero.dtype) or dtype or _UINT8
    axis = None if _is_single(scale) else axis
    if zero is None and dtype != _UINT8:
        zero = w.number(0, dtype)
    if _is_standard(w, axis, scale, zero):
        return w.op("QuantizeLinear", x, scale, zero, axis=axis)
    axis = -1 if axis is None else axis
    parameters = (
        quantization.along(w, scale, x, axis),
        zero and quantization.along(w, zero, x, axis),
    )
    return quantization.quantized(w, w.op("Cast", x, to=_FLOAT), *parameters, dtype)


def quantize_dynamically(w: Writer, x: Value) -> Sequence[Value]:
    if w.opset < 11:
        return quantization.quantized_dynamically(w, x)
    return w.ops("DynamicQuantizeLinear", 3, x)


def integer_product(
    w: Writer, left: Value, right: Value, left_zero: Omittable, right_zero: Omittable
) -> Value:
    if w.opset < 10:
        return quantization.integer_product(w, left, right, left_zero, right_zero)
    return w.op("MatMulInteger", left, right, left_zero, right_zero)


def _is_single(scale: Value) -> bool:
    return scale.shape is not None and all(size == 1 for size in scale.shape)


def _is_standard(w: Writer, axis: int | None, *values: Omittable) -> bool:
    if any(value is not None and value.dtype not in _OLDEST_TYPES for value in values):
        return w.opset >= 21
    return w.opset >= (10 if axis is None else 13)

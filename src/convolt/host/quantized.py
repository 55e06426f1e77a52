"""Quantisation, and products of quantised tensors, whose sums are exact."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import resolve_axis
from convolt.host.arrays import Array, DType, along, check_broadcast, expect_shape
from convolt.host.casting import converted, is_integer, numpy_type
from convolt.host.conv import conv, conv_transpose
from convolt.host.matmul import matmul
from convolt.host.registry import host_operator

_BYTE = np.dtype(np.uint8)


@host_operator("QuantizeLinear")
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = np.dtype(np.uint8) if zero is None else zero.dtype
    kind = numpy_type(precision) if precision else np.float32
    steps = x.astype(kind) / _spread("y_scale", scale.astype(kind), x, axis, block_size)
    shift = None if zero is None else _spread("y_zero_point", zero, x, axis, block_size)
    dtype = numpy_type(output_dtype) if output_dtype else dtype
    return _stored(steps, shift, dtype, saturate=bool(saturate))


@host_operator("DequantizeLinear")
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    result_type: DType | None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,  # decides the result's type
) -> Array:
    steps = x.astype(np.int64 if x.dtype == np.int32 else np.float32)
    if zero is not None:
        steps = steps - _spread("x_zero_point", zero.astype(steps.dtype), x, axis, block_size)
    factors = _spread("x_scale", scale.astype(np.float32), x, axis, block_size)
    return (steps.astype(np.float32, copy=False) * factors).astype(result_type or np.float32)


@host_operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    low, high = (extreme.reduce(x, None, initial=0) for extreme in (np.fmin, np.fmax))
    scale = np.asarray((high - low) / 255 if high > low else 1, np.float32)
    zero = _stored(-low / scale, None, np.dtype(np.uint8))
    return _stored(x / scale, zero, zero.dtype), scale, zero


@host_operator("MatMulInteger")
def integer_matmul(
    x: Array, y: Array, x_zero: Array | None = None, y_zero: Array | None = None
) -> Array:
    sums = matmul(_centred(x, x_zero, -2), _centred(y, y_zero, -1))
    return sums.astype(np.int64).astype(np.int32)


@host_operator("QLinearMatMul")
def linear_matmul(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    y: Array,
    y_scale: Array,
    y_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    product = matmul(
        _centred(x, x_zero, -2) * _per_line(x_scale, x, -2),
        _centred(y, y_zero, -1) * _per_line(y_scale, y, -1),
    )
    steps = product / _per_line(scale, product, -2)
    return _stored(steps, _per_line(zero, product, -2), zero.dtype)


@host_operator("ConvInteger", grows=True, forwards_to=conv)
def integer_conv(
    x: Array,
    filters: Array,
    x_zero: Array | None = None,
    filter_zero: Array | None = None,
    **attributes: Any,
) -> Array:
    sums = conv(_centred(x, x_zero, 1), _centred(filters, filter_zero, 0), **attributes)
    return sums.astype(np.int64).astype(np.int32)


@host_operator("QLinearConv", grows=True, forwards_to=conv)
def linear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    filters: Array,
    filter_scale: Array,
    filter_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    sums = conv(_centred(x, x_zero, 1), _centred(filters, filter_zero, 0), bias, **attributes)
    factors = _per_line(x_scale, sums, 1) * _per_line(filter_scale, sums, 1)
    return _stored(sums * factors / _per_line(scale, sums, 1), _per_line(zero, sums, 1), zero.dtype)


@host_operator("ConvTransposeInteger", grows=True, forwards_to=conv_transpose)
def integer_conv_transpose(
    x: Array, filters: Array, x_zero: Array, filter_zero: Array, **attributes: Any
) -> Array:
    sums = conv_transpose(_centred(x, x_zero, 1), _centred(filters, filter_zero, 1), **attributes)
    return sums.astype(np.int64).astype(np.int32)


# The form that rewrites give to quantisers, whose parameters are floats that broadcast.
host_operator("Quantize")(lambda x, scale, zero: _stored(x / scale, zero, _BYTE))
host_operator("Requantize")(
    lambda x, factor, zero: _stored(x.astype(np.float64) * factor, zero, _BYTE)
)
host_operator("Dequantize")(lambda x, scale, zero: (x.astype(np.float32) - zero) * scale)
host_operator("MulAdd")(lambda x, factor, addend: x.astype(np.float64) * factor + addend)
host_operator("LookUp")(lambda x, table: table[x])


@host_operator("FlipSign")
def flip_sign(x: Array, *, to: int) -> Array:
    return (x.astype(np.int32) + 128).astype(numpy_type(to))


def _spread(name: str, parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Make a scale or zero point broadcast to x. There is one in all, per line or per block."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = resolve_axis(axis, x.ndim)
    size = x.shape[axis]
    if block_size < 0:
        raise ShapeError(f"block_size must not be negative, got {block_size}")
    if not block_size:
        expect_shape(name, parameter, [size])
        return along(parameter, axis, x.ndim)
    expect_shape(name, parameter, (*x.shape[:axis], -(-size // block_size), *x.shape[axis + 1 :]))
    return parameter.take(np.arange(size) // block_size, axis)


def _per_line(parameter: Array, x: Array, axis: int) -> Array:
    """A stack of matrices may also have its parameters in a shape that broadcasts."""
    if parameter.ndim > 1 and parameter.size > 1:
        check_broadcast(parameter, x)
        return parameter.astype(np.float64)
    return _spread("a scale or zero point", parameter, x, axis).astype(np.float64)


def _centred(x: Array, zero: Array | None, axis: int) -> Array:
    """Float64 holds the sums exactly, and has fast products."""
    return x.astype(np.float64) - (0 if zero is None else _per_line(zero, x, axis))


def _stored(steps: Array, zero: Array | None, dtype: DType, *, saturate: bool = True) -> Array:
    steps = np.asarray(steps, np.float64)
    steps = np.rint(steps) if is_integer(dtype) else steps
    if zero is not None and zero.astype(np.float64).any():  # adding 0 would lose the sign of -0
        steps = steps + zero.astype(np.float64)
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        # NaN becomes the lowest value, as in ONNX Runtime.
        return np.asarray(np.fmin(np.fmax(steps, limits.min), limits.max)).astype(dtype)
    return converted(np.asarray(steps), dtype, saturate=saturate)

"""The LLVM types that stand for NumPy's."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from llvmlite import ir

DType = np.dtype[Any]

BOOL, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "float16", "float32", "float64"))
UINT8, INT8, INT16, INT32, INT64 = map(np.dtype, ("uint8", "int8", "int16", "int32", "int64"))

BIT, I16, I32, I64 = map(ir.IntType, (1, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
_FLOATS = {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}


@functools.cache
def element_type(dtype: DType) -> ir.Type:
    """Return the type that stores one element. Half floats are bits until they are cast."""
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


@functools.cache
def vector_of(dtype: DType, lanes: int) -> ir.VectorType:
    """Return the type of a vector in registers. Types and constants keep their text: share them."""
    return ir.VectorType(BIT if dtype == BOOL else element_type(dtype), lanes)


@functools.cache
def zeros_of(dtype: DType, lanes: int) -> ir.Value:
    return vector_of(dtype, lanes)(None)


@functools.lru_cache(maxsize=1024)
def lane_numbers(numbers: tuple[int, ...], dtype: DType = INT32) -> ir.Value:
    """Return a constant vector of integers, such as the picks of a shuffle."""
    return vector_of(dtype, len(numbers))(numbers)


def type_suffix(kind: ir.Type) -> str:
    """Return a type as the names of overloaded intrinsics spell it."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return str(kind.intrinsic_name)

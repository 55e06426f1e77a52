"""Conversions between element types."""

from __future__ import annotations

from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx_ir as ir

from convolt.errors import InputError, ShapeError
from convolt.host.arrays import Array, DType
from convolt.host.registry import host_operator

_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_SPELLINGS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def numpy_type(code: int) -> DType:
    """Return the type that has this number in ONNX."""
    return ir.DataType(code).numpy()


def is_integer(dtype: DType) -> bool:
    """Unlike a dtype's kind, this knows the integers of 2 and 4 bits."""
    return dtype.name.startswith(("int", "uint"))


@host_operator("Cast")
def cast(
    x: Array, *, to: int, saturate: int = 1, round_mode: Literal["up", "down", "nearest"] = "up"
) -> Array:
    dtype = numpy_type(to)
    if dtype == x.dtype:
        return x
    if x.dtype.kind == "O":
        x = _parsed(x, dtype)
    elif x.dtype.type.__module__ != "numpy":  # ml_dtypes converts only to and from NumPy's types
        x = x.astype(np.int8 if is_integer(x.dtype) else np.float32)
    if dtype.kind == "O":
        return np.array([_spelled(number) for number in x.ravel().tolist()], dtype).reshape(x.shape)
    if dtype == _POWER_OF_TWO:
        return _as_power_of_two(x, round_mode, saturate=bool(saturate))
    if x.dtype.kind == "f" and is_integer(dtype) and dtype.kind not in "iu":
        # Only to these does ONNX Runtime round, with halves away from zero. Out of range the
        # specification defines nothing, but ONNX's own tests saturate, as floats do here.
        x = np.trunc(x + np.copysign(0.5, x, dtype=np.float64)).astype(np.float32)
    return converted(x, dtype, saturate=bool(saturate))


def converted(x: Array, dtype: DType, *, saturate: bool) -> Array:
    """Convert numbers. Saturation concerns only the floats of 8 bits."""
    if saturate and dtype.name.startswith("float8"):
        largest = np.float32(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = np.clip(x, -largest, largest)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _truncated(x, dtype)
    return x.astype(dtype)


def _truncated(x: Array, dtype: DType) -> Array:
    """Follow `Vec.cast`. Out of range, NumPy's result would depend on the CPU."""
    wide = "int32" if np.can_cast(dtype, np.int32) else "int64"
    x, lowest = x.astype(np.promote_types(x.dtype, np.float32), copy=False), np.iinfo(wide).min
    if dtype == np.uint64:  # its upper half wraps back
        x = np.where((x >= 2.0**63) & (x < 2.0**64), x - 2.0**64, x)
    return np.where(np.abs(x) < -float(lowest), x, lowest).astype(wide).astype(dtype, copy=False)


@host_operator("BitCast")
def bit_cast(x: Array, *, to: int, input_type: DType | None) -> Array:
    x, dtype = x.astype(input_type or x.dtype, copy=False), numpy_type(to)
    if dtype.itemsize != x.itemsize:
        raise ShapeError(f"{x.dtype} and {dtype} differ in width")
    return x.view(dtype)


def _as_power_of_two(x: Array, rounding: str, *, saturate: bool) -> Array:
    size = np.abs(x, dtype=np.float64)
    fraction, exponent = np.frexp(np.clip(size, 2.0**-127, 2.0**127))
    is_raised = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[rounding]
    is_number = ~np.isnan(size) if saturate else (size >= 2.0**-127) & (size <= 2.0**127)
    return np.where(is_number, exponent + 126 + is_raised, 255).astype(np.uint8).view(_POWER_OF_TWO)


def _parsed(x: Array, dtype: DType) -> Array:
    def number(text: str) -> Any:
        try:
            if not is_integer(dtype):
                return float(text)
            # Going through a float would lose the last digits of a long integer.
            return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
        except (ValueError, OverflowError):
            raise InputError(f"{text!r} is not a number of type {dtype}") from None

    if is_integer(dtype):
        return np.array(list(map(number, x.flat)), np.uint64).view(np.int64).reshape(x.shape)
    return np.array(list(map(number, x.flat)), np.float64).reshape(x.shape)


def _spelled(number: float) -> str:
    """Write a number as ONNX Runtime does."""
    text = f"{number:.8g}" if isinstance(number, float) else str(int(number))
    return _SPELLINGS.get(text, text)

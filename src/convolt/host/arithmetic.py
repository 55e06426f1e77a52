"""Element-wise arithmetic, comparisons and logic. Integers are exact, and wrap around."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from convolt.errors import InputError
from convolt.host.arrays import Array, DType, check_broadcast, finite_range
from convolt.host.registry import host_operator

_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
_COMBINING: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Sum": np.add,
    "Xor": np.logical_xor,
}


def _apply(function: Callable[[Array], Array], x: Array) -> Array:
    return function(x)


def _combine(function: Callable[[Array, Array], Array], *operands: Array) -> Array:
    check_broadcast(*operands)
    return functools.reduce(function, operands)


for _name, _unary in _UNARY.items():
    host_operator(_name)(functools.partial(_apply, _unary))
for _name, _binary in _COMBINING.items():
    host_operator(_name)(functools.partial(_combine, _binary))


@host_operator("Mean")
def mean(*operands: Array) -> Array:
    return _combine(np.add, *operands) / len(operands)


@host_operator("Div")
def divide(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return _combine(np.divide, x, y)
    if x.size and y.size and x.min() >= 0 and y.min() > 0:
        return _combine(np.floor_divide, x, y)
    # Integers truncate, where NumPy would floor.
    return (x - modulo(x, y, fmod=1)) // y


@host_operator("Mod")
def modulo(x: Array, y: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    if x.dtype.kind != "f" and x.size and not y.all():
        raise InputError("an integer is divided by 0")
    return _combine(np.fmod if fmod else np.mod, x, y)


@host_operator("Pow")
def power(x: Array, y: Array) -> Array:
    check_broadcast(x, y)
    if x.dtype.kind != "f" and y.dtype.kind == "f" and np.array_equal(y, y.astype(np.int64)):
        y = y.astype(np.int64)  # which keeps long results exact
    if "f" in (x.dtype.kind, y.dtype.kind):
        return np.power(x, y).astype(x.dtype, copy=False)
    # Unsigned products wrap to the same bits, and NumPy refuses no exponent for them.
    exact = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    return np.where((y < 0) & (np.abs(x) != 1), 0, exact)


@host_operator("BitShift")
def bit_shift(x: Array, y: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return _combine(np.left_shift if direction == "LEFT" else np.right_shift, x, y)


@host_operator("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    check_broadcast(condition, x, y)
    return np.where(condition, x, y)


@host_operator("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@host_operator("Clip", since=11)
def clip(
    x: Array, low: Array | None = None, high: Array | None = None, *, input_type: DType | None
) -> Array:
    lowest, highest = finite_range(input_type or x.dtype)
    x = _combine(np.maximum, x, np.array(lowest, x.dtype) if low is None else low)
    return _combine(np.minimum, x, np.array(highest, x.dtype) if high is None else high)


@host_operator("Clip", before=11)
def clip_by_attributes(x: Array, *, min: float, max: float) -> Array:  # noqa: A002
    return np.minimum(np.maximum(x, min), max)

"""The element-wise functions. Their names, arguments and keywords are those of ONNX."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convolt.codegen import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    ROUNDER,
    UINT8,
    Pointer,
    Vec,
    elementary,
    trigonometry,
)

Emit = Callable[..., Vec]


class Function(NamedTuple):
    emit: Emit
    """Takes vectors. Its keywords are compile-time constants."""
    is_generic: bool
    """Whether it is right in any type that ONNX allows, and not just to float32's accuracy."""


FUNCTIONS: dict[str, Function] = {}


def function(name: str, *, is_generic: bool = False) -> Callable[[Emit], Emit]:
    def register(emit: Emit) -> Emit:
        FUNCTIONS[name] = Function(emit, is_generic)
        return emit

    return register


generic = functools.partial(function, is_generic=True)

generic("Add")(lambda x, y: x + y)
generic("Sub")(lambda x, y: x - y)
generic("Mul")(lambda x, y: x * y)
generic("Div")(lambda x, y: x / y)
generic("Neg")(lambda x: -x)
generic("Abs")(lambda x: abs(x))
generic("Reciprocal")(lambda x: 1 / x)
generic("Sqrt")(lambda x: x.intrinsic("sqrt"))
generic("Floor")(lambda x: x.intrinsic("floor"))
generic("Ceil")(lambda x: x.intrinsic("ceil"))
generic("Round")(lambda x: x.intrinsic("roundeven"))
generic("Sign")(lambda x: (x > 0).select(1, (x < 0).select(-1, x)))
generic("Max")(lambda *values: functools.reduce(Vec.maximum, values))
generic("Min")(lambda *values: functools.reduce(Vec.minimum, values))
generic("Sum")(lambda *values: functools.reduce(operator.add, values))
generic("Mean")(lambda *values: functools.reduce(operator.add, values) / len(values))
function("Exp")(elementary.exp)
function("Log")(elementary.log)
function("Log1p")(elementary.log1p)
function("Erf")(elementary.erf)
function("Tanh")(elementary.tanh)
function("Sigmoid")(elementary.sigmoid)
generic("Relu")(lambda x: x.at_least(0))
generic("PRelu")(lambda x, slope: (x < 0).select(x * slope, x))
generic("Softsign")(lambda x: x / (1 + abs(x)))
function("Mish")(lambda x: x * elementary.tanh(softplus(x)))

# Rare in vision models, so these call the C library lane by lane.
for _name in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1"):
    generic(_name)(functools.partial(Vec.from_library, name=_name.lower()))


def _circular(name: str, x: Vec) -> Vec:
    of_singles: Emit = getattr(trigonometry, name)
    return of_singles(x) if x.dtype == FLOAT32 else x.from_library(name)


for _name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"):
    generic(_name)(functools.partial(_circular, _name.lower()))

generic("Equal")(lambda x, y: x.equals(y))
generic("Less")(lambda x, y: x < y)
generic("LessOrEqual")(lambda x, y: x <= y)
generic("Greater")(lambda x, y: x > y)
generic("GreaterOrEqual")(lambda x, y: x >= y)
generic("IsNaN")(lambda x: x.is_nan())
generic("Where")(lambda condition, x, y: condition.select(x, y))
for _prefix in ("", "Bitwise"):
    generic(f"{_prefix}Not")(lambda x: ~x)
    generic(f"{_prefix}And")(lambda x, y: x & y)
    generic(f"{_prefix}Or")(lambda x, y: x | y)
    generic(f"{_prefix}Xor")(lambda x, y: x ^ y)

# Not operators of ONNX, but parts of them.
generic("MulAdd")(lambda x, factor, addend: x.fma(factor, addend))
function("AddMul")(lambda x, addend, factor: addend.fma(factor, x))
function("Replace")(lambda x, condition, y: condition.select(y, x))
generic("HideLater")(lambda x, row, column: x + (column > row).select(x.like(-math.inf), 0.0))
function("IndexOf")(lambda x, best, index: (x.equals(best) | x.is_nan()).select(index, math.inf))
function("Finite")(lambda x: (abs(x) < math.inf).select(x, 0.0))
function("DivOrZero")(lambda x, y: y.equals(0).select(0.0, x / y))
function("ExpUnlessZero")(lambda x: x.equals(0).select(0.0, elementary.exp(x)))
function("ToByte")(
    lambda x: (x + 0.5).at_least(0).at_most(255).cast(np.dtype("u1"), is_in_range=True)
)
generic("Square")(lambda x: x * x)
generic("Cube")(lambda x: x * x * x)
generic("Dequantize")(lambda x, scale, zero: (x.cast(FLOAT32) - zero) * scale)
generic("Quantize")(lambda x, scale, zero: _saturated(x / scale + ROUNDER, zero))
generic("Requantize")(lambda x, factor, zero: _saturated(x.fma(factor, ROUNDER), zero))
generic("FlipSign")(lambda x, *, to: (x ^ -128).reinterpreted(np.dtype(to)))
generic("Recentre")(lambda total, zero, offset: total * (offset - zero.cast(INT32)))


@generic("LookUp")
def look_up(x: Vec, table: Pointer) -> Vec:
    return table.look_up(x)


def _saturated(rounded: Vec, zero: Vec) -> Vec:
    """Turn steps plus `ROUNDER` into unsigned bytes. NaN becomes 0."""
    lowest = ROUNDER - zero
    steps = (rounded > lowest).select(rounded, lowest).reinterpreted(INT32)
    return (
        (steps - lowest.reinterpreted(INT32)).reinterpreted(np.dtype("u4")).at_most(255).cast(UINT8)
    )


@function("Affine")
def affine(x: Vec, *, alpha: float, beta: float) -> Vec:
    return x.fma(alpha, beta)


@function("ScaledTanh")
def scaled_tanh(x: Vec, *, alpha: float, beta: float) -> Vec:
    return elementary.tanh(x * beta) * alpha


@generic("Cast")
def cast(x: Vec, *, to: str) -> Vec:
    """To is NumPy's name for the type. Half floats are rounded, and then carried on as float32."""
    result = x.cast(np.dtype(to))
    return result.cast(FLOAT32) if result.dtype == FLOAT16 else result


@generic("Mod")
def remainder(x: Vec, y: Vec, *, fmod: int = 0) -> Vec:
    """It has the sign of y or, with fmod, of x. Float32 needs fmod, and float64 has none."""
    if x.is_float:
        rest, size = abs(x).cast(FLOAT64), abs(y).cast(FLOAT64)
        # Long division. With so few bits in each quotient, every step is exact.
        for shift in range(252, -1, -28):
            divisor = size * 2.0**shift
            rest -= (rest / divisor).intrinsic("floor") * divisor
        is_kept = abs(x) < abs(y)
        return is_kept.select(x, rest.cast(x.dtype).intrinsic("copysign", x))
    rest = x - x / y * y
    return rest if fmod else (~rest.equals(0) & ((rest ^ y) < 0)).select(rest + y, rest)


@generic("Clip")
def clip(
    x: Vec,
    low: Vec | None = None,
    high: Vec | None = None,
    *,
    min: float | None = None,  # noqa: A002 (attributes before opset 11)
    max: float | None = None,  # noqa: A002
) -> Vec:
    for limit, clamp in (
        (low, Vec.at_least),
        (min, Vec.at_least),
        (high, Vec.at_most),
        (max, Vec.at_most),
    ):
        if limit is not None:
            x = clamp(x, limit)
    return x


@function("HardSigmoid")
def hard_sigmoid(x: Vec, *, alpha: float = 0.2, beta: float = 0.5) -> Vec:
    return x.fma(alpha, beta).at_least(0).at_most(1)


@function("HardSwish")
def hard_swish(x: Vec) -> Vec:
    # In this order LLVM keeps both clamps as they are, and does not multiply before it selects.
    return x * x.fma(1 / 6, 0.5).at_most(1).at_least(0)


@function("Swish")
def swish(x: Vec, *, alpha: float = 1.0) -> Vec:
    return x / (1 + elementary.quick_exp2(x * (-alpha * math.log2(math.e))))


@generic("LeakyRelu")
def leaky_relu(x: Vec, *, alpha: float = 0.01) -> Vec:
    return (x < 0).select(x * alpha, x)


@generic("ThresholdedRelu")
def thresholded_relu(x: Vec, *, alpha: float = 1.0) -> Vec:
    return (x > alpha).select(x, 0.0)


@function("Shrink")
def shrink(x: Vec, *, bias: float = 0.0, lambd: float = 0.5) -> Vec:
    return (x < -lambd).select(x + bias, (x > lambd).select(x - bias, 0.0))


@generic("IsInf")
def is_inf(x: Vec, *, detect_negative: int = 1, detect_positive: int = 1) -> Vec:
    is_negative = x.equals(-math.inf) & bool(detect_negative)
    return is_negative | (x.equals(math.inf) & bool(detect_positive))


@function("Elu")
def elu(x: Vec, *, alpha: float = 1.0) -> Vec:
    return (x < 0).select((elementary.exp(x) - 1) * alpha, x)


@function("Selu")
def selu(x: Vec, *, alpha: float = 1.67326319217681884, gamma: float = 1.05070102214813232) -> Vec:
    return elu(x, alpha=alpha) * gamma


@function("Celu")
def celu(x: Vec, *, alpha: float = 1.0) -> Vec:
    return x.at_least(0) + ((elementary.exp(x / alpha) - 1) * alpha).at_most(0)


@function("Softplus")
def softplus(x: Vec) -> Vec:
    return x.at_least(0) + elementary.log1p(elementary.exp(-abs(x)))


@function("Gelu")
def gelu(x: Vec, *, approximate: str = "none") -> Vec:
    if approximate == "tanh":
        inner = (x * x).fma(0.044715, 1.0) * x * math.sqrt(2 / math.pi)
        return x * elementary.sigmoid(inner + inner)
    return x * elementary.normal_cdf(x)


@function("RoughGelu")
def rough_gelu(x: Vec, *, approximate: str = "none") -> Vec:
    if approximate == "tanh":
        slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
        return x / (1 + elementary.rough_exp2((x * x).fma(0.044715 * slope, slope) * x))
    return x * elementary.rough_normal_cdf(x)


@function("RoughSwish")
def rough_swish(x: Vec, *, alpha: float = 1.0) -> Vec:
    return x / (1 + elementary.rough_exp2(x * (-alpha * math.log2(math.e))))


@function("Pow")
def power(x: Vec, y: Vec) -> Vec:
    return _signed_power(elementary.power(abs(x), y), x, y)


@function("QuickPow")
def quick_power(x: Vec, y: Vec) -> Vec:
    """Pow to within a few roundings, for a result that only scales another."""
    return _signed_power(elementary.exp(y * elementary.log(abs(x))), x, y)


def _signed_power(size: Vec, x: Vec, y: Vec) -> Vec:
    """Return x ** y, given abs(x) ** y."""
    is_whole = y.intrinsic("floor").equals(y)
    is_odd = abs(y - 2 * (y * 0.5).intrinsic("floor")).equals(1)
    size = (abs(x).equals(1) | y.equals(0)).select(1.0, size)
    signed = is_odd.select(size.intrinsic("copysign", x), size)
    return ((x < 0) & (x > -math.inf)).select(is_whole.select(signed, math.nan), signed)

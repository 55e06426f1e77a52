"""Elementary functions on vectors, to float32 accuracy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from convolt.codegen.types import FLOAT64
from convolt.codegen.vectors import Vec

# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_REST_RANGE = (-0.35, 0.35)
_RATIO_RANGE = (0, 0.03)  # of the squared ratio from which a logarithm is found
_POWER_RANGE = 160  # powers of two, beyond which a float32 is zero or infinite
_ERF_IS_ONE = 4.0
# A minimax fit of log(erfc(x)) / x up to there, weighted by its effect on erf.
_LOG_ERFC_SLOPE = (
    -1.12837921,
    -0.636616497,
    -0.102814412,
    0.0193217205,
    -0.000205722122,
    -0.00125174237,
    0.000380999176,
    -4.07077305e-05,
)
# A minimax fit of 2 ** x from 0 to 1.
_EXP2 = (1.0, 0.693032207, 0.241379098, 0.0520337549, 0.0135549071)
# A minimax fit of log2(1 - normal_cdf(x)), weighted by its effect on GELU. At the end it is -127.
_NORMAL_TAIL_IS_ZERO = 12.99
_LOG2_NORMAL_TAIL = (
    -1.0,
    -1.15112184,
    -0.459041521,
    -0.0530276584,
    0.00782349973,
    -0.000689340102,
    2.38614799e-05,
)
# The same two, to within 9e-5 and 1.4e-4.
_ROUGH_EXP2 = (1.0, 0.69511711, 0.22764354, 0.07706838)
_ROUGH_LOG2_NORMAL_TAIL = (-1.0, -1.14541628, -0.48129272, -0.0299836956)


def exp(x: Vec) -> Vec:
    # These bounds give a zero and an infinite scale; results below 2e-38 are zero.
    # Doubling the polynomial and halving the scale keeps 2 ** 128 representable.
    scale, rest = _reduced(x.at_least(-87.5).at_most(89.0), halved=True)
    return _approximate(_doubled_exp_slope, rest, _REST_RANGE, 4).fma(rest, 2.0) * scale


def _negative_expm1(x: Vec) -> Vec:
    """Return 1 - exp(x) for x in [-87, 0], without cancellation."""
    scale, rest = _reduced(x)
    return (_approximate(_exp_slope, rest, _REST_RANGE, 5) * rest).fma(-scale, 1 - scale)


def _reduced(x: Vec, *, halved: bool = False) -> tuple[Vec, Vec]:
    """Split exp(x) into a power of two and exp(rest), for a small rest."""
    bias = x.exponent_bias - halved
    biased = x.fma(math.log2(math.e), bias)  # which rounds to a whole number
    twos = biased - bias
    return biased.as_exponent(), twos.fma(-_LN2_LOW, twos.fma(-_LN2_HIGH, x))


def log(x: Vec) -> Vec:
    twos, mantissa = _split(x)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = twos.fma(math.log(2), ratio * _approximate(_log_slope, ratio * ratio, _RATIO_RANGE, 3))
    return _with_special_logs(x, result)


def power(x: Vec, y: Vec) -> Vec:
    """Return x ** y for x >= 0, rounded from float64, so that what can be exact is."""
    twos, mantissa = _split(x)
    twos = _with_special_logs(x, twos).cast(FLOAT64)
    wide = ((x > 0) & (x < math.inf)).select(mantissa, 1.0).cast(FLOAT64)
    ratio = (wide - 1) / (wide + 1)
    slope = polynomial(fit(_log2_slope, _RATIO_RANGE, 4), ratio * ratio)
    exponent = ratio.fma(slope, twos) * y.cast(FLOAT64)
    rough = exponent.cast(x.dtype)
    whole = rough.at_least(-_POWER_RANGE).at_most(_POWER_RANGE).intrinsic("roundeven")
    fraction = polynomial(fit(math.exp2, (-0.5, 0.5), 7), exponent - whole.cast(FLOAT64)).cast(
        x.dtype
    )
    # In two halves, each scale is a normal number.
    half = (whole * 0.5).intrinsic("floor")
    result = fraction * half.power_of_two() * (whole - half).power_of_two()
    return (rough > _POWER_RANGE).select(math.inf, (rough < -_POWER_RANGE).select(0.0, result))


def _split(x: Vec) -> tuple[Vec, Vec]:
    """Split x into 2 ** twos times a mantissa between sqrt(1/2) and sqrt(2)."""
    mantissa = x * (1 - x.exponent()).power_of_two() * 0.5
    is_large = mantissa > math.sqrt(2)
    return x.exponent() + is_large.cast(x.dtype), mantissa * is_large.select(x.like(0.5), 1.0)


def _with_special_logs(x: Vec, ordinary: Vec) -> Vec:
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(ordinary, special)


def log1p(x: Vec) -> Vec:
    rounded = 1 + x
    lost = (abs(x) < 1).select((x - (rounded - 1)) / rounded, 0.0)
    return log(rounded) + lost


def sigmoid(x: Vec) -> Vec:
    scale, rest = _reduced((-x).at_least(-87.5).at_most(88.7))
    return 1 / _approximate(_exp_slope, rest, _REST_RANGE, 4).fma(rest, 1.0).fma(scale, 1.0)


def quick_exp2(x: Vec) -> Vec:
    """Return 2 ** x to within 4e-6 of itself, which is enough for a gate."""
    return x.exp2(lambda fraction: polynomial(_EXP2, fraction))


def rough_exp2(x: Vec) -> Vec:
    """Return 2 ** x to within 9e-5 of itself."""
    return x.exp2(lambda fraction: polynomial(_ROUGH_EXP2, fraction))


def decay(x: Vec) -> Vec:
    """Return exp(x) for x <= 0, to within 3e-7 of 1. Minus infinity gives 0."""
    return _exp2(x * math.log2(math.e))


def _exp2(x: Vec) -> Vec:
    return x.exp2(lambda fraction: _approximate(math.exp2, fraction, (0, 1), 5))


def normal_cdf(x: Vec) -> Vec:
    """Return the standard normal distribution function, to within 3e-7."""
    twos = polynomial(_LOG2_NORMAL_TAIL, abs(x).at_most(_NORMAL_TAIL_IS_ZERO))
    tail = _exp2(twos)
    return (x < 0).select(tail, 1 - tail)


def rough_normal_cdf(x: Vec) -> Vec:
    """Return the same to within 2e-4, in two thirds of the steps."""
    tail = rough_exp2(polynomial(_ROUGH_LOG2_NORMAL_TAIL, abs(x)))
    return (x < 0).select(tail, 1 - tail)


def tanh(x: Vec) -> Vec:
    gap = _negative_expm1((-2 * abs(x)).at_least(-87))
    return (gap / (2 - gap)).intrinsic("copysign", x)


def erf(x: Vec) -> Vec:
    size = abs(x).at_most(_ERF_IS_ONE)
    return _negative_expm1(size * polynomial(_LOG_ERFC_SLOPE, size)).intrinsic("copysign", x)


def _exp_slope(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def _doubled_exp_slope(x: float) -> float:
    return 2 * _exp_slope(x)


def _log_slope(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def _log2_slope(square: float) -> float:
    return _log_slope(square) / math.log(2)


def _approximate(
    function: Callable[[float], float], x: Vec, interval: tuple[float, float], degree: int
) -> Vec:
    """Evaluate the polynomial that interpolates function at the interval's Chebyshev points."""
    return polynomial([float(np.float32(c)) for c in fit(function, interval, degree)], x)


def polynomial(coefficients: Sequence[float], x: Vec) -> Vec:
    *lower, highest = coefficients
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.fma(x, coefficient)
    return total


@functools.cache
def fit(
    function: Callable[[float], float], interval: tuple[float, float], degree: int
) -> list[float]:
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, domain=list(interval))
    return [float(value) for value in fitted.convert(kind=Polynomial).coef]

"""Elementary functions on vectors, to float32 accuracy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from convolt.codegen.vectors import Vec

# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SMALL = 0.5  # below this, tanh and erf would lose digits to cancellation
_ERF_IS_ONE = 4.0


def exp(x: Vec) -> Vec:
    # These bounds give a zero and an infinite scale; results below 2e-38 are zero.
    x = x.at_least(-87.5).at_most(89.0)
    twos = (x * math.log2(math.e)).intrinsic("roundeven")
    rest = twos.fma(-_LN2_LOW, twos.fma(-_LN2_HIGH, x))
    # Doubling the polynomial and halving the scale keeps 2 ** 128 representable.
    doubled = _approximate(_doubled_exp_slope, rest, (-0.35, 0.35), 4).fma(rest, 2.0)
    return doubled * (twos - 1).power_of_two()


def log(x: Vec) -> Vec:
    # Split x into 2 ** twos times a mantissa between sqrt(1/2) and sqrt(2).
    mantissa = x * (1 - x.exponent()).power_of_two() * 0.5
    is_large = mantissa > math.sqrt(2)
    twos = x.exponent() + is_large.select(1.0, 0.0)
    mantissa *= is_large.select(0.5, 1.0)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = twos.fma(math.log(2), ratio * _approximate(_log_slope, ratio * ratio, (0, 0.03), 3))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Vec) -> Vec:
    rounded = 1 + x
    lost = (abs(x) < 1).select((x - (rounded - 1)) / rounded, 0.0)
    return log(rounded) + lost


def sigmoid(x: Vec) -> Vec:
    return 1 / (1 + exp(-x))


def tanh(x: Vec) -> Vec:
    near_zero = x * _approximate(_tanh_slope, x * x, (0, _SMALL**2), 4)
    return (abs(x) < _SMALL).select(near_zero, 1 - 2 / (exp(x + x) + 1))


def erf(x: Vec) -> Vec:
    near_zero = x * _approximate(_erf_slope, x * x, (0, _SMALL**2), 3)
    size = abs(x).at_most(_ERF_IS_ONE)
    far = 1 - exp(_approximate(_log_erfc, size, (_SMALL, _ERF_IS_ONE), 8))
    return (size < _SMALL).select(near_zero, far.intrinsic("copysign", x))


def _doubled_exp_slope(x: float) -> float:
    return 2 * math.expm1(x) / x if x else 2.0


def _log_slope(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def _tanh_slope(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def _erf_slope(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(x: float) -> float:
    return math.log(math.erfc(x))


def _approximate(
    function: Callable[[float], float], x: Vec, interval: tuple[float, float], degree: int
) -> Vec:
    """Evaluate the polynomial that interpolates function at the interval's Chebyshev points."""
    *lower, highest = _coefficients(function, interval, degree)
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.fma(x, coefficient)
    return total


@functools.cache
def _coefficients(
    function: Callable[[float], float], interval: tuple[float, float], degree: int
) -> list[float]:
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, domain=list(interval))
    return [float(np.float32(value)) for value in fitted.convert(kind=Polynomial).coef]

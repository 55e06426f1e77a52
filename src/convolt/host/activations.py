"""Activation functions. NaN passes through, as it does in the kernels."""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from convolt.host.arrays import Array, check_broadcast
from convolt.host.registry import host_operator

_ERF_STEPS = 64  # per unit
_ERF_REACH = 6  # beyond it, erf is 1 in float64
_ERF_TERMS = 8


@host_operator("Relu")
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@host_operator("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


@host_operator("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    check_broadcast(x, slope)
    return np.where(x < 0, x * slope, x)


@host_operator("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@host_operator("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    is_whole = x.dtype.kind != "f" and bias % 1 == 0
    shift = np.array(int(bias)).astype(x.dtype) if is_whole else bias
    return np.where(x < -lambd, x + shift, np.where(x > lambd, x - shift, 0))


@host_operator("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, np.expm1(x) * alpha, x)


@host_operator("Selu")
def selu(
    x: Array, *, alpha: float = 1.67326319217681884, gamma: float = 1.05070102214813232
) -> Array:
    return elu(x, alpha=alpha) * gamma


@host_operator("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return relu(x) + np.minimum(np.expm1(x / alpha) * alpha, 0)


@host_operator("Sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@host_operator("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(x * alpha + beta, 0, 1)


@host_operator("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(x * alpha)


@host_operator("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@host_operator("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@host_operator("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@host_operator("Mish")
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@host_operator("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    if approximate == "tanh":
        return x * sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))
    return x * ((erf(x.astype(np.float64) * math.sqrt(0.5)) + 1) / 2).astype(x.dtype)


@host_operator("Erf")
def erf(x: Array) -> Array:
    """NumPy has no erf, so this sums Taylor's series about the nearest point of a table."""
    size = np.minimum(np.abs(x, dtype=np.float64), _ERF_REACH)
    nearest = np.rint(np.nan_to_num(size) * _ERF_STEPS).astype(np.intp)
    offset, total = size - nearest / _ERF_STEPS, np.zeros(x.shape)
    for coefficients in _erf_series()[::-1]:
        total = total * offset + coefficients[nearest]
    return np.copysign(total, x).astype(x.dtype)


@functools.cache
def _erf_series() -> list[Array]:
    """Return each term's coefficient at each point. They follow from f'' = -2 x f'."""
    points = np.arange(_ERF_REACH * _ERF_STEPS + 1) / _ERF_STEPS
    terms = [np.array([math.erf(x) for x in points]), np.exp(-(points**2)) * 2 / math.sqrt(math.pi)]
    for n in range(_ERF_TERMS - 2):
        terms.append(-2 * ((n + 1) * points * terms[-1] + n * terms[-2]) / ((n + 1) * (n + 2)))
    return terms

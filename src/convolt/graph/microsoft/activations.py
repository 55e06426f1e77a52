"""The Gelu family, spelled as exporters do, so that `detect_activation` finds it."""

from __future__ import annotations

import math

from convolt.graph.microsoft.registry import expansion
from convolt.graph.writer import Omittable, Value, Writer

# Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7. The highest power is first.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_NO_TAIL = 20.0  # beyond it the tail is 0, and an infinity times that would be NaN


@expansion("Gelu")
def gelu(w: Writer, x: Value) -> Value:
    if w.opset < 9:
        return _gelu_without_erf(w, x)
    return _gated(w, x, w.op("Erf", w.op("Mul", x, math.sqrt(0.5))))


@expansion("BiasGelu")
def bias_gelu(w: Writer, x: Value, bias: Value) -> Value:
    return gelu(w, w.op("Add", x, bias))


@expansion("FastGelu")
def fast_gelu(w: Writer, x: Value, bias: Omittable) -> Value:
    x = w.plus(x, bias)
    if w.opset >= 20:
        return w.op("Gelu", x, approximate="tanh")
    slope = math.sqrt(2 / math.pi)
    factor = w.op("Add", w.op("Mul", w.op("Mul", x, x), 0.044715 * slope), slope)
    return _gated(w, x, w.op("Tanh", w.op("Mul", x, factor)))


@expansion("QuickGelu")
def quick_gelu(w: Writer, x: Value, *, alpha: float = 1.702) -> Value:
    return w.op("Mul", x, w.op("Sigmoid", x if alpha == 1 else w.op("Mul", x, alpha)))


def _gated(w: Writer, x: Value, gate: Value) -> Value:
    """Scale x by a gate that runs from -1 to 1."""
    return w.op("Mul", x, w.op("Mul", w.op("Add", gate, 1.0), 0.5))


def _gelu_without_erf(w: Writer, x: Value) -> Value:
    """Return Relu(x) - |x| * erfc(|x| / sqrt(2)) / 2."""
    size = w.clip(w.op("Abs", x), 0, _NO_TAIL)
    t = w.op("Reciprocal", w.op("Add", w.op("Mul", size, _ERFC_SLOPE * math.sqrt(0.5)), 1.0))
    series = w.op("Mul", t, _ERFC_TERMS[0] / 2)
    for term in _ERFC_TERMS[1:]:
        series = w.op("Mul", w.op("Add", series, term / 2), t)
    bell = w.op("Exp", w.op("Mul", w.op("Mul", size, size), -0.5))
    return w.op("Sub", w.op("Relu", x), w.op("Mul", size, w.op("Mul", series, bell)))

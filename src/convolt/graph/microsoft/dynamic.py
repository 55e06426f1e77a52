"""Operators with quantised weights, whose inputs are quantised as they come."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from convolt.graph.microsoft.integers import dequantize, integer_product, quantize_dynamically
from convolt.graph.microsoft.registry import expansion
from convolt.graph.writer import Omittable, Value, Writer

_FLOAT = ir.DataType.FLOAT


@expansion("MatMulIntegerToFloat")
def scaled_product(
    w: Writer,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Omittable,
    right_zero: Omittable,
    bias: Omittable,
) -> Value:
    # The sums would overflow float16.
    sums = w.op("Cast", integer_product(w, left, right, left_zero, right_zero), to=_FLOAT)
    scale = w.op("Mul", *(w.op("Cast", x, to=_FLOAT) for x in (left_scale, right_scale)))
    return w.plus(w.op("Cast", w.op("Mul", sums, scale), to=w.floats), bias)


@expansion("DynamicQuantizeMatMul")
def dynamic_product(
    w: Writer, left: Value, right: Value, right_scale: Value, right_zero: Omittable, bias: Omittable
) -> Value:
    steps, scale, zero = quantize_dynamically(w, left)
    return scaled_product(w, steps, right, scale, right_scale, zero, right_zero, bias)


@expansion("DynamicQuantizeLSTM")
def dynamic_lstm(
    w: Writer,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Omittable,
    lengths: Omittable,
    state: Omittable,
    cell: Omittable,
    peepholes: Omittable,
    weight_scale: Value,
    weight_zero: Value,
    recurrence_scale: Value,
    recurrence_zero: Value,
    *,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    clip: float | None = None,
    input_forget: int = 0,
) -> Sequence[Value]:
    """The state stays in floats. ONNX Runtime rounds it at each step, which LSTM cannot say."""
    steps, scale, zero = quantize_dynamically(w, x)
    return w.ops(
        "LSTM",
        3,
        dequantize(w, steps, scale, zero),
        _gate_weights(w, weights, weight_scale, weight_zero),
        _gate_weights(w, recurrence, recurrence_scale, recurrence_zero),
        *(bias, lengths, state, cell, peepholes),
        hidden_size=hidden_size,
        direction=direction,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        input_forget=input_forget,
    )


def _gate_weights(w: Writer, weights: Value, scale: Value, zero: Value) -> Value:
    """These come transposed, with a scale for each direction or for each of its columns."""
    scale, zero = (w.op("Reshape", w.op("Cast", x, to=_FLOAT), [0, 1, -1]) for x in (scale, zero))
    floats = w.op("Mul", w.op("Sub", w.op("Cast", weights, to=_FLOAT), zero), scale)
    return w.op("Transpose", floats, perm=[0, 2, 1])

"""Convolutions and matrix products, with the neighbours that ONNX Runtime merged into them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from convolt.errors import ModelError
from convolt.graph.microsoft.activations import quick_gelu
from convolt.graph.microsoft.registry import expansion
from convolt.graph.microsoft.windows import conv
from convolt.graph.writer import Omittable, Value, Writer, rank

_PARAMETERS = {
    **dict.fromkeys(("", "Relu", "Sigmoid", "Silu", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "HardSwish": (),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}


@expansion("FusedConv", forwards_to=conv)
def fused_conv(
    w: Writer,
    x: Value,
    filters: Value,
    bias: Omittable,
    residual: Omittable,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    names = _parameter_names(activation)
    if len(activation_params) < len(names):
        raise ModelError(
            f"{activation} needs {len(names)} activation_params, got {len(activation_params)}"
        )
    result = w.plus(conv(w, x, filters, bias, **window), residual)
    return _activated(w, result, activation, dict(zip(names, activation_params, strict=False)))


@expansion("FusedGemm")
def fused_gemm(
    w: Writer,
    left: Value,
    right: Value,
    addend: Omittable,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    offered = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {}
    for name in _parameter_names(activation):
        if (number := offered.get(name)) is None:
            raise ModelError(f"{activation} needs the attribute 'activation_{name}'")
        parameters[name] = number
    result = w.gemm(left, right, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(w, result, activation, parameters)


@expansion("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    w: Writer,
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 0,
    transBatchA: Literal[0, 1] = 0,
    transBatchB: Literal[0, 1] = 0,
) -> Value:
    factors = _transposed(w, left, transA, transBatchA), _transposed(w, right, transB, transBatchB)
    product = w.op("MatMul", *factors)
    return product if alpha == 1 else w.op("Mul", product, alpha)


def _transposed(w: Writer, x: Value, swaps_last: int, has_rows_first: int) -> Value:
    if not swaps_last and not has_rows_first:
        return x
    if x.shape is None and not has_rows_first and w.opset >= 12:
        return w.op("Einsum", x, equation="...ij->...ji")
    order = list(range(rank(x)))
    if len(order) < 2:
        return x
    if has_rows_first:
        order = [*order[1:-1], 0, order[-1]]
    if swaps_last:
        order[-2:] = order[-1], order[-2]
    return w.op("Transpose", x, perm=order)


def _parameter_names(activation: str) -> Sequence[str]:
    if activation not in _PARAMETERS:
        raise ModelError(f"the activation {activation!r} is not supported")
    return _PARAMETERS[activation]


def _activated(w: Writer, x: Value, activation: str, parameters: dict[str, float]) -> Value:
    match activation:
        case "":
            return x
        case "Clip":
            return w.clip(x, parameters["min"], parameters["max"])
        case "Silu":
            return quick_gelu(w, x, alpha=1.0)
        case "HardSwish" if w.opset < 14:
            return w.op("Mul", x, w.op("HardSigmoid", x, alpha=1 / 6))
        case "ThresholdedRelu" if w.opset < 10:
            return w.where(w.op("Greater", x, parameters["alpha"]), x, 0.0)
        case "ScaledTanh" | "ParametricSoftplus":
            curve = "Tanh" if activation == "ScaledTanh" else "Softplus"
            return w.op("Mul", w.op(curve, w.op("Mul", x, parameters["beta"])), parameters["alpha"])
    return w.op(activation, x, **parameters)

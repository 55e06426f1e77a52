"""Let a convolution or matrix product multiply the bytes that its factors were made from."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.evaluation import HostNode
from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, is_op
from convolt.graph.rules import Declined, Replace, Verdict, new_constant
from convolt.graph.steps import PRODUCTS, Dequantized, floats, is_packed_weight
from convolt.graph.writer import Value, Writer

_LARGEST_SUM = 2**31 - 1
_LARGEST_TERM = 255 * 255


def multiply_integers(node: ir.Node, facts: Facts) -> Verdict:
    """Needs one scale for the input, and constant weights with one in all or one per filter.

    Sums that could overflow int32 are left in floats, where they cannot.
    """
    weights = Dequantized.of(node.inputs[1]) if is_op(node, *PRODUCTS) else None
    if weights is None or (steps := constant(weights.steps)) is None or steps.itemsize > 1:
        return None
    if (x := Dequantized.activation(node.inputs[0])) is None:
        return Declined("its input is not bytes with one constant scale")
    options, is_matrix = attributes(node), node.op_type in ("Gemm", "MatMul")
    if not steps.size or not (steps.ndim == 2 if is_matrix else 3 <= steps.ndim <= 5):
        return Declined(f"its weights have shape {list(steps.shape)}")
    if options.get("transA") or options.get("alpha", 1) != 1 or options.get("beta", 1) != 1:
        return Declined("it transposes or scales its input")
    axis = 0 if node.op_type == "Conv" or options.get("transB") else 1
    scale, zero = (_along(parameter, steps, axis) for parameter in weights.grid)
    if scale is None or zero is None:
        return Declined("its weights' scales are not one per filter")
    room = _LARGEST_SUM - steps.size // steps.shape[axis] * _LARGEST_TERM
    if room < 0:
        return Declined("its sums could overflow 32 bits")

    w, scale = Writer(node, facts.opsets[""]), scale * x.grid.scale
    zeros = new_constant(x.grid.zero.astype(np.uint8)), new_constant(zero.astype(steps.dtype))
    if is_matrix:
        matrix = new_constant(steps.T) if options.get("transB") else weights.steps
        sums = w.op("MatMulInteger", x.steps, matrix, *zeros)
    elif node.op_type == "Conv":
        sums = w.op("ConvInteger", x.steps, weights.steps, *zeros, **options)
    else:
        column = zero.reshape(-1, *[1] * (steps.ndim - 2)).astype(steps.dtype)
        sums = w.own(
            "ConvTransposeInteger",
            x.steps,
            weights.steps,
            zeros[0],
            new_constant(column),
            **options,
        )
        scale = np.tile(scale, options.get("group", 1)) if scale.ndim else scale
    return _finished(w, sums, scale, (*node.inputs, None)[2], [-1] + [1] * (steps.ndim - 2), room)


def dequantize_weights(node: ir.Node, facts: Facts) -> Verdict:
    """Give a product that stays in floats its constant weights as floats."""
    inputs = list(node.inputs) if is_op(node, *PRODUCTS) else []
    for position, value in enumerate(inputs):
        if (source := value and value.producer()) and is_packed_weight(source):
            host = HostNode(source, facts.opsets)
            inputs[position] = new_constant(*host(list(map(constant, host.inputs))))
    if inputs == list(node.inputs) or not inputs:
        return None
    return Replace.by(ir.node(node.op_type, inputs, dict(node.attributes)))


def _finished(
    w: Writer,
    sums: Value,
    scale: NDArray[np.float64],
    bias: Value | None,
    column: list[int],
    room: int,
) -> Replace:
    """Scale the sums and add the bias, in integers if it has their scale."""
    is_matrix, whole = len(column) == 1, Dequantized.of(bias)
    steps = whole and constant(whole.steps)
    if whole and steps is not None:
        steps = steps - whole.grid.zero
        is_alike = whole.grid.scale.shape in ((), scale.shape) or not scale.ndim
        if (
            is_alike
            and np.allclose(whole.grid.scale, scale, 1e-6, 0)
            and abs(steps).max(initial=0) <= room
        ):
            addend = steps.astype(np.int32)
            sums, bias = (
                w.op("Add", sums, new_constant(addend if is_matrix else addend.reshape(column))),
                None,
            )
        else:
            bias = floats(steps * whole.grid.scale)
    result = w.own("Dequantize", sums, floats(scale.reshape(column) if scale.ndim else scale), 0.0)
    if bias is not None and not is_matrix:
        bias = w.op("Reshape", bias, column)
    return w.replacement([w.plus(result, bias)])


def _along(
    parameter: NDArray[np.float64], steps: NDArray[Any], axis: int
) -> NDArray[np.float64] | None:
    """Return one number, or a vector along the axis, if the parameter is either."""
    if (parameter == parameter.flat[0]).all():
        return np.asarray(parameter.flat[0])
    shape = (1,) * (steps.ndim - parameter.ndim) + parameter.shape
    return parameter.ravel() if shape[axis] == parameter.size == steps.shape[axis] else None

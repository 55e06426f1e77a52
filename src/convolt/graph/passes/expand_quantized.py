"""Spell quantised operators with float ones, so that they run on the float kernels.

The rounding and clamping stay, and fuse into epilogues.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, is_op
from convolt.graph.quantization import (
    along,
    centred,
    dequantized,
    integer_product,
    integers,
    quantized,
    quantized_dynamically,
)
from convolt.graph.rules import Declined, Verdict
from convolt.graph.writer import Omittable, UnknownRankError, Value, Writer

_FLOAT, _UINT8, _INT32 = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT32
_SUPPORTED = {_FLOAT, _UINT8, _INT32, ir.DataType.INT8, ir.DataType.INT16, ir.DataType.UINT16}


def expand_quantized(node: ir.Node, facts: Facts) -> Verdict:
    """Expand operators on 8- and 16-bit integers, with one scale per tensor or per axis."""
    if not is_op(node, *_EXPANSIONS):
        return None
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if any(value.dtype not in _SUPPORTED for value in values):
        return Declined("only float32 and integers of 8, 16 or 32 bits are expanded")
    if attributes(node).get("block_size"):
        return Declined("it has a scale per block")
    writer = Writer(node, facts.opsets[""])
    try:
        return writer.replacement(_EXPANSIONS[node.op_type](writer, *node.inputs))
    except UnknownRankError:
        writer.abandon()
        return Declined("it may have a scale per axis, and a rank is unknown")


def _result(
    w: Writer, x: Value, scale: Value, zero: Omittable, like: Value, axis: int
) -> list[Value]:
    """Quantise x as the node's output, with parameters along an axis of like."""
    parameters = along(w, scale, like, axis), zero and along(w, zero, like, axis)
    return [quantized(w, x, *parameters, w.node.outputs[0].dtype or _UINT8)]


def _dequantize(w: Writer, x: Value, scale: Value, zero: Omittable = None) -> list[Value]:
    return [dequantized(w, x, scale, zero, attributes(w.node).get("axis", 1))]


def _quantize(w: Writer, x: Value, scale: Value, zero: Omittable = None) -> list[Value]:
    axis = attributes(w.node).get("axis", 1)
    return _result(w, w.op("Cast", x, to=_FLOAT), scale, zero, x, axis)


def _linear_conv(w: Writer, *inputs: Value) -> list[Value]:
    x, x_scale, x_zero, filters, filter_scale, filter_zero, scale, zero, *bias = inputs
    factors = [
        dequantized(w, x, x_scale, x_zero, 1),
        dequantized(w, filters, filter_scale, filter_zero, 0),
    ]
    factors += [
        w.op("Mul", w.op("Cast", b, to=_FLOAT), w.op("Mul", x_scale, filter_scale)) for b in bias
    ]
    return _result(w, w.op("Conv", *factors, **attributes(w.node)), scale, zero, x, 1)


def _linear_matmul(w: Writer, *inputs: Value) -> list[Value]:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs
    factors = (
        dequantized(w, left, left_scale, left_zero, -2),
        dequantized(w, right, right_scale, right_zero, -1),
    )
    return _result(w, w.op("MatMul", *factors), scale, zero, left, -2)


def _integer_conv(
    w: Writer, x: Value, filters: Value, x_zero: Omittable = None, filter_zero: Omittable = None
) -> list[Value]:
    factors = centred(w, x, x_zero, 1), centred(w, filters, filter_zero, 0)
    return [integers(w, w.op("Conv", *factors, **attributes(w.node)))]


def _integer_matmul(
    w: Writer, left: Value, right: Value, left_zero: Omittable = None, right_zero: Omittable = None
) -> list[Value]:
    return [integer_product(w, left, right, left_zero, right_zero)]


_EXPANSIONS: dict[str, Callable[..., list[Value]]] = {
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
    "DynamicQuantizeLinear": quantized_dynamically,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
    "ConvInteger": _integer_conv,
    "MatMulInteger": _integer_matmul,
}

"""Spell quantised operators with float ones, so that they run on the float kernels.

The rounding and clamping stay, and fuse into epilogues.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from convolt.graph.exactness import make_exact
from convolt.graph.infer import Facts
from convolt.graph.nodes import INTEGRAL, attributes, is_op
from convolt.graph.rules import Declined, Replace, Verdict, new_constant

_FLOAT, _UINT8, _INT32 = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT32
_SUPPORTED = {_FLOAT, _UINT8, _INT32, ir.DataType.INT8, ir.DataType.INT16, ir.DataType.UINT16}
# Adding this and taking it away rounds to even. Opset 10 has no Round.
_ROUNDER = 1.5 * 2**23

_Optional = ir.Value | None


def expand_quantized(node: ir.Node, facts: Facts) -> Verdict:
    """Expand operators on 8- and 16-bit integers, with one scale per tensor or per axis."""
    if not is_op(node, *_EXPANSIONS):
        return None
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if any(value.dtype not in _SUPPORTED for value in values):
        return Declined("only float32 and integers of 8, 16 or 32 bits are expanded")
    if attributes(node).get("block_size"):
        return Declined("it has a scale per block")
    writer = _Writer(node)
    try:
        return Replace(_EXPANSIONS[node.op_type](writer, *node.inputs), writer.nodes)
    except _UnknownRankError:
        for abandoned in writer.nodes:
            abandoned.resize_inputs(0)
        return Declined("it may have a scale per axis, and a rank is unknown")


class _UnknownRankError(Exception):
    pass


class _Writer:
    """Collects the nodes that stand for one quantised node."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.nodes: list[ir.Node] = []

    def op(
        self, op_type: str, *inputs: ir.Value | float, is_integral: bool = False, **options: Any
    ) -> ir.Value:
        values = [
            x if isinstance(x, ir.Value) else new_constant(np.array(x, np.float32)) for x in inputs
        ]
        notes = {INTEGRAL: "yes"} if is_integral else None
        self.nodes.append(ir.node(op_type, values, options, metadata_props=notes))
        return self.nodes[-1].outputs[0]

    def along(self, parameter: ir.Value, like: ir.Value, axis: int) -> ir.Value:
        """Return a scale or zero point as floats that broadcast along an axis of like."""
        floats = self.op("Cast", parameter, to=_FLOAT)
        if parameter.shape is None:
            raise _UnknownRankError
        if len(parameter.shape) != 1:
            return floats
        if parameter.shape == ir.Shape([1]):
            return self.op("Reshape", floats, new_constant(np.zeros(0, np.int64)))
        if axis >= 0 and like.shape is None:
            raise _UnknownRankError
        trailing = -1 - axis if axis < 0 else len(like.shape or ()) - 1 - axis
        return self.op("Reshape", floats, new_constant(np.array([-1] + [1] * trailing, np.int64)))

    def centred(self, x: ir.Value, zero: _Optional, axis: int) -> ir.Value:
        floats = self.op("Cast", x, to=_FLOAT)
        return floats if zero is None else self.op("Sub", floats, self.along(zero, x, axis))

    def dequantized(self, x: ir.Value, scale: ir.Value, zero: _Optional, axis: int) -> ir.Value:
        return self.op("Mul", self.centred(x, zero, axis), self.along(scale, x, axis))

    def integers(self, sums: ir.Value) -> ir.Value:
        make_exact(sums)
        return self.op("Cast", sums, to=_INT32, is_integral=True)

    def rounded(self, x: ir.Value) -> ir.Value:
        return self.op("Sub", self.op("Add", x, _ROUNDER), _ROUNDER)

    def quantized(self, x: ir.Value, scale: ir.Value, zero: _Optional) -> ir.Value:
        """Return the node's first output. Scale and zero are floats that broadcast."""
        dtype = self.node.outputs[0].dtype or _UINT8
        steps = self.rounded(self.op("Div", x, scale))
        steps = steps if zero is None else self.op("Add", steps, zero)
        clamped = self.op("Min", self.op("Max", steps, float(dtype.min)), float(dtype.max))
        return self.op("Cast", clamped, to=dtype, is_integral=True)


def _dequantize(w: _Writer, x: ir.Value, scale: ir.Value, zero: _Optional = None) -> list[ir.Value]:
    return [w.dequantized(x, scale, zero, attributes(w.node).get("axis", 1))]


def _quantize(w: _Writer, x: ir.Value, scale: ir.Value, zero: _Optional = None) -> list[ir.Value]:
    axis = attributes(w.node).get("axis", 1)
    return [
        w.quantized(
            w.op("Cast", x, to=_FLOAT), w.along(scale, x, axis), zero and w.along(zero, x, axis)
        )
    ]


def _quantize_dynamically(w: _Writer, x: ir.Value) -> list[ir.Value]:
    low = w.op("Min", w.op("ReduceMin", x, keepdims=0), 0.0)
    spread = w.op("Sub", w.op("Max", w.op("ReduceMax", x, keepdims=0), 0.0), low)
    scale = w.op("Where", w.op("Greater", spread, 0.0), w.op("Div", spread, 255.0), 1.0)
    zero = w.rounded(w.op("Div", w.op("Neg", low), scale))
    return [w.quantized(x, scale, zero), scale, w.op("Cast", zero, to=_UINT8, is_integral=True)]


def _linear_conv(w: _Writer, *inputs: ir.Value) -> list[ir.Value]:
    x, x_scale, x_zero, filters, filter_scale, filter_zero, scale, zero, *bias = inputs
    factors = [
        w.dequantized(x, x_scale, x_zero, 1),
        w.dequantized(filters, filter_scale, filter_zero, 0),
    ]
    factors += [
        w.op("Mul", w.op("Cast", b, to=_FLOAT), w.op("Mul", x_scale, filter_scale)) for b in bias
    ]
    result = w.op("Conv", *factors, **attributes(w.node))
    return [w.quantized(result, w.along(scale, x, 1), w.along(zero, x, 1))]


def _linear_matmul(w: _Writer, *inputs: ir.Value) -> list[ir.Value]:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs
    factors = (
        w.dequantized(left, left_scale, left_zero, -2),
        w.dequantized(right, right_scale, right_zero, -1),
    )
    return [
        w.quantized(w.op("MatMul", *factors), w.along(scale, left, -2), w.along(zero, left, -2))
    ]


def _integer_conv(
    w: _Writer,
    x: ir.Value,
    filters: ir.Value,
    x_zero: _Optional = None,
    filter_zero: _Optional = None,
) -> list[ir.Value]:
    factors = w.centred(x, x_zero, 1), w.centred(filters, filter_zero, 0)
    return [w.integers(w.op("Conv", *factors, **attributes(w.node)))]


def _integer_matmul(
    w: _Writer,
    left: ir.Value,
    right: ir.Value,
    left_zero: _Optional = None,
    right_zero: _Optional = None,
) -> list[ir.Value]:
    result = w.op("MatMul", w.centred(left, left_zero, -2), w.centred(right, right_zero, -1))
    return [w.integers(result)]


_EXPANSIONS: dict[str, Callable[..., list[ir.Value]]] = {
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
    "ConvInteger": _integer_conv,
    "MatMulInteger": _integer_matmul,
}

"""Write the standard nodes that stand for one node, in the spelling of the model's opset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.nodes import INTEGRAL, OWN_DOMAIN
from convolt.graph.rules import Replace, new_constant

Value = ir.Value
Omittable = ir.Value | None
Operand = ir.Value | float | list[int] | None
"""A number becomes a scalar of floats, and a list a vector of int64."""

_FLOAT = ir.DataType.FLOAT


class UnknownRankError(ModelError):
    """What to write depends on a rank that only a run can tell."""


def rank(x: Value) -> int:
    if x.shape is None:
        raise UnknownRankError(f"the rank of {x.name!r} must be known at load; declare its shape")
    return len(x.shape)


class Writer:
    """Collects nodes. The values that they make have no type or shape until they are inferred."""

    def __init__(self, node: ir.Node, opset: int, floats: ir.DataType = _FLOAT) -> None:
        self.node, self.opset, self.floats = node, opset, floats
        self._nodes: list[ir.Node] = []

    def ops(
        self, op_type: str, count: int, *inputs: Operand, is_integral: bool = False, **options: Any
    ) -> Sequence[Value]:
        """Write a node with count outputs. Options of None are left out."""
        values = [self._value(x) for x in inputs]
        while values[-1] is None:
            values.pop()
        given = {name: option for name, option in options.items() if option is not None}
        notes = {INTEGRAL: "yes"} if is_integral else None
        self._nodes.append(ir.node(op_type, values, given, num_outputs=count, metadata_props=notes))
        return self._nodes[-1].outputs

    def op(self, op_type: str, *inputs: Operand, **options: Any) -> Value:
        return self.ops(op_type, 1, *inputs, **options)[0]

    def own(self, op_type: str, *inputs: Operand, **options: Any) -> Value:
        """Write one of convolt's own operators."""
        result = self.op(op_type, *inputs, **options)
        self._nodes[-1].domain = OWN_DOMAIN
        return result

    def replacement(self, results: Sequence[Value]) -> Replace:
        """Return the nodes that the results need, and let go of the others."""
        needed: set[Omittable] = set(results)
        kept = []
        for node in reversed(self._nodes):
            if needed.isdisjoint(node.outputs):
                node.resize_inputs(0)
            else:
                kept.append(node)
                needed.update(node.inputs)
        return Replace(results, kept[::-1])

    def abandon(self) -> None:
        """Stop reading the graph's values, which would otherwise seem to have more readers."""
        self.replacement([])

    def is_wanted(self, position: int) -> bool:
        """Return whether anything reads this output of the node."""
        outputs = self.node.outputs[position : position + 1]
        return any(value.uses() or value.is_graph_output() for value in outputs)

    def number(self, number: float, dtype: ir.DataType) -> Value:
        return new_constant(np.array(number, dtype.numpy()))

    def plus(self, x: Value, addend: Omittable) -> Value:
        return x if addend is None else self.op("Add", x, addend)

    def clip(self, x: Value, low: float, high: float) -> Value:
        if self.opset < 11:
            return self.op("Clip", x, min=float(low), max=float(high))
        return self.op("Clip", x, low, high)

    def where(self, condition: Value, chosen: Value | float, other: Value | float) -> Value:
        """Choose between floats, which before opset 9 must be finite."""
        if self.opset >= 9:
            return self.op("Where", condition, chosen, other)
        flag = self.op("Cast", condition, to=self.floats)
        rest = self.op("Mul", self.op("Sub", 1.0, flag), other)
        return self.op("Add", self.op("Mul", flag, chosen), rest)

    def slice(self, x: Value, axis: int, start: int, stop: int) -> Value:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[stop], axes=[axis])
        return self.op("Slice", x, [start], [stop], [axis])

    def reduce(self, op_type: str, x: Value, axes: Sequence[int], keepdims: int = 1) -> Value:
        if self.opset < (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, x, axes=list(axes) or None, keepdims=keepdims)
        return self.op(op_type, x, list(axes) or None, keepdims=keepdims)

    def gemm(self, left: Value, right: Value, addend: Omittable, **options: Any) -> Value:
        zero = 0.0 if self.opset < 11 else None
        return self.op("Gemm", left, right, addend or zero, **options)

    def pick(self, x: Value, axis: int, index: int) -> Value:
        return self.op("Gather", x, self.number(index, ir.DataType.INT64), axis=axis)

    def size(self, x: Value, axis: int) -> Value:
        """Return the length of an axis, as a scalar. Folding makes a fixed one a constant."""
        return self.pick(self.op("Shape", x), 0, axis)

    def positions(self, count: Value) -> Value:
        """Return 0, 1, ... count - 1 as int64."""
        if self.opset >= 11:
            start, step = (self.number(n, ir.DataType.INT64) for n in (0, 1))
            return self.op("Range", start, count, step)
        # There is no Range yet, but a recurrent layer can count.
        one = new_constant(np.ones((1, 1, 1), np.float32))
        repeats = self.op("Concat", self.op("Reshape", count, [1]), [1, 1], axis=0)
        ones = self.op("Tile", one, repeats)
        counted = self.op("RNN", ones, one, one, hidden_size=1, activations=["Relu"])
        flat = self.op("Reshape", self.op("Sub", counted, one), [-1])
        return self.op("Cast", flat, to=ir.DataType.INT64)

    def _value(self, x: Operand) -> Omittable:
        if isinstance(x, list):
            return new_constant(np.array(x, np.int64))
        return self.number(x, self.floats) if isinstance(x, int | float) else x

"""Evaluate one node with `onnx.reference`: constants, shape arithmetic, and rare operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.nodes import OWN_DOMAIN, describe, reads

_SLOW_OR_WRONG = ("AveragePool", "Conv", "ConvTranspose", "LRN", "MaxPool", "Resize", "Upsample")


def prefers_kernel(node: ir.Node) -> bool:
    """Return whether a node should go to its kernel even when all its inputs are known."""
    return node.domain == OWN_DOMAIN or node.op_type in _SLOW_OR_WRONG


class ReferenceNode:
    """A node that can be called on the values that it `reads`."""

    def __init__(self, node: ir.Node, opsets: Mapping[str, int]) -> None:
        from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

        from convolt.graph.reference_fixes import fixes_for

        self.node, self.inputs = node, reads(node)
        self.outputs = [value for value in node.outputs if value.name]
        graph = onnx.helper.make_graph(
            [ir.to_proto(node)],
            "node",
            [ir.to_proto(value) for value in self.inputs],
            [onnx.ValueInfoProto(name=value.name) for value in self.outputs],
        )
        try:
            self._evaluator = ReferenceEvaluator(
                graph, opsets=dict(opsets), new_ops=fixes_for(opsets.get("", 0))
            )
        except Exception as error:
            raise ModelError(f"{describe(node)} has no implementation: {error}") from error

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        feeds = {str(value.name): x for value, x in zip(self.inputs, arguments, strict=True)}
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, feeds)
        except Exception as error:
            raise ModelError(f"{describe(self.node)}: {error}") from error
        return [_as_declared(x, value) for x, value in zip(results, self.outputs, strict=True)]


def _as_declared(result: Any, value: ir.Value) -> Any:
    """Undo NumPy's promotions: kernels rely on the inferred type."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        return result
    return np.asarray(result, value.type.dtype.numpy())

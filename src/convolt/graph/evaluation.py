"""Evaluate one node with `onnx.reference`: constants, shape arithmetic, and rare operators."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.infer import infer_outputs
from convolt.graph.nodes import OWN_DOMAIN, blaming, describe, reads
from convolt.limits import check_memory

_SLOW_OR_WRONG = ("AveragePool", "Conv", "ConvTranspose", "LRN", "MaxPool", "Resize", "Upsample")
_GROWING = (
    *(
        "ConstantOfShape",
        "Expand",
        "Tile",
        "Range",
        "Pad",
        "CenterCropPad",
        "OneHot",
        "AffineGrid",
        "Col2Im",
    ),
    *(
        "RandomNormal",
        "RandomUniform",
        "HannWindow",
        "HammingWindow",
        "BlackmanWindow",
        "MelWeightMatrix",
    ),
    *("DFT", "STFT", "MaxUnpool", "RoiAlign", "LpPool", *_SLOW_OR_WRONG),
)
_SMALL = 2**20


def prefers_kernel(node: ir.Node) -> bool:
    """Return whether a node should go to its kernel even when all its inputs are known."""
    return node.domain == OWN_DOMAIN or node.op_type in _SLOW_OR_WRONG


class HostNode:
    """A node that can be called on the values that it `reads`."""

    def __init__(self, node: ir.Node, opsets: Mapping[str, int]) -> None:
        from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

        from convolt.graph.reference_fixes import fixes_for
        from convolt.graph.reference_speedups import SPEEDUPS

        self.node, self.inputs = node, reads(node)
        self.outputs = [value for value in node.outputs if value.name]
        self.is_borrowed = True
        """Whether `onnx.reference` computes it."""
        self._proto, self._opsets = ir.to_proto(node), opsets
        graph = onnx.helper.make_graph(
            [self._proto],
            "node",
            [ir.to_proto(value) for value in self.inputs],
            [onnx.ValueInfoProto(name=value.name) for value in self.outputs],
        )
        try:
            self._evaluator = ReferenceEvaluator(
                graph, opsets=dict(opsets), new_ops=fixes_for(opsets.get("", 0)) + SPEEDUPS
            )
        except Exception as error:
            raise ModelError(f"{describe(node)} has no implementation: {error}") from error

    def result_bytes(self, arguments: Sequence[Any]) -> int:
        """Foresee the size of the results. Those that cannot be large, or be foreseen, count 0."""
        if not all(isinstance(x, np.ndarray) for x in arguments):
            return 0
        # Only some operators outgrow the product of their inputs, and asking takes time.
        if self.node.op_type not in _GROWING and math.prod(x.size or 1 for x in arguments) < _SMALL:
            return 0
        arrays = {str(value.name): x for value, x in zip(self.inputs, arguments, strict=True)}
        if self.node.op_type == "Range":
            # Exporters give it vectors of one element, which engines accept but inference does not.
            arrays = {name: x.reshape(()) if x.size == 1 else x for name, x in arrays.items()}
        helper = onnx.helper
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        }
        results = [
            kind.tensor_type
            for kind in infer_outputs(self._proto, self._opsets, types, arrays).values()
        ]
        return sum(
            math.prod(size.dim_value for size in result.shape.dim)
            * helper.tensor_dtype_to_np_dtype(result.elem_type).itemsize
            for result in results
            if result.elem_type
        )

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        feeds = {str(value.name): x for value, x in zip(self.inputs, arguments, strict=True)}
        with blaming(self.node):
            check_memory("its result", self.result_bytes(arguments))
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

"""The few operators that `onnx.reference` computes. Tests admit each opset and attribute."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.nodes import has_body, reads
from convolt.signals import interruptible

_ML, _TRAINING = "ai.onnx.ml", "ai.onnx.preview.training"

BORROWED: dict[tuple[str, str], int] = {
    ("", "DequantizePacked"): 29,
    ("", "ImageDecoder"): 20,
    ("", "MelWeightMatrix"): 17,
    ("", "RegexFullMatch"): 20,
    ("", "StringConcat"): 20,
    (_ML, "ArrayFeatureExtractor"): 1,
    (_ML, "Binarizer"): 1,
    (_ML, "FeatureVectorizer"): 1,
    (_ML, "Imputer"): 1,
    (_TRAINING, "Adagrad"): 1,
    (_TRAINING, "Adam"): 1,
    (_TRAINING, "Momentum"): 1,
}
"""The opset in which each admitted definition appeared."""


def borrow(node: ir.Node, opsets: Mapping[str, int]) -> Callable[..., tuple[Any, ...]]:
    """Return a function from the node's inputs to its outputs, or refuse the node."""
    admitted, opset = BORROWED.get((node.domain, node.op_type)), opsets.get(node.domain, 1)
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if admitted is None and has_body(schema):
        raise ModelError("ONNX has no body for its attributes, with what is known of its inputs")
    if admitted is None:
        raise ModelError("convolt does not implement this operator")
    if schema.since_version != admitted:
        raise ModelError(f"convolt does not implement this operator in opset {opset}")

    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    names = [None if value is None else value.name for value in node.inputs]
    outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs]
    inputs = [ir.to_proto(value) for value in reads(node)]
    graph = onnx.helper.make_graph([ir.to_proto(node)], "node", inputs, outputs)
    try:
        evaluator = ReferenceEvaluator(graph, opsets=dict(opsets))
    except Exception as error:
        raise ModelError(f"onnx.reference cannot load it: {error}") from error

    def compute(*arguments: Any) -> tuple[Any, ...]:
        feeds = {name: x for name, x in zip(names, arguments, strict=True) if name}
        with interruptible():
            try:
                return tuple(evaluator.run(None, feeds))
            except Exception as error:
                raise ModelError(str(error)) from error

    return compute

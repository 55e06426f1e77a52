"""The few operators that `onnx.reference` computes. Tests admit each opset and attribute."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.nodes import attributes, has_body, reads


class Loan(NamedTuple):
    """What `onnx.reference` gets right about an operator."""

    versions: tuple[int, ...]
    """The opsets in which the admitted definitions appeared."""
    only: Mapping[str, tuple[Any, ...]] = {}
    """The attributes that it gets right for just these values."""
    needs_floats: bool = False
    """Whether its input must first be converted to floats, as the operator defines."""


_ML, _TRAINING = "ai.onnx.ml", "ai.onnx.preview.training"

BORROWED: dict[tuple[str, str], Loan] = {
    ("", "DequantizePacked"): Loan((29,)),
    ("", "ImageDecoder"): Loan((20,)),
    ("", "MelWeightMatrix"): Loan((17,)),
    ("", "RegexFullMatch"): Loan((20,)),
    ("", "StringConcat"): Loan((20,)),
    (_ML, "ArrayFeatureExtractor"): Loan((1,)),
    (_ML, "Binarizer"): Loan((1,)),
    (_ML, "FeatureVectorizer"): Loan((1,)),
    (_ML, "Imputer"): Loan((1,)),
    (_ML, "SVMClassifier"): Loan(
        (1,), {"classlabels_strings": (), "prob_a": (), "prob_b": ()}, needs_floats=True
    ),
    (_ML, "SVMRegressor"): Loan((1,), {"post_transform": ("NONE",)}, needs_floats=True),
    (_TRAINING, "Adagrad"): Loan((1,)),
    (_TRAINING, "Adam"): Loan((1,)),
    (_TRAINING, "Momentum"): Loan((1,)),
}


def borrow(node: ir.Node, opsets: Mapping[str, int]) -> Callable[..., tuple[Any, ...]]:
    """Return a function from the node's inputs to its outputs, or refuse the node."""
    loan, opset = BORROWED.get((node.domain, node.op_type)), opsets.get(node.domain, 1)
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if loan is None and has_body(schema):
        raise ModelError("ONNX has no body for its attributes, with what is known of its inputs")
    if loan is None:
        raise ModelError("convolt does not implement this operator")
    if schema.since_version not in loan.versions:
        raise ModelError(f"convolt does not implement this operator in opset {opset}")
    for name, value in attributes(node).items():
        if name in loan.only and value not in loan.only[name]:
            raise ModelError(f"the attribute {name!r} is not supported with the value {value!r}")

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
        if loan.needs_floats:
            arguments = tuple(x.astype(np.float32) for x in arguments)
        feeds = {name: x for name, x in zip(names, arguments, strict=True) if name}
        try:
            return tuple(evaluator.run(None, feeds))
        except Exception as error:
            raise ModelError(str(error)) from error

    return compute

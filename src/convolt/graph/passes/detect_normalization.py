"""Recognise layer and RMS normalisation where exporters spell them out."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import OWN_DOMAIN, attributes, is_op, single_number
from convolt.graph.rules import Replace, Verdict, new_constant


def detect_normalization(node: ir.Node, facts: Facts) -> Verdict:
    """Replace x / Sqrt(ReduceMean(x * x) + epsilon), where x may be y - ReduceMean(y).

    The square may be a Pow, and the division a product with the reciprocal. The gain and offset
    become its epilogue. Means over any but the last axis, and types other than float32, stay.
    """
    if not is_op(node, "Mul", "Div") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    first, second = node.inputs
    quotients = [(first, _inverted(second)), (second, _inverted(first))]
    for x, divisor in [(first, second)] if node.op_type == "Div" else quotients:
        root = _maker(divisor, "Sqrt")
        total = root and _maker(root.inputs[0], "Add")
        for variance, addend in (total.inputs, total.inputs[::-1]) if total else ():
            squared = _squared(_averaged(variance, facts))
            epsilon = total and single_number(addend, total)
            if x is None or squared is None or epsilon is None:
                continue
            number, whole = new_constant(np.array(epsilon, np.float32)), _centred(x, facts)
            if whole is not None and whole is _centred(squared, facts):
                return Replace.by(ir.node("Standardize", [whole, number], domain=OWN_DOMAIN))
            if x is squared:
                return Replace.by(ir.node("DivideByRms", [x, number], domain=OWN_DOMAIN))
    return None


def _maker(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def _inverted(value: ir.Value | None) -> ir.Value | None:
    """Return the x of 1 / x."""
    node = _maker(value, "Reciprocal", "Div")
    if node is None or (node.op_type == "Div" and single_number(node.inputs[0], node) != 1):
        return None
    return node.inputs[-1]


def _squared(value: ir.Value | None) -> ir.Value | None:
    """Return the x of x * x."""
    node = _maker(value, "Mul", "Pow")
    if node is None:
        return None
    x, other = node.inputs
    is_square = other is x if node.op_type == "Mul" else single_number(other, node) == 2
    return x if is_square else None


def _averaged(value: ir.Value | None, facts: Facts) -> ir.Value | None:
    """Return the x of a mean over its last axis, which is kept."""
    node = _maker(value, "ReduceMean")
    if node is None or not attributes(node).get("keepdims", 1):
        return None
    x, *rest = node.inputs
    axes = facts.contents(rest[0]) if rest else attributes(node).get("axes")
    rank = len(facts.sizes(x) or ())
    return x if list(axes or ()) in ([-1], [rank - 1]) else None


def _centred(value: ir.Value, facts: Facts) -> ir.Value | None:
    """Return the x of x - ReduceMean(x)."""
    node = _maker(value, "Sub")
    is_centring = node is not None and _averaged(node.inputs[1], facts) is node.inputs[0]
    return node.inputs[0] if node and is_centring else None

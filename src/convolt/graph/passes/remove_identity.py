"""Remove nodes that return their input."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import INTEGRAL, constant, is_op
from convolt.graph.rules import Declined, Replace, Verdict


def remove_identity(node: ir.Node, facts: Facts) -> Verdict:
    """Remove Identity, Dropout outside training, and a Cast to the same type.

    A Cast back from integers that were floats a moment ago goes too.
    """
    if not is_op(node, "Identity", "Cast", "Dropout") or node.inputs[0] is None:
        return None
    x, y = node.inputs[0], node.outputs[0]
    narrowing = x.producer()
    if node.op_type == "Cast" and narrowing is not None and INTEGRAL in narrowing.metadata_props:
        x = narrowing.inputs[0] or x if narrowing.op_type == "Cast" else x
    if node.op_type == "Cast" and x.dtype != y.dtype:
        return None
    if node.op_type == "Dropout":
        if len(node.outputs) > 1:
            return Declined("its mask is read")
        training = node.inputs[2] if len(node.inputs) > 2 else None
        if training is not None and ((flag := constant(training)) is None or flag.any()):
            return Declined("it may be in training mode")
    if y.is_graph_output() and (x.producer() is None or x.is_graph_output()):
        # The name of an input or output cannot change.
        if node.op_type == "Identity":
            return Declined(f"both {x.name} and {y.name} must keep their names")
        return Replace.by(ir.node("Identity", [x]))
    return Replace([x])

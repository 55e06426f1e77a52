"""Remove nodes that return their input."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import INTEGRAL, attributes, constant, is_op
from convolt.graph.rules import Declined, Replace, Verdict


def remove_identity(node: ir.Node, facts: Facts) -> Verdict:
    """Remove Identity, Dropout outside training, and a Cast or Resize that changes nothing.

    A Cast back from integers that were floats a moment ago goes too.
    """
    is_candidate = is_op(node, "Identity", "Cast", "Dropout") or _keeps_sizes(node, facts)
    if not is_candidate or node.inputs[0] is None:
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


def _keeps_sizes(node: ir.Node, facts: Facts) -> bool:
    """Return whether a Resize is given its input's sizes, and samples each pixel at its centre."""
    if not is_op(node, "Resize") or len(node.inputs) < 4 or node.inputs[3] is None:
        return False
    options, sizes = attributes(node), facts.sizes(node.inputs[0])
    mode = options.get("coordinate_transformation_mode", "half_pixel")
    is_plain = mode in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    is_stretched = options.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_same = sizes is not None and sizes == facts.sizes(node.outputs[0])
    return is_plain and is_stretched and is_same and node.inputs[2] is None

"""Let an operator that only moves or picks elements work on bytes, before they are dequantised."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, feeder, is_op, is_own
from convolt.graph.rules import Declined, Verdict
from convolt.graph.steps import Dequantized
from convolt.graph.writer import Value, Writer

_MOVING = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("DepthToSpace", "SpaceToDepth", "MaxPool"),
)
_FIRST_TO_POOL_BYTES = 12  # opset


def move_bytes(node: ir.Node, facts: Facts) -> Verdict:
    """Needs one scale. Pooling with indices, or with windows that could be empty, is left alone.

    Signed bytes are moved as unsigned ones, so that two changes of sign meet and cancel.
    """
    w = Writer(node, facts.opsets.get("", 0))
    source = feeder(node)
    if is_own(node, "FlipSign") and source and is_own(source, "FlipSign") and source.inputs[0]:
        return w.replacement([w.op("Identity", source.inputs[0])])
    if not is_op(node, *_MOVING) or source is None:
        return None
    if node.op_type == "MaxPool" and (len(node.outputs) > 1 or w.opset < _FIRST_TO_POOL_BYTES):
        return None
    if is_own(source, "FlipSign") and node.outputs[0].dtype == ir.DataType.INT8:
        return w.replacement(
            [w.own("FlipSign", y, to=ir.DataType.INT8) for y in _moved(w, source.inputs[0])]
        )
    if (x := Dequantized.activation(node.inputs[0])) is None:
        return None
    if node.op_type == "MaxPool" and max(attributes(node).get("dilations", [1])) > 1:
        return Declined("a window might hold only padding")
    return w.replacement([x.grid.write(w, "Dequantize", y) for y in _moved(w, x.steps)])


def _moved(w: Writer, x: Value | None) -> list[Value]:
    node = w.node
    return list(w.ops(node.op_type, len(node.outputs), x, *node.inputs[1:], **attributes(node)))

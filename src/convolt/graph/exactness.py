"""Find the values in which a later node could tell one rounding from another.

A comparison, a cast to an integer or a division can turn the least error into any other answer. So
what reaches one, through nodes that keep small integers exact, is computed as the model spells it:
by no fast form, and with no factor folded into its weights.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from convolt.graph.nodes import attributes, bodies, is_op

_EXACT = "convolt.exact"

_WHOLE = [kind for kind in ir.DataType if kind.is_integer() or kind == ir.DataType.BOOL]
_TELLING = (
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "NonZero", "Unique"),
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "ThresholdedRelu", "Shrink"),
    *("Floor", "Ceil", "Round", "Mod", "Reciprocal"),
)
_KEEPING = (
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Neg", "Abs", "Max", "Min", "Where"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Cast", "CastLike", "Identity", "Dropout"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Pad"),
    *("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND", "Compress"),
    *("DepthToSpace", "SpaceToDepth", "Resize", "Upsample", "CumSum", "Trilu", "ReverseSequence"),
    *("Scatter", "ScatterElements", "ScatterND", "CenterCropPad", "Optional", "OptionalGetElement"),
    *("SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt"),
    *("SplitToSequence", "ConcatFromSequence"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", "ReduceL1"),
)


def is_exact(value: ir.Value) -> bool:
    return _EXACT in value.meta


def make_exact(value: ir.Value) -> None:
    value.meta[_EXACT] = True


def mark_exact_values(model: ir.Model) -> None:
    nodes = list(model.graph.all_nodes())
    holders = {x: node for node in nodes for body in bodies(node).values() for x in body.inputs}
    pending, seen = [value for node in nodes for value in _told(node)], set()
    while pending:
        if (value := pending.pop()) is not None:
            make_exact(value)
            source = value.producer() or holders.get(value)
            if source is not None and source not in seen:
                seen.add(source)
                results = [x for body in bodies(source).values() for x in body.outputs]
                if results or is_op(source, *_KEEPING):
                    pending += [*source.inputs, *results]


def _told(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs whose least error a node can show."""
    if is_op(node, "Div"):
        return node.inputs[1:]
    if is_op(node, "Cast", "CastLike"):
        like = node.inputs[-1] if len(node.inputs) == 2 else None
        kind = like.dtype if like else attributes(node).get("to")
        # Before inference, the type of most values is unknown.
        return node.inputs[:1] if kind is None or kind in _WHOLE else ()
    return node.inputs if is_op(node, *_TELLING) else ()

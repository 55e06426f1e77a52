"""Which nodes compute each row, along the first axis, from that row of their inputs alone."""

from __future__ import annotations

from collections.abc import Container, Sequence

import onnx_ir as ir

from convolt.graph.nodes import attributes, constant, is_op, is_own
from convolt.lower.fusion import is_elementwise

_PER_IMAGE = (
    "AveragePool",
    "BatchNormalization",
    "ChannelShuffle",
    "Conv",
    "ConvTranspose",
    "DepthToSpace",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "GroupNormalization",
    "Identity",
    "InstanceNormalization",
    "LRN",
    "LpPool",
    "MaxPool",
    "SpaceToDepth",
)
# Softmax's default axis is 1 or -1, by opset. Either is the first only in a vector.
_DEFAULT_AXES = {
    "Flatten": 1,
    "LayerNormalization": -1,
    "LogSoftmax": -1,
    "LpNormalization": -1,
    "Softmax": -1,
    "Split": 0,
}


def is_rowwise(node: ir.Node, with_rows: Container[ir.Value | None]) -> bool:
    """Return whether a node with a kernel can be run on any part of the rows of some values.

    Those values must all have as many rows. Each of its results then has that many too.
    """
    positions = [position for position, value in enumerate(node.inputs) if value in with_rows]
    if not positions:
        return False
    if is_elementwise(node):
        rank = _rank(node.outputs[0])
        return rank > 0 and all(
            _rank(value) == rank if value in with_rows else _is_shared(value, rank)
            for value in node.inputs
        )
    if is_own(node, "Standardize", "DivideByRms"):
        return _spares_rows(node, [-1])
    if is_op(node, "RoiAlign", "MaxRoiPool"):
        return positions == list(range(1, len(node.inputs)))
    if is_op(node, "Concat", "GridSample"):
        is_apart = is_op(node, "GridSample") or _spares_rows(
            node, [attributes(node).get("axis", 0)]
        )
        return is_apart and len(positions) == len(node.inputs)
    return positions == [0] and _keeps_rows_of_first_input(node)


def _keeps_rows_of_first_input(node: ir.Node) -> bool:
    options, (x, second, third, *_) = attributes(node), (*node.inputs, None, None)
    if node.op_type in _PER_IMAGE:
        return len(node.outputs) == 1  # MaxPool's indices count through the batch
    if node.op_type in _DEFAULT_AXES:
        axis = options.get("axis", _DEFAULT_AXES[node.op_type])
        if node.op_type == "Flatten":
            return bool(axis == 1)
        is_shared = all(_is_shared(value, _rank(x)) for value in node.inputs[1:])
        return _spares_rows(node, [axis]) and (is_shared or node.op_type == "Split")
    if node.op_type.startswith("Reduce"):
        return _spares_rows(node, options.get("axes") or _numbers(second))
    match node.op_type:
        case "Gemm":
            return _rank(x) == 2 and not options.get("transA") and _is_shared(third, 2)
        case "MatMul":
            return _rank(x) >= 2 and (0 < _rank(second) <= 2 or _is_shared(second, _rank(x)))
        case "ConvInteger" | "ConvTransposeInteger":
            return _is_shared(third, 1)  # the input's zero point
        case "MatMulInteger":
            return _rank(x) >= 2 and _rank(second) == 2 and _is_shared(third, 1)
        case "Transpose":
            return tuple(options.get("perm", ()))[:1] == (0,)
        case "Reshape":
            return _numbers(second)[:1] == [0] and not options.get("allowzero")
        case "Resize":
            # These two modes move the pixels even at a scale of 1.
            is_shifted = options.get("coordinate_transformation_mode", "").startswith("tf_")
            scales = _numbers(third if len(node.inputs) > 2 else second)
            return scales[:1] == [1] and "axes" not in options and not is_shifted
    return False


def _spares_rows(node: ir.Node, axes: Sequence[float]) -> bool:
    rank = _rank(node.inputs[0])
    return rank > 1 and bool(axes) and all(axis not in (0, -rank) for axis in axes)


def _is_shared(operand: ir.Value | None, rank: int) -> bool:
    """Return whether all the rows of a result of some rank meet the same elements of an operand."""
    if operand is None:
        return True
    shape = operand.shape
    return shape is not None and (len(shape) < rank or (len(shape) == rank and shape[0] == 1))


def _rank(value: ir.Value | None) -> int:
    """Return 0 if it is unknown."""
    return 0 if value is None or value.shape is None else len(value.shape)


def _numbers(value: ir.Value | None) -> list[float]:
    array = constant(value)
    return [] if array is None else array.ravel().tolist()

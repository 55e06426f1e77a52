"""Which of the nodes without a kernel will matter for a model's speed."""

from __future__ import annotations

import math

import onnx_ir as ir

from convolt.graph.evaluation import HostNode
from convolt.graph.nodes import attributes, is_op

_AT_HOME = (
    *("Compress", "NonMaxSuppression", "NonZero", "Unique"),
    *("CenterCropPad", "Constant", "ConstantOfShape", "Dropout", "EyeLike", "Range"),
    *("Expand", "Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"),
    *("Div", "GlobalLpPool", "Mod"),
)
"""On the host these are views, or call a kernel, or are about as fast as in other engines."""
_CONTAINERS = ("ConcatFromSequence", "Optional", "Sequence", "SplitToSequence")

_FEWEST_ELEMENTS = 2**16  # a pass of NumPy over fewer takes some tens of microseconds
_FEWEST_IF_BORROWED = 2**8  # `onnx.reference` may loop over them in Python
_UNKNOWN_SIZE = 256


def will_matter(host: HostNode) -> bool:
    """Judge by the sizes that are known at load. An attribute, such as a list of trees, counts."""
    node = host.node
    if is_op(node, *_AT_HOME) or (not node.domain and node.op_type.startswith(_CONTAINERS)):
        return False
    listed = sum(len(value) for value in attributes(node).values() if isinstance(value, tuple))
    elements = max([listed, *map(_likely_elements, (*host.inputs, *host.outputs))])
    return elements >= (_FEWEST_IF_BORROWED if host.is_borrowed else _FEWEST_ELEMENTS)


def _likely_elements(value: ir.Value) -> int:
    if value.shape is None:
        return _UNKNOWN_SIZE**2
    return math.prod(size if isinstance(size, int) else _UNKNOWN_SIZE for size in value.shape)

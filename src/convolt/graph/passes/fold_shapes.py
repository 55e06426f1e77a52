"""Replace arithmetic on shapes by its result."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.rules import Replace, Verdict, new_constant


def fold_shapes(node: ir.Node, facts: Facts) -> Verdict:
    """Fold what depends on fixed sizes only, such as the channels of an image of any size."""
    array = facts.array(node.outputs[0])
    return None if array is None else Replace([new_constant(array)])

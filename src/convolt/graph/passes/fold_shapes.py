"""Replace arithmetic on shapes by its result."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.rules import Replace, Verdict, new_constant


def fold_shapes(node: ir.Node, facts: Facts) -> Verdict:
    """Fold what depends on fixed sizes only, such as the channels of an image of any size."""
    result = node.outputs[0]
    contents = facts.contents(result)
    if contents is None or result.dtype is None or result.shape is None:
        return None
    if not all(isinstance(size, int) for size in contents):
        return None
    array = np.array(contents, object).astype(result.dtype.numpy())
    return Replace([new_constant(array if len(result.shape) else array.reshape(()))])

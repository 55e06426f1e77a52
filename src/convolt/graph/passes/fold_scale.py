"""Fold a constant factor or offset into the convolution before it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from convolt.graph.filters import is_convolution, rescaled
from convolt.graph.infer import Facts
from convolt.graph.nodes import constant, is_op
from convolt.graph.rules import Declined, Verdict

_LARGEST_FACTOR = 2.0**40


def fold_scale(node: ir.Node, facts: Facts) -> Verdict:
    """Fold Mul or Add by one number, or one per channel, into a Conv or ConvTranspose.

    An extreme factor is left alone: the weights could overflow, or be flushed to zero.
    """
    for x, other in (node.inputs, node.inputs[::-1]) if is_op(node, "Mul", "Add") else ():
        numbers = constant(other)
        if x is None or not is_convolution(x) or numbers is None or x.shape is None:
            continue
        sizes = (1,) * (len(x.shape) - numbers.ndim) + numbers.shape
        if len(sizes) != len(x.shape) or sizes[1] != numbers.size:
            return Declined(f"a constant of shape {list(numbers.shape)} is not one per channel")
        column = numbers.astype(np.float64).reshape(-1 if numbers.size > 1 else ())
        if node.op_type == "Add":
            return rescaled(x, np.ones_like(column), column)
        if not ((abs(column) > 1 / _LARGEST_FACTOR) & (abs(column) < _LARGEST_FACTOR)).all():
            return Declined("a factor is zero, tiny or huge")
        return rescaled(x, column, np.zeros_like(column))
    return None

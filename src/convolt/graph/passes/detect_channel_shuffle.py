"""Recognise the Reshape, Transpose and Reshape by which exporters spell a channel shuffle."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import NUMBERS, OWN_DOMAIN, attributes, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Replace, Verdict, new_constant

_SWAP = (0, 2, 1, 3, 4)


def detect_channel_shuffle(node: ir.Node, facts: Facts) -> Verdict:
    """Replace [N, C, H, W] -> [N, g, C/g, H, W] -> [N, C/g, g, H, W] -> [N, C, H, W].

    Sizes may be dynamic, as long as they are provably those of the input.
    """
    swapped = node.inputs[0] if is_op(node, "Reshape") else None
    transpose = None if swapped is None else swapped.producer()
    if swapped is None or transpose is None or not is_op(transpose, "Transpose"):
        return None
    grouped = transpose.inputs[0]
    split = None if grouped is None else grouped.producer()
    if grouped is None or split is None or not is_op(split, "Reshape"):
        return None
    permutation = attributes(transpose).get("perm")
    if permutation != _SWAP:
        return Declined(f"the permutation is {permutation}, not {_SWAP}")
    if reason := why_needed_elsewhere(grouped) or why_needed_elsewhere(swapped):
        return Declined(reason)
    x, y = split.inputs[0], node.outputs[0]
    before, middle, after = facts.sizes(x), facts.sizes(grouped), facts.sizes(y)
    if x is None or before is None or len(before) != 4:
        return Declined("the input is not known to have rank 4")
    if middle is None or [middle[0], *middle[3:]] != [before[0], *before[2:]]:
        return Declined(f"{x.shape} to {grouped.shape} may split more than the channels")
    if after != before:
        return Declined(f"it ends in {y.shape}, which may differ from {x.shape}")
    if x.dtype not in NUMBERS:
        return Declined(f"there is no kernel for {x.dtype}")
    groups, rest = middle[1:3]
    if not isinstance(groups, int) or not isinstance(rest, int) or groups * rest != before[1]:
        return Declined(f"the groups of {grouped.shape} are not fixed")
    return Replace.by(
        ir.node(
            "ChannelShuffle", [x, new_constant(np.array([groups], np.int64))], domain=OWN_DOMAIN
        )
    )

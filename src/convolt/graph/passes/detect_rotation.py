"""Recognise how rotary embeddings swap each feature with its partner."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, feeder, is_op
from convolt.graph.rules import Verdict, new_constant
from convolt.graph.writer import Writer


class _Part(NamedTuple):
    """Some elements of the last axis of x."""

    x: ir.Value
    picks: range
    sign: int


def detect_rotation(node: ir.Node, facts: Facts) -> Verdict:
    """Turn Concat(-x[..., a], x[..., b]) into a Gather times signs, which takes an epilogue.

    The two slices may also be stacked on a new last axis, which a Reshape then merges.
    """
    is_stacked = is_op(node, "Reshape")
    concat = feeder(node) if is_stacked else node
    if concat is None or not is_op(concat, "Concat") or len(concat.inputs) != 2:
        return None
    rank = len(facts.sizes(concat.outputs[0]) or ())
    if attributes(concat)["axis"] not in (-1, rank - 1) or not rank:
        return None
    first, second = (_part(value, facts, is_stacked=is_stacked) for value in concat.inputs)
    if not (first and second) or first.x is not second.x or first.sign == second.sign:
        return None
    picks = np.array([*first.picks, *second.picks], np.int64)
    signs = np.repeat([first.sign, second.sign], [len(first.picks), len(second.picks)])
    shape = [*(facts.sizes(first.x) or ())][:-1]
    if first.x.dtype != ir.DataType.FLOAT or facts.sizes(node.outputs[0]) != [*shape, len(picks)]:
        return None
    if is_stacked:
        picks, signs = (array.reshape(2, -1).T.ravel() for array in (picks, signs))
    w = Writer(node, facts.opsets[""])
    swapped = w.op("Gather", first.x, new_constant(picks), axis=len(shape))
    return w.replacement([w.op("Mul", swapped, new_constant(signs.astype(np.float32)))])


def _part(value: ir.Value | None, facts: Facts, *, is_stacked: bool) -> _Part | None:
    node = None if value is None else value.producer()
    if is_stacked:
        if node is None or not is_op(node, "Unsqueeze"):
            return None
        if facts.sizes(value) != [*(facts.sizes(node.inputs[0]) or ()), 1]:
            return None
        node = feeder(node)
    sign = -1 if is_op(node, "Neg") else 1
    node = feeder(node) if sign < 0 else node
    if node is None or not is_op(node, "Slice") or len(node.inputs) < 4:
        return None
    x, arrays = node.inputs[0], [constant(v) for v in node.inputs[1:] if v is not None]
    numbers = [int(array.item()) for array in arrays if array is not None and array.size == 1]
    sizes = facts.sizes(x)
    if x is None or not sizes or node.inputs[3] is None or len(numbers) < len(arrays):
        return None
    start, stop, axis, step, *_ = *numbers, 1
    if axis not in (-1, len(sizes) - 1) or step < 1 or not isinstance(sizes[-1], int):
        return None
    picks = range(sizes[-1])[start:stop:step]
    return _Part(x, picks, sign) if picks else None

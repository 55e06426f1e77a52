"""Turn two transposes with reshapes around them into one, as patches and windows allow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, feeder, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Verdict
from convolt.graph.writer import Writer
from convolt.limits import HIGHEST_RANK

Run = tuple[int, int]
"""The size and stride of a piece of an axis, in the first input."""


def merge_transposes(node: ir.Node, facts: Facts) -> Verdict:
    """Replace Reshape, Transpose, Reshape, Transpose, Reshape by Reshape, Transpose, Reshape.

    Each Reshape may cost a copy. The new first one only divides axes, which never does.
    """
    chain: list[ir.Node] = []
    link: ir.Node | None = node
    for op_type in ("Reshape", "Transpose") * 2 + ("Reshape",):
        if link is None or not is_op(link, op_type):
            return None
        chain.insert(0, link)
        link = feeder(link)
    for inner in chain[:-1]:
        if reason := why_needed_elsewhere(inner.outputs[0]):
            return Declined(reason)
    x = chain[0].inputs[0]
    shapes = [_fixed_shape(facts, value) for value in (x, *(n.outputs[0] for n in chain))]
    if not all(shapes):
        return Declined("its sizes are not fixed")
    if len({math.prod(shape) for shape in shapes}) > 1:
        return Declined("a Reshape changes the number of elements")
    axes = [[(size, math.prod(shapes[0][axis + 1 :]))] for axis, size in enumerate(shapes[0])]
    for inner, shape in zip(chain[:-1], shapes[1:], strict=False):
        if inner.op_type == "Transpose":
            axes = [axes[axis] for axis in attributes(inner).get("perm", range(len(axes))[::-1])]
        elif (regrouped := _regrouped(axes, shape)) is None:
            return Declined(f"{shape} cuts across the axes of {shapes[0]}")
        else:
            axes = regrouped
    runs = [run for axis in axes for run in axis]
    stored = sorted(runs, key=lambda run: -run[1])
    if len(runs) < 2:
        return Declined("nothing is moved")
    if len(runs) > HIGHEST_RANK:
        return Declined(f"one Transpose would need {len(runs)} axes")
    w = Writer(node, facts.opsets[""])
    divided = w.op("Reshape", x, [size for size, _ in stored])
    moved = w.op("Transpose", divided, perm=[stored.index(run) for run in runs])
    return w.replacement([w.op("Reshape", moved, shapes[-1])])


def _fixed_shape(facts: Facts, value: ir.Value | None) -> list[int]:
    """Return a shape whose sizes are all known and positive, or else an empty one."""
    sizes = facts.sizes(value) or []
    known = [size for size in sizes if isinstance(size, int) and size > 0]
    return known if len(known) == len(sizes) else []


def _regrouped(axes: Sequence[Sequence[Run]], shape: Sequence[int]) -> list[list[Run]] | None:
    """Deal the runs to new axes, dividing them where an axis ends inside one."""
    pending, result = [run for axis in axes for run in axis if run[0] > 1][::-1], []
    for wanted in shape:
        own, left = [], wanted
        while left > 1:
            size, stride = pending.pop()
            taken = min(size, left)
            if max(size, left) % taken:
                return None
            own.append((taken, stride * size // taken))
            pending += [(size // taken, stride)] * (taken < size)
            left //= taken
        result.append(own)
    return result

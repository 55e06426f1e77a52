"""Merge the parallel branches that networks such as RepVGG and FastViT are trained with."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.exactness import is_exact
from convolt.graph.filters import constant_weights
from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, is_op, single_number, why_needed_elsewhere
from convolt.graph.passes.fold_batch_norm import fixed_normalization
from convolt.graph.rules import Declined, Replace, Verdict, new_constant

Floats = NDArray[np.float64]


class _Branch(NamedTuple):
    """A convolution of x, with the attributes of a Conv."""

    x: ir.Value | None
    filters: Floats
    bias: Floats
    options: dict[str, Any]

    def per_axis(self, name: str, default: int, count: int = 1) -> tuple[int, ...]:
        return tuple(self.options.get(name) or (default,) * (count * (self.filters.ndim - 2)))


def merge_branches(node: ir.Node, facts: Facts) -> Verdict:
    """Turn Conv(x) + Conv(x), or Conv(x) + BatchNormalization(x), into one Conv. Sub will do too.

    One window must lie inside the other. A bare x joins only a depthwise Conv: any other adds its
    residual for free, and one large weight in each filter would rule out the fast forms.
    """
    if not is_op(node, "Add", "Sub"):
        return None
    signs = 1, (1 if node.op_type == "Add" else -1)
    terms = [(_convolution(x), x, sign) for x, sign in zip(node.inputs, signs, strict=True)]
    terms.sort(key=lambda term: -1 if term[0] is None else term[0].filters.size)
    (inner, other, inner_sign), (outer, own, outer_sign) = terms
    if outer is None or own is None or other is None:
        return None
    inner = inner or _per_channel(other, outer)
    if inner is None or inner.x is not outer.x:
        return None
    for value in (own,) if other is outer.x else (own, other):
        if reason := why_needed_elsewhere(value):
            return Declined(reason)
    if is_exact(node.outputs[0]):
        return Declined("a later node could tell that its sums were rounded differently")
    place = _place(inner, outer)
    if place is None:
        return Declined("neither window lies inside the other, on the same channels")
    with np.errstate(all="ignore"):
        filters = outer_sign * outer.filters
        filters[:, :, *place] += inner_sign * inner.filters
        bias = outer_sign * outer.bias + inner_sign * inner.bias
        weights = [array.astype(np.float32) for array in (filters, bias)]
    if not all(np.isfinite(array).all() for array in weights):
        return Declined("the weights are not finite")
    conv = own.producer()
    assert conv is not None
    inputs = [outer.x, *map(new_constant, weights)]
    return Replace.by(ir.node("Conv", inputs, dict(conv.attributes), name=conv.name))


def _convolution(value: ir.Value | None) -> _Branch | None:
    node = None if value is None else value.producer()
    weights = constant_weights(node)
    return _Branch(node.inputs[0], *weights, attributes(node)) if node and weights else None


def _per_channel(value: ir.Value, beside: _Branch) -> _Branch | None:
    """Return a normalisation of the other branch's input, or that input, as a pointwise layer."""
    channels, inputs, *kernel = beside.filters.shape
    groups, shift, node = beside.options.get("group", 1), 0.0, value.producer()
    if channels != groups * inputs:
        return None
    if value is beside.x:
        found = (np.ones(channels), np.zeros(channels)) if inputs == 1 else None
    else:
        # PyTorch's sum over the branches starts from 0.
        if node and is_op(node, "Add") and (first := node.inputs[0]):
            number = single_number(node.inputs[1], node)
            if number is not None and not why_needed_elsewhere(first):
                shift, node = number, first.producer()
        if not (node and is_op(node, "BatchNormalization") and node.inputs[0] is beside.x):
            return None
        fixed = fixed_normalization(node)
        found = None if isinstance(fixed, Declined) else fixed
    if found is None or found[0].shape != (channels,):
        return None
    filters = np.tile(np.eye(inputs), (groups, 1)) * found[0][:, None]
    shape = (channels, inputs, *[1] * len(kernel))
    return _Branch(beside.x, filters.reshape(shape), found[1] + shift, {"group": groups})


def _place(inner: _Branch, outer: _Branch) -> list[slice] | None:
    """Return the taps of the outer window that read the same pixels as the inner one's."""
    rank, branches = outer.filters.ndim - 2, (inner, outer)
    if (
        inner.filters.ndim != outer.filters.ndim
        or inner.filters.shape[:2] != outer.filters.shape[:2]
        or inner.options.get("group", 1) != outer.options.get("group", 1)
        or inner.per_axis("strides", 1) != outer.per_axis("strides", 1)
        or any(x.options.get("auto_pad", "NOTSET") != "NOTSET" for x in branches)
    ):
        return None
    place, (inner_pads, outer_pads) = [], (x.per_axis("pads", 0, 2) for x in branches)
    for axis in range(rank):
        taps, most = (x.filters.shape[2 + axis] for x in branches)
        spacing, step = (x.per_axis("dilations", 1)[axis] for x in branches)
        before, after = (outer_pads[side] - inner_pads[side] for side in (axis, rank + axis))
        is_centred = before + (taps - 1) * spacing + after == (most - 1) * step
        if (
            min(before, after) < 0
            or not is_centred
            or before % step
            or (taps > 1 and spacing != step)
        ):
            return None
        place.append(slice(before // step, before // step + taps))
    return place

"""Move a pointwise convolution in front of an upsampling, where there are fewer pixels."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from convolt.graph.filters import pointwise_filters
from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, feeder, is_op
from convolt.graph.rules import Declined, Replace, Verdict, new_constant

_LEAST_GROWTH = 2


def convolve_before_upsampling(node: ir.Node, facts: Facts) -> Verdict:
    """Turn Conv(Resize(x)) into Resize(Conv(x)). After a Concat, the other parts are added.

    A Conv that feeds a BatchNormalization is left until that has been folded into it.
    """
    filters = pointwise_filters(node)
    source = feeder(node)
    if filters is None or source is None:
        return None
    is_joined = is_op(source, "Concat") and attributes(source)["axis"] in (1, 1 - filters.ndim)
    parts = [x for x in (source.inputs if is_joined else node.inputs[:1]) if x is not None]
    resizes = [part.producer() for part in parts]
    index = next((i for i, made in enumerate(resizes) if is_op(made, "Resize", "Upsample")), None)
    resize = None if index is None else resizes[index]
    if index is None or resize is None:
        return None
    if any(is_op(reader, "BatchNormalization") for reader in node.outputs[0].consumers()):
        return Declined("a normalisation follows")
    shapes = [facts.sizes(part) or [] for part in parts]
    counts = [count for shape in shapes for count in shape[1:2] if isinstance(count, int)]
    if len(counts) < len(parts) or sum(counts) != filters.shape[1]:
        return Declined("the channels of its input are not known")
    if len({(shape[0], *shape[2:]) for shape in shapes}) > 1:
        return Declined("the parts' sizes may differ, which an Add would not refuse")
    if len(filters) > 2 * counts[index]:
        return Declined(f"{len(filters)} channels would be resized instead of {counts[index]}")
    arguments = _upsampling_arguments(resize, facts, len(filters))
    if arguments is None:
        return Declined("the resize is not known to enlarge just the pixels")

    own = range(sum(counts[:index]), sum(counts[: index + 1]))
    rest, bias = parts[:index] + parts[index + 1 :], node.inputs[2:]
    weights = new_constant(filters.take(own, axis=1))
    small = ir.node("Conv", [resize.inputs[0], weights, *(() if rest else bias)])
    nodes = [small, ir.node(resize.op_type, [*small.outputs, *arguments], dict(resize.attributes))]
    if rest:
        joined = [ir.node("Concat", rest, {"axis": 1})] if rest[1:] else []
        image = joined[0].outputs[0] if joined else rest[0]
        large = ir.node("Conv", [image, new_constant(np.delete(filters, own, axis=1)), *bias])
        nodes += [*joined, large, ir.node("Add", [*large.outputs, *nodes[1].outputs])]
    return Replace(nodes[-1].outputs, nodes)


def _upsampling_arguments(
    resize: ir.Node, facts: Facts, channels: int
) -> list[ir.Value | None] | None:
    """Return the inputs after the first that enlarge an image of these channels in the same way."""
    options, (x, *arguments) = attributes(resize), resize.inputs
    is_cropped = options.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if (
        is_cropped
        or "axes" in options
        or options.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return None
    given = constant(resize.inputs[-1])
    if given is None or given.ndim != 1:
        return None
    scales, before = given.tolist(), [n for n in facts.sizes(x) or () if isinstance(n, int) and n]
    if len(arguments) == 3:
        if len(before) != len(given):
            return None
        scales = (given / before).tolist()
        arguments[-1] = new_constant(np.array([given[0], channels, *given[2:]], np.int64))
    return arguments if scales[:2] == [1, 1] and math.prod(scales) >= _LEAST_GROWTH else None

"""Read and change a convolution's constant weights, for the rewrites that rearrange them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.exactness import is_exact
from convolt.graph.nodes import attributes, constant, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Replace, Verdict, new_constant


def is_convolution(value: ir.Value) -> bool:
    return is_op(value.producer(), "Conv", "ConvTranspose")


def dense_filters(node: ir.Node | None) -> NDArray[np.float32] | None:
    """Return the filters of a Conv with one group, if rewrites may rearrange them."""
    if node is None or not is_op(node, "Conv") or is_exact(node.outputs[0]):
        return None
    filters = constant(node.inputs[1])
    if filters is None or filters.dtype != np.float32 or filters.ndim < 3 or not filters.size:
        return None
    return filters if attributes(node).get("group", 1) == 1 else None


def pointwise_filters(node: ir.Node | None) -> NDArray[np.float32] | None:
    """Return `dense_filters` if each pixel of the result depends on just that of the input."""
    filters = dense_filters(node)
    if node is None or filters is None:
        return None
    options = attributes(node)
    sides = (*filters.shape[2:], *options.get("strides", ()), *options.get("kernel_shape", ()))
    return filters if set(sides) == {1} and not any(options.get("pads", ())) else None


def constant_weights(
    node: ir.Node | None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
    """Return the filters and the bias of a float32 Conv, widened to be computed with."""
    if node is None or not is_op(node, "Conv"):
        return None
    arrays = [constant(value) for value in node.inputs[1:] if value is not None]
    filters, *bias = known = [array for array in arrays if array is not None] or [np.empty(0)]
    if len(known) < len(arrays) or filters.dtype != np.float32 or filters.ndim < 3:
        return None
    offsets = bias[0] if bias else np.zeros(len(filters))
    is_sound = filters.size and offsets.shape == filters.shape[:1]
    return (filters.astype(np.float64), offsets.astype(np.float64)) if is_sound else None


def rescaled(result: ir.Value, scale: NDArray[np.float64], shift: NDArray[np.float64]) -> Verdict:
    """Propose the convolution that gives result * scale + shift. Shared weights are copied.

    Scale and shift are single numbers, or have one per channel.
    """
    conv = result.producer()
    assert conv is not None
    if reason := why_needed_elsewhere(result):
        return Declined(reason)
    if is_exact(result):
        return Declined("a later node could tell that its sums were rounded differently")
    arrays = [constant(value) for value in conv.inputs[1:]]
    known = [array for array in arrays if array is not None]
    if len(known) < len(arrays):
        return Declined("the weights are not constant")
    filters, *bias = known
    if filters.dtype != np.float32:
        return Declined(f"scaled {filters.dtype} weights would be rounded differently")
    groups = attributes(conv).get("group", 1)
    channels = len(filters) if conv.op_type == "Conv" else filters.shape[1] * groups
    columns = [*bias, scale, shift] if scale.ndim else bias
    if (
        any(x.shape != (channels,) for x in columns)
        or groups < 1
        or len(filters) % groups
        or not filters.size
    ):
        return Declined(f"the numbers are not one per channel of {channels}")

    with np.errstate(all="ignore"):
        factors = np.broadcast_to(scale, channels).astype(np.float32)
        offsets = np.broadcast_to(shift + scale * sum(bias), channels).astype(np.float32)
    if not np.isfinite(factors).all():
        return Declined("its scale is not finite")
    weights = conv.inputs[1]
    if (factors != 1).any():
        if conv.op_type == "Conv":
            scaled = filters.reshape(channels, -1) * factors[:, None]
        else:
            by_group = filters.reshape(groups, len(filters) // groups, channels // groups, -1)
            scaled = by_group * factors.reshape(groups, 1, -1, 1)
        weights = new_constant(scaled.reshape(filters.shape))
    inputs = [conv.inputs[0], weights, new_constant(offsets)]
    return Replace.by(ir.node(conv.op_type, inputs, dict(conv.attributes), name=conv.name))

"""Fold BatchNormalization into the convolution before it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Replace, Verdict, new_constant


def fold_batch_norm(node: ir.Node, facts: Facts) -> Verdict:
    """Scale the filters and bias of a Conv or ConvTranspose. Shared weights are copied."""
    x = node.inputs[0] if is_op(node, "BatchNormalization") else None
    conv = None if x is None else x.producer()
    if x is None or conv is None or not is_op(conv, "Conv", "ConvTranspose"):
        return None
    if reason := why_needed_elsewhere(x):
        return Declined(reason)
    options = attributes(node)
    if options.get("training_mode") or len(node.outputs) > 1:
        return Declined("it uses the batch's own statistics")
    arrays = [constant(value) for value in (*node.inputs[1:], *conv.inputs[1:])]
    known = [array for array in arrays if array is not None]
    if len(known) < len(arrays):
        return Declined("the weights or statistics are not constant")
    statistics, (filters, *bias) = known[:4], known[4:]
    if filters.dtype != np.float32:
        return Declined(f"scaled {filters.dtype} weights would be rounded differently")

    groups = attributes(conv).get("group", 1)
    channels = len(filters) if conv.op_type == "Conv" else filters.shape[1] * groups
    if (
        any(array.shape != (channels,) for array in (*statistics, *bias))
        or groups < 1
        or len(filters) % groups
    ):
        return Declined(f"the statistics are not one per channel of {channels}")
    scale, shift = scale_and_shift(*statistics, epsilon=options.get("epsilon", 1e-5))
    if not np.isfinite(scale).all():
        return Declined("its scale is not finite")
    if conv.op_type == "Conv":
        scaled = filters.reshape(channels, -1) * scale[:, None].astype(np.float32)
    else:
        by_group = filters.reshape(groups, len(filters) // groups, channels // groups, -1)
        scaled = by_group * scale.reshape(groups, 1, -1, 1).astype(np.float32)
    inputs = [scaled.reshape(filters.shape), (shift + scale * sum(bias)).astype(np.float32)]
    return Replace.by(
        ir.node(
            conv.op_type,
            [conv.inputs[0], *map(new_constant, inputs)],
            dict(conv.attributes),
            name=conv.name,
        )
    )


def scale_and_shift(
    gain: NDArray[Any],
    offset: NDArray[Any],
    mean: NDArray[Any],
    variance: NDArray[Any],
    *,
    epsilon: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the a and b for which the normalisation is a * x + b."""
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance.astype(np.float64) + epsilon)
        return scale, offset - mean * scale

"""Average an image before the pointwise convolution that widens it, as feature pyramids allow."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.filters import pointwise_filters
from convolt.graph.infer import Facts
from convolt.graph.nodes import feeder, is_op
from convolt.graph.rules import Declined, Replace, Verdict


def pool_before_widening(node: ir.Node, facts: Facts) -> Verdict:
    """Turn GlobalAveragePool(Conv(x)) into Conv(GlobalAveragePool(x)).

    The wide image then has one reader fewer, and may never need to exist whole.
    """
    conv = feeder(node) if is_op(node, "GlobalAveragePool") else None
    filters = pointwise_filters(conv)
    if conv is None or filters is None:
        return None
    if len(filters) < filters.shape[1]:
        return Declined("the convolution narrows the image")
    means = ir.node("GlobalAveragePool", conv.inputs[:1])
    widened = ir.node("Conv", [*means.outputs, *conv.inputs[1:]])
    return Replace(widened.outputs, [means, widened])

"""Fold padding with zeros into the convolution after it, as models from TensorFlow need."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, feeder, is_op
from convolt.graph.rules import Declined, Replace, Verdict


def fold_pad(node: ir.Node, facts: Facts) -> Verdict:
    """Only Conv pads with zeros: pooling ignores its padding, so it is left alone."""
    pad = feeder(node) if is_op(node, "Conv") else None
    if pad is None or not is_op(pad, "Pad"):
        return None
    x, amounts, fill, axes = (*pad.inputs, None, None, None)[:4]
    options, own = attributes(pad), attributes(node)
    is_zero = fill is None or ((number := constant(fill)) is not None and not number.any())
    if options.get("mode", "constant") != "constant" or options.get("value") or not is_zero:
        return Declined("the padding is not zeros")
    if own.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return Declined(f"the convolution has auto_pad={own['auto_pad']}")
    given = options.get("pads") or facts.contents(amounts) or ()
    pads = [size for size in given if isinstance(size, int) and size >= 0]
    rank = len(pads) // 2
    if axes is not None or len(pads) != len(given) or rank < 3:
        return Declined("the pads are not fixed, non-negative and given for every axis")
    if any(pads[:2]) or any(pads[rank : rank + 2]):
        return Declined("it pads the batch or the channels")
    added = pads[2:rank] + pads[rank + 2 :]
    existing = own.get("pads") if own.get("auto_pad") != "VALID" else None
    if existing and len(existing) != len(added):
        return Declined(f"the convolution has {len(existing)} pads, not {len(added)}")
    total = [sum(pair) for pair in zip(added, existing or [0] * len(added), strict=True)]
    kept = {name: value for name, value in node.attributes.items() if name != "auto_pad"}
    return Replace.by(ir.node("Conv", [x, *node.inputs[1:]], kept | {"pads": total}))

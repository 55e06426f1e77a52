"""Multiply the weights of two linear layers in a row, where one layer is then less work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.filters import constant_weights, dense_filters, pointwise_filters
from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, feeder, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Verdict, new_constant
from convolt.graph.writer import Value, Writer

_MOST_WORK = 0.8  # of the two layers', since a deeper layer may lose a faster algorithm


class _First(NamedTuple):
    """The earlier layer, as a convolution."""

    filters: NDArray[np.float64]
    bias: NDArray[np.float64]
    options: dict[str, Any]
    image: Callable[[Writer], Value | None]
    nodes: list[ir.Node]


def compose_layers(node: ir.Node, facts: Facts) -> Verdict:
    """Turn a pointwise Conv of a Conv into one Conv.

    The first may also be a linear layer on tokens that then become an image, as in SegFormer.
    """
    weights = None if pointwise_filters(node) is None else constant_weights(node)
    if weights is None:
        return None
    first = _convolution(feeder(node)) or _on_tokens(feeder(node), facts)
    if first is None or weights[0].shape[1] != len(first.filters):
        return None
    for earlier in first.nodes:
        if reason := why_needed_elsewhere(earlier.outputs[0]):
            return Declined(reason)
    matrix = weights[0].reshape(weights[0].shape[:2])
    outputs, between, depth = len(matrix), len(first.filters), first.filters[0].size
    if depth * outputs > _MOST_WORK * between * (depth + outputs):
        return Declined(f"the {between} channels between them save arithmetic")
    with np.errstate(all="ignore"):
        filters = np.tensordot(matrix, first.filters, 1).astype(np.float32)
        bias = (matrix @ first.bias + weights[1]).astype(np.float32)
    if not (np.isfinite(filters).all() and np.isfinite(bias).all()):
        return Declined("the weights are not finite")
    w = Writer(node, facts.opsets[""])
    inputs = first.image(w), new_constant(filters), new_constant(bias)
    return w.replacement([w.op("Conv", *inputs, **first.options)])


def _convolution(node: ir.Node | None) -> _First | None:
    weights = None if dense_filters(node) is None else constant_weights(node)
    if node is None or weights is None:
        return None
    return _First(*weights, attributes(node), lambda _: node.inputs[0], [node])


def _on_tokens(reshape: ir.Node | None, facts: Facts) -> _First | None:
    """Match Reshape(Transpose(x @ weights + bias)), from [N, tokens, C] to [N, C, *spatial]."""
    turn = feeder(reshape)
    add = feeder(turn)
    if not (reshape and turn and add and is_op(reshape, "Reshape") and is_op(add, "Add")):
        return None
    if not is_op(turn, "Transpose") or attributes(turn).get("perm") != (0, 2, 1):
        return None
    sums, offsets = sorted(add.inputs, key=lambda x: constant(x) is not None)
    product = None if sums is None else sums.producer()
    if product is None or not is_op(product, "MatMul"):
        return None
    x, matrix, bias = product.inputs[0], constant(product.inputs[1]), constant(offsets)
    tokens, image = facts.sizes(turn.outputs[0]), facts.sizes(reshape.outputs[0])
    if matrix is None or bias is None or matrix.ndim != 2 or bias.shape != matrix.shape[1:]:
        return None
    if not (tokens and image and tokens[:2] == image[:2] and matrix.size):
        return None

    def as_image(w: Writer) -> Value:
        shape = reshape.inputs[1]
        assert shape is not None
        sizes = w.slice(shape, 0, 0, 1), [len(matrix)], w.slice(shape, 0, 2, len(image))
        turned = w.op("Transpose", x, perm=[0, 2, 1])
        return w.op("Reshape", turned, w.op("Concat", *sizes, axis=0), **attributes(reshape))

    filters = matrix.T.reshape(*matrix.shape[::-1], *[1] * (len(image) - 2)).astype(np.float64)
    return _First(filters, bias.astype(np.float64), {}, as_image, [reshape, turn, add, product])

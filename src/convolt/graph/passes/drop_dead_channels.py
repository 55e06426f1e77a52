"""Drop the channels between two convolutions that training or pruning has left unused."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.filters import dense_filters
from convolt.graph.infer import Facts
from convolt.graph.nodes import OWN_DOMAIN, constant, feeder, why_needed_elsewhere
from convolt.graph.rules import Declined, Replace, Verdict, new_constant

_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "Elu", "Sigmoid", "Tanh"}
_ACTIVATIONS |= {"Swish", "HardSwish", "Gelu", "Mish"}
_KEPT_MULTIPLE = 16  # kernels would compute the rest of a vector anyway


def drop_dead_channels(node: ir.Node, facts: Facts) -> Verdict:
    """In Conv, activation, Conv, remove the channels for which the second has no weights.

    Denormal weights count as none, since the kernels flush them.
    """
    filters = dense_filters(node)
    activation = feeder(node)
    if filters is None or activation is None or activation.op_type not in _ACTIVATIONS:
        return None
    first = feeder(activation)
    first_filters = dense_filters(first)
    if first is None or first_filters is None or activation.domain not in ("", OWN_DOMAIN):
        return None
    # Looking at one filter first spares most layers a pass over all their weights.
    is_dead = _is_nothing(filters[:1])
    is_dead = _is_nothing(filters) if is_dead.sum() >= _KEPT_MULTIPLE else is_dead[:0]
    kept = max(1, -(-(filters.shape[1] - is_dead.sum()) // _KEPT_MULTIPLE)) * _KEPT_MULTIPLE
    if kept >= filters.shape[1] or len(first_filters) != filters.shape[1]:
        return None
    if reason := why_needed_elsewhere(first.outputs[0]) or why_needed_elsewhere(
        activation.outputs[0]
    ):
        return Declined(reason)
    bias = [array for array in map(constant, first.inputs[2:]) if array is not None]
    if [array.shape for array in bias] != [is_dead.shape] * len(first.inputs[2:]):
        return Declined("the bias is not a constant with one number per channel")
    live = np.sort(np.argsort(is_dead, kind="stable")[:kept])
    narrowed = _copy(
        first, first.inputs[0], *(new_constant(x[live]) for x in (first_filters, *bias))
    )
    activated = _copy(activation, narrowed.outputs[0], *activation.inputs[1:])
    second = _copy(
        node, activated.outputs[0], new_constant(filters.take(live, 1)), *node.inputs[2:]
    )
    return Replace(second.outputs, [narrowed, activated, second])


def _is_nothing(filters: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return, for each input channel, whether all its weights are zero or denormal."""
    is_small = abs(filters) < np.finfo(np.float32).smallest_normal
    return np.asarray(is_small.all(axis=(0, *range(2, filters.ndim))))


def _copy(node: ir.Node, *inputs: ir.Value | None) -> ir.Node:
    return ir.node(node.op_type, inputs, dict(node.attributes), domain=node.domain, name=node.name)

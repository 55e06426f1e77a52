"""Evaluate nodes whose inputs are all constant."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from convolt.errors import InputError, ModelError, ShapeError
from convolt.graph.control import fixed_sizes
from convolt.graph.evaluation import HostNode, can_evaluate, prefers_kernel
from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, blaming, constant, is_deterministic, is_op, reads
from convolt.graph.rules import Declined, Replace, Verdict, new_constant
from convolt.graph.steps import is_packed_weight
from convolt.limits import MOST_FOLDED_BYTES, check_limit

_MOST_RESIZED = 2**22  # elements
_KEPT_QUANTISED = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT32)


def fold_constants(node: ir.Node, facts: Facts) -> Verdict:
    """Fold any operator that gives numeric tensors and is not random."""
    if any(constant(value) is None for value in reads(node)):
        return None
    if is_packed_weight(node):
        return None  # its readers decide
    if prefers_kernel(node) and not _is_small_resize(node):
        return Declined("it is left to its kernel")
    if not can_evaluate(node, facts.opsets):
        return Declined("it must be expanded first")
    is_bytes = is_op(node, "DequantizeLinear") and reads(node)[0].dtype in _KEPT_QUANTISED
    if is_bytes and not attributes(node).get("block_size"):
        return Declined("engines with integer kernels need the weights as they are")
    if not is_deterministic(node):
        return Declined("it is random")
    for value in node.outputs:
        if not value.name:
            continue
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            return Declined(f"{value.name} is not a tensor of numbers")
    evaluate, arguments = (
        HostNode(node, facts.opsets),
        [constant(value) for value in reads(node)],
    )
    with blaming(node):
        facts.folded_bytes += evaluate.result_bytes(arguments)
        check_limit(
            "the size in bytes of all folded constants", facts.folded_bytes, MOST_FOLDED_BYTES
        )
    try:
        results = dict(zip(evaluate.outputs, evaluate(arguments), strict=True))
    except (InputError, ShapeError) as error:
        raise ModelError(str(error)) from error  # no feed could avoid it
    folded = {}
    for value, result in results.items():
        assert value.dtype is not None
        with np.errstate(over="ignore"):
            array = np.asarray(result, value.dtype.numpy(), order="C")
        if array.dtype != result.dtype and (np.isinf(array) != np.isinf(result)).any():
            return Declined(f"{value.name} would overflow {array.dtype}")
        folded[value] = new_constant(array)
    return Replace([folded.get(value, value) for value in node.outputs])


def _is_small_resize(node: ir.Node) -> bool:
    """Transformers resize their position embeddings, which is worth doing only once."""
    sizes = fixed_sizes(node.outputs[0]) if is_op(node, "Resize") else None
    if sizes is None or None in sizes:
        return False
    return math.prod(size or 1 for size in sizes) <= _MOST_RESIZED

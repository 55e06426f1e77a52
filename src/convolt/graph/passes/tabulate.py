"""Replace a function from bytes to bytes by the table of its 256 results."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.evaluation import HostNode, can_evaluate
from convolt.graph.infer import Facts
from convolt.graph.nodes import OWN_DOMAIN, constant, is_own, reads
from convolt.graph.rules import Verdict, new_constant
from convolt.graph.writer import Writer
from convolt.kernels.epilogue.functions import FUNCTIONS

_MOST_NODES = 16


def tabulate(node: ir.Node, facts: Facts) -> Verdict:
    """Take element-wise nodes that end in a quantiser, and read one tensor and single numbers.

    A mere change of scale is left alone, since that is as quick to compute.
    """
    if not is_own(node, "Quantize"):
        return None
    nodes: dict[ir.Node, None] = {}
    source = _trace(node, nodes, facts)
    if source is None or len(nodes) <= 2 or source.shape is None:
        return None
    if node.outputs[0].shape is None or len(source.shape) != len(node.outputs[0].shape):
        return None
    values: dict[ir.Value, NDArray[Any]] = {source: np.arange(256, dtype=np.uint8)}
    for step in nodes:
        host = HostNode(step, facts.opsets)
        (values[step.outputs[0]],) = host([values.get(x, constant(x)) for x in host.inputs])
    w, table = Writer(node, facts.opsets[""]), values[node.outputs[0]].ravel()
    return w.replacement([w.own("LookUp", source, new_constant(table))])


def _trace(
    node: ir.Node, nodes: dict[ir.Node, None], facts: Facts, depth: int = 0
) -> ir.Value | None:
    """Add a node and what it is computed from, in order. Return the bytes at which all begins."""
    is_known = node.domain in ("", OWN_DOMAIN) and node.op_type in FUNCTIONS
    if not (is_known and can_evaluate(node, facts.opsets)) or len(nodes) + depth > _MOST_NODES:
        return None
    sources: set[ir.Value | None] = set()
    for value in node.inputs[:1] if is_own(node, "LookUp") else reads(node):
        assert value is not None
        array, producer = constant(value), value.producer()
        if array is not None:
            sources |= set() if array.size == 1 else {None}
        elif value.dtype == ir.DataType.UINT8 and not is_own(producer, "LookUp"):
            sources.add(value)
        else:
            sources.add(_trace(producer, nodes, facts, depth + 1) if producer else None)
        if None in sources or len(sources) > 1:
            return None
    nodes[node] = None
    return next(iter(sources), None)

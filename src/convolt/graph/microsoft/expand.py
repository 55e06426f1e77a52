"""Apply an expansion to a node. Inference has no schema for it, so this must come first."""

from __future__ import annotations

import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.infer import Facts
from convolt.graph.microsoft.registry import EXPANSIONS
from convolt.graph.nodes import attributes, blaming, reads
from convolt.graph.rules import Replace
from convolt.graph.writer import Writer


def expand_microsoft(node: ir.Node, facts: Facts) -> Replace:
    """Return standard nodes of the model's opset, or refuse the node by what it asks for."""
    with blaming(node):
        return _expanded(node, _writer(node, facts))


def infer_expansion(node: ir.Node, facts: Facts) -> None:
    """Describe a node's outputs and leave it in place, as guessing a loop's sizes needs."""
    writer = _writer(node, facts)
    try:
        replacement = _expanded(node, writer)
    except ModelError:
        replacement = Replace(node.outputs)  # expand_microsoft will say what is wrong
    for value in node.outputs:
        value.shape = None
    for inner in replacement.nodes:
        inner.name = node.name
        for value in (*reads(inner), *inner.outputs):
            value.name = value.name or f"{node.name}/{id(value)}"
        facts.infer(inner, may_not_run=True)
    for old, new in zip(node.outputs, replacement.values, strict=True):
        old.type, old.shape = new.type, new.shape
    writer.abandon()


def _writer(node: ir.Node, facts: Facts) -> Writer:
    """Numbers take the type of the first input of floats."""
    floats = (x.dtype for x in reads(node) if x.dtype and x.dtype.is_floating_point())
    return Writer(node, facts.opsets[""], next(floats, ir.DataType.FLOAT))


def _expanded(node: ir.Node, writer: Writer) -> Replace:
    entry = EXPANSIONS[node.domain, node.op_type]
    written = entry.write(writer, *entry.arguments(node), **attributes(node))
    results = [written] if isinstance(written, ir.Value) else written
    values = list(node.outputs)
    for position in filter(writer.is_wanted, range(len(values))):
        if position >= len(results):
            name = dict(enumerate(entry.refused_outputs, len(results))).get(position, "unknown")
            raise ModelError(f"its output {position} ({name}) is not supported")
        values[position] = results[position]
    return writer.replacement(values)

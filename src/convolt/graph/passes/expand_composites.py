"""Spell a composite operator by its function body in ONNX, so that kernels can run it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from convolt.graph.evaluation import host_operator_of
from convolt.graph.infer import Facts
from convolt.graph.nodes import bodies, captured, has_body
from convolt.graph.rules import Declined, Replace, Verdict


def expand_composites(node: ir.Node, facts: Facts) -> Verdict:
    """Leave alone what has a host operator, as all that has a kernel does."""
    operator = host_operator_of(node, facts.opsets)
    if operator is not None and not operator.prefers_body:
        return None
    schema = onnx.defs.get_schema(node.op_type, facts.opsets[node.domain], node.domain)
    if not has_body(schema):
        return None
    proto = ir.serde.serialize_node(node)
    types = [onnx.TypeProto() if v is None else ir.to_proto(v).type for v in node.inputs]
    function = _body(schema, facts.opsets[node.domain], proto, types)
    if not function.node:
        return Declined("ONNX has no body for these attributes, types and ranks")
    defaults = {name: formal.default_value for name, formal in schema.attributes.items()}
    _bind(function.node, defaults | {given.name: given for given in proto.attribute})
    return _instantiated(function, node)


def _body(
    schema: Any, opset: int, node: onnx.NodeProto, types: list[onnx.TypeProto]
) -> onnx.FunctionProto:
    """Return the newest body that the opset allows, or an empty one.

    ONNX adds a body whenever an opset changes how an operator in the last one is written.
    """
    typed = schema.context_dependent_function_opset_versions
    version = max((v for v in (*schema.function_opset_versions, *typed) if v <= opset), default=0)
    if version not in typed:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    try:
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    except Exception:  # C++ exceptions arrive as many types
        data = b""
    return onnx.FunctionProto.FromString(data)


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Replace references to the operator's attributes by their values."""
    for node in nodes:
        for attribute in list(node.attribute):
            _bind(attribute.g.node, given)
            if not attribute.ref_attr_name:
                continue
            name, value = attribute.name, given.get(attribute.ref_attr_name)
            if value is None or not value.type:
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(value)
                attribute.name = name


def _instantiated(function: onnx.FunctionProto, node: ir.Node) -> Replace:
    """Return the nodes of a body that the node's outputs need, reading the node's inputs."""
    wanted = {v: name for v, name in zip(node.outputs, function.output, strict=False) if v.name}
    # A graph in an attribute, as of SequenceMap, may read the model's values by their names.
    sources: dict[str, ir.Value | None] = {
        str(value.name): value for held in bodies(node).values() for value in captured(held)
    }
    sources.update(itertools.zip_longest(function.input, node.inputs[: len(function.input)]))
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (sources, wanted.values())
    )
    graph = ir.from_proto(onnx.helper.make_graph(function.node, "body", inputs, outputs))
    common.RemoveUnusedNodesPass()(ir.Model(graph, ir_version=onnx.IR_VERSION))
    results, nodes = dict(zip(wanted, graph.outputs, strict=True)), list(graph)
    local = [value for inner in graph.all_nodes() for value in inner.outputs]
    local += [value for held in graph.subgraphs() for value in held.inputs]
    for formal, source in zip(graph.inputs, sources.values(), strict=True):
        for reader, position in tuple(formal.uses()):
            reader.replace_input_with(position, source)
    graph.outputs.clear()
    graph.remove(nodes)
    for number, value in enumerate(local):
        if value.name:
            value.name = f"{next(iter(wanted)).name}/{number}"
    for inner in nodes:
        inner.name = None  # the driver names them after the node
    return Replace([results.get(old, old) for old in node.outputs], nodes)

"""Spell an operator that convolt does not implement by the function body that ONNX gives it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from convolt.errors import ModelError
from convolt.graph.evaluation import host_operator_of
from convolt.graph.infer import Facts
from convolt.graph.nodes import blaming, reads
from convolt.graph.rules import Replace, Verdict


def expand_composites(node: ir.Node, facts: Facts) -> Verdict:
    """Expand what has a body and no host operator. All that has a kernel has one of those too."""
    if host_operator_of(node, facts.opsets) is not None:
        return None
    schema = onnx.defs.get_schema(node.op_type, facts.opsets[node.domain], node.domain)
    if not is_composite(schema):
        return None
    with blaming(node):
        function = _body(node, schema, facts.opsets.get("", 0))
    given = {name: formal.default_value for name, formal in schema.attributes.items()}
    _bind(
        function.node, given | {attribute.name: attribute for attribute in _proto(node).attribute}
    )
    return _instantiated(function, node)


def is_composite(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _proto(node: ir.Node) -> onnx.NodeProto:
    return ir.serde.serialize_node(node)


def _body(node: ir.Node, schema: Any, opset: int) -> onnx.FunctionProto:
    """ONNX writes a new body for each opset that changes the meaning of an operator in the last."""
    plain, typed = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    # The bodies of other domains are numbered by those domains' opsets.
    usable = [version for version in (*plain, *typed) if node.domain or version <= opset]
    if not usable:
        raise ModelError(f"ONNX defines it only from opset {min(*plain, *typed, 1000)}")
    version = max(usable)
    if version not in typed:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    if any(value is not None and value.type is None for value in node.inputs):
        raise ModelError("the types of its inputs must be known")
    types = [onnx.TypeProto() if v is None else ir.to_proto(v).type for v in node.inputs]
    try:
        data = schema.get_context_dependent_function_with_opset_version(
            version, _proto(node).SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    except Exception as error:  # C++ exceptions arrive as many types
        raise ModelError(str(error).partition("\n")[0]) from error
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    return function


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
    wanted = {
        old: name for old, name in zip(node.outputs, function.output, strict=False) if old.name
    }
    # A body that is an attribute, as of SequenceMap, may read values of the model.
    captured = {str(value.name): value for value in reads(node) if value not in node.inputs}
    sources = captured | dict(
        zip(function.input, (*node.inputs, *[None] * len(function.input)), strict=False)
    )
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (sources, wanted.values())
    )
    graph = ir.serde.deserialize_graph(
        onnx.helper.make_graph(function.node, "body", inputs, outputs)
    )
    common.RemoveUnusedNodesPass()(ir.Model(graph, ir_version=onnx.IR_VERSION))
    results, nodes = dict(zip(wanted, graph.outputs, strict=True)), list(graph)
    local = [value for inner in graph.all_nodes() for value in inner.outputs]
    local += [value for body in graph.subgraphs() for value in body.inputs]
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

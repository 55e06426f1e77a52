"""Read a model, check it, and bring it into one standard form."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from convolt.data_files import data_folders
from convolt.errors import ModelError
from convolt.graph.external_data import proto_nodes, read_external_data
from convolt.graph.microsoft import advice_on, is_microsoft
from convolt.graph.nodes import describe, is_op
from convolt.limits import DEEPEST_NESTING, HIGHEST_RANK, MOST_NODES, check_limit

Source = str | os.PathLike[str] | bytes

# onnx-ir would print what it finds wrong with a model, which the errors below say better.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

OLDEST_OPSET = 7
_OPSET_FOR_EXPANSIONS = 17  # for a model with no standard operator of its own
_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input


def load(
    source: Source,
    data_folder: str | None = None,
    edit: Callable[[onnx.ModelProto], None] | None = None,
) -> ir.Model:
    """Return a checked model with no functions, Constant nodes or dead nodes.

    External data is read from data_folder, or else from beside the model's file. Edit may change
    the model before that.
    """
    proto = _parse(source)
    _shorten_standard_domain(proto)
    _check_nodes(proto)
    if edit is not None:
        edit(proto)
    _refuse_maps(proto)
    read_external_data(proto, data_folders(source, data_folder))
    try:
        model = ir.from_proto(proto)
        for node in model.graph.all_nodes():
            node.name = node.name or next((value.name for value in node.outputs), None)
        common.InlinePass()(model)
        model.functions.clear()
        _check_opset(model)
        _check_operators(model)
        _check_wiring(model)
        _check_initializers(model)
        _spell_out_clip_bounds(model)
        if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
            freeze_defaults(model, overridden=frozenset())
        for body in model.graph.subgraphs():
            # Old files list a body's weights among its inputs, which nothing could feed.
            for value in [value for value in body.inputs if value.is_initializer()]:
                body.inputs.remove(value)
        ir.passes.Sequential(
            common.TopologicalSortPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            common.RemoveUnusedNodesPass(),
            common.NameFixPass(),
        )(model)
        _unname_omitted_caches(model)
    except ModelError:
        raise
    except (ValueError, TypeError, RuntimeError, ir.serde.SerdeError) as error:
        raise ModelError(f"the model is invalid: {_root_cause(error)}") from error
    return model


def freeze_defaults(model: ir.Model, overridden: frozenset[str]) -> None:
    """Make each input that has a default a constant or, if it is overridden, a plain input."""
    graph = model.graph
    for value in [value for value in graph.inputs if value.is_initializer()]:
        if value.name in overridden:
            del graph.initializers[value.name]
            value.const_value = None
        else:
            graph.inputs.remove(value)


def _parse(source: Source) -> onnx.ModelProto:
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"a model must be a path or bytes, got {type(source).__name__}")
    name = "the model" if isinstance(source, bytes) else os.fspath(source)
    try:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        proto = onnx.load_model_from_string(data)
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror or error}") from error
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX file, or is truncated") from error
    except ValueError as error:
        raise ModelError(f"cannot read {name!r}: {error}") from error
    if not data:
        raise ModelError(f"{name} is empty")
    if not proto.graph.output:
        raise ModelError(f"{name} is not an ONNX model, or is truncated: it has no outputs")
    # onnx-ir lets any later declaration of a name overwrite that of an input.
    inputs = {declared.name: declared for declared in proto.graph.input}
    for declared in (*proto.graph.output, *proto.graph.value_info):
        if declared.name in inputs:
            declared.CopyFrom(inputs[declared.name])
    return proto


def _shorten_standard_domain(proto: onnx.ModelProto) -> None:
    """Spell it "" everywhere. If it is imported twice, the last counts, as in ONNX Runtime."""
    imports = [*proto.opset_import, *(opset for f in proto.functions for opset in f.opset_import)]
    owners: list[Any] = [*imports, *proto.functions, *proto_nodes(proto)]
    for owner in owners:
        if owner.domain == "ai.onnx":
            owner.domain = ""


def _spell_out_clip_bounds(model: ir.Model) -> None:
    """As attributes they default to the range of float32, and as inputs to that of their type."""
    for node in model.graph.all_nodes():
        if is_op(node, "Clip"):
            for name, formal in onnx.defs.get_schema(
                "Clip", model.opset_imports[""]
            ).attributes.items():
                node.attributes.setdefault(name, ir.AttrFloat32(name, formal.default_value.f))


def _unname_omitted_caches(model: ir.Model) -> None:
    """NameFixPass names omitted outputs, and onnx refuses these beside nonpad_kv_seqlen."""
    for node in model.graph.all_nodes():
        caches = node.outputs[1:3] if is_op(node, "Attention") and not any(node.inputs[4:6]) else ()
        if not any(value.uses() or value.is_graph_output() for value in caches):
            for value in caches:
                value.name = ""


def _refuse_maps(proto: onnx.ModelProto) -> None:
    for declared in (*proto.graph.input, *proto.graph.output):
        kind = declared.type
        while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, field).elem_type
        if field == "map_type":
            users = [n.op_type for n in proto.graph.node if declared.name in (*n.input, *n.output)]
            raise ModelError(
                f"convolt does not support maps, such as {declared.name!r} "
                f"of {', '.join(users) or 'the model'}"
            )


def _check_nodes(proto: onnx.ModelProto) -> None:
    """Check nodes and nesting as they will be once functions are inlined, without doing so."""
    functions = {(f.domain, f.name, f.overload): f.node for f in proto.functions}
    pending, count = [(proto.graph.node, 0)], 0
    while pending:
        nodes, depth = pending.pop()
        count += len(nodes)
        check_limit("the number of nodes", count, MOST_NODES)
        check_limit("the nesting of subgraphs and functions", depth, DEEPEST_NESTING)
        for node in nodes:
            # Protobuf gives bytes for text that is not UTF-8.
            texts = (
                node.name,
                node.op_type,
                node.domain,
                *node.input,
                *node.output,
                *(a.name for a in node.attribute),
            )
            if any(isinstance(text, bytes) for text in texts):
                raise ModelError(
                    f"the node {node.name!r} has a name that is not UTF-8; is the file damaged?"
                )
            bodies: list[Any] = [
                graph.node for given in node.attribute for graph in (given.g, *given.graphs)
            ]
            bodies.append(functions.get((node.domain, node.op_type, node.overload)))
            pending += [(body, depth + 1) for body in bodies if body]


def _check_opset(model: ir.Model) -> None:
    opset, newest = model.opset_imports.get(""), onnx.defs.onnx_opset_version()
    if not model.opset_imports:
        raise ModelError("the model declares no opset; is the file truncated?")
    if opset is None or OLDEST_OPSET <= opset <= newest:
        return

    def is_unchanged(node: ir.Node) -> bool:
        is_old = onnx.defs.has(node.op_type, OLDEST_OPSET, node.domain)
        return (
            is_old
            and onnx.defs.get_schema(node.op_type, OLDEST_OPSET, node.domain).since_version <= opset
        )

    if opset > newest or not all(map(is_unchanged, model.graph.all_nodes())):
        raise ModelError(
            f"the model uses opset {opset}; convolt runs {OLDEST_OPSET} to {newest}, "
            f"the newest that onnx {onnx.__version__} knows"
        )


def _check_operators(model: ir.Model) -> None:
    def is_known(node: ir.Node) -> bool:
        version = model.opset_imports.get(node.domain, 0)
        is_standard = onnx.defs.has(node.op_type, version, node.domain)
        return is_standard or is_microsoft(node, model.opset_imports)

    unknown = {
        f"{node.domain}.{node.op_type}".removeprefix(".")
        for node in model.graph.all_nodes()
        if not is_known(node)
    }
    if unknown:
        names = ", ".join(sorted(unknown))
        raise ModelError(f"the model uses unknown operators: {names}{advice_on(unknown)}")
    if any(is_microsoft(node, model.opset_imports) for node in model.graph.all_nodes()):
        model.opset_imports.setdefault("", _OPSET_FOR_EXPANSIONS)


def _check_wiring(model: ir.Model) -> None:
    def is_defined(value: ir.Value) -> bool:
        return value.producer() is not None or value.is_graph_input() or value.is_initializer()

    for node in model.graph.all_nodes():
        for name, attribute in node.attributes.items():
            if attribute.value is None or isinstance(attribute.value, bytes):
                raise ModelError(f"the attribute {name!r} of {describe(node)} is damaged")
        for value in node.inputs:
            if value is not None and not is_defined(value):
                raise ModelError(f"{describe(node)} reads {value.name!r}, which nothing defines")
    for value in (value for graph in model.graphs() for value in graph.outputs):
        if not is_defined(value):
            raise ModelError(f"nothing defines the output {value.name!r}")
    for value in model.graph.inputs:
        if value.type is None:
            raise ModelError(f"the input {value.name!r} has no type")
        check_limit(f"the rank of the input {value.name!r}", len(value.shape or ()), HIGHEST_RANK)


def _check_initializers(model: ir.Model) -> None:
    """Decode each tensor once, so that the file's bytes can be freed."""
    constants = [node for node in model.graph.all_nodes() if "value" in node.attributes]
    for node in constants:
        if node.attributes["value"].type == ir.AttributeType.TENSOR:
            tensor = _decoded(node.attributes["value"].as_tensor(), describe(node))
            node.attributes["value"] = ir.AttrTensor("value", tensor)
    for name, value in (item for graph in model.graphs() for item in graph.initializers.items()):
        if value.const_value is not None:
            value.const_value = _decoded(value.const_value, f"the initializer {name!r}")


def _decoded(tensor: ir.TensorProtocol, owner: str) -> ir.TensorProtocol:
    check_limit(f"the rank of {owner}", len(tensor.shape), HIGHEST_RANK)
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    try:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    except ValueError as error:
        raise ModelError(f"the data of {owner} does not fit its shape {tensor.shape}") from error


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)

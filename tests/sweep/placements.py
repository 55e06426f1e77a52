"""Models that hold a drawn node: at the top level, in a branch, in a loop and on constants."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.sweep.draw import Draw, Value
from tests.sweep.values import code_of

Types = dict[str, onnx.TypeProto]

TRIPS = 2


class Builder:
    """A model under construction, with its feeds."""

    def __init__(self, d: Draw) -> None:
        self.opsets = {"": 17, d.schema.domain: d.opset}
        self.nodes, self.inputs, self.initializers, self.feeds = [], [], [], {}

    def add(self, op: str, inputs, outputs, **attributes) -> None:
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))

    def feed(self, name: str, value: Value, shape=None) -> None:
        self.inputs.append(helper.make_value_info(name, type_of(value, shape)))
        self.feeds[name] = value.data

    def constant(self, name: str, value: Value) -> None:
        """Make a value from initializers. A map can only be fed."""
        data, dtype = value.data, value.dtype
        if isinstance(data, dict):
            self.feed(name, value)
        elif data is None:
            self.add("Optional", [], [name], type=type_of(Value(None, dtype)))
        elif value.is_optional:
            self.constant(f"{name}_held", Value(data, dtype))
            self.add("Optional", [f"{name}_held"], [name])
        elif isinstance(data, np.ndarray):
            self.initializers.append(numpy_helper.from_array(data, name))
        elif data:
            parts = [f"{name}_{index}" for index in range(len(data))]
            self.initializers += map(numpy_helper.from_array, data, parts)
            self.add("SequenceConstruct", parts, [name])
        else:
            self.add("SequenceEmpty", [], [name], dtype=code_of(dtype))

    def model(self, outputs: Types) -> onnx.ModelProto:
        graph = _graph(self.nodes, {}, outputs)
        graph.input.extend(self.inputs)
        graph.initializer.extend(self.initializers)
        imports = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)


@dataclass(frozen=True)
class Placed:
    model: onnx.ModelProto
    feeds: dict
    expect: Callable[[list], list] = list
    """From the results of the bare node to those of this model."""


def type_of(value: Value, shape=None) -> onnx.TypeProto:
    kind = helper.make_tensor_type_proto(code_of(value.dtype), shape)
    if isinstance(value.data, list):
        kind = helper.make_sequence_type_proto(kind)
    if isinstance(value.data, dict):
        is_text = isinstance(next(iter(value.data)), str)
        kind = helper.make_map_type_proto(
            TensorProto.STRING if is_text else TensorProto.INT64, kind
        )
    return helper.make_optional_type_proto(kind) if value.is_optional else kind


def result_types(d: Draw) -> Types:
    """Return the types of the node's results, without shapes. Raise if ONNX finds it invalid."""
    b, node = Builder(d), d.node()
    for name, value in d.named_values().items():
        b.feed(name, value)
    b.nodes.append(node)
    # Without a rule of its own a node is inferred through its definition, which may be float32's.
    is_strict = d.schema.has_type_and_shape_inference_function
    inferred = onnx.shape_inference.infer_shapes(b.model({}), is_strict, is_strict)
    found = {info.name: info.type for info in inferred.graph.value_info}
    types = {}
    for position, name in enumerate(node.output):
        if name and name not in found:  # a few schemas infer nothing
            dtype = d.dtype(d.schema.outputs[position].type_str)
            found[name] = helper.make_tensor_type_proto(code_of(dtype), None)
        if name:
            types[name] = found[name]
            innermost(types[name]).ClearField("shape")
    return types


def innermost(kind: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """Return the tensor type within sequences, optionals and maps."""
    field = kind.WhichOneof("value")
    inner = getattr(kind, field)
    if field == "tensor_type":
        return inner
    return innermost(inner.value_type if field == "map_type" else inner.elem_type)


def at_top_level(d: Draw, results: Types) -> Placed:
    """Also ask for each result's shape, which may be folded from what was inferred."""
    b = _with_inputs(d)
    b.nodes.append(d.node())
    measured = [name for name, kind in results.items() if _takes("Shape", b, kind)]
    for name in measured:
        b.add("Shape", [name], [f"{name}_shape"])
    shapes = {f"{name}_shape": _tensor(TensorProto.INT64) for name in measured}

    def expect(values):
        named = dict(zip(results, values, strict=True))
        return [*values, *(np.array(named[name].shape, np.int64) for name in measured)]

    return Placed(b.model(results | shapes), b.feeds, expect)


def on_constants(d: Draw, results: Types) -> Placed:
    b = Builder(d)
    for name, value in d.named_values().items():
        b.constant(name, value)
    b.nodes.append(d.node())
    return Placed(b.model(results), b.feeds)


def in_branch(d: Draw, results: Types) -> Placed | None:
    b = _with_inputs(d)
    if not all(_takes("If", b, kind) for kind in results.values()):
        return None
    branch = _graph([d.node()], {}, results)
    outputs = {f"if_{name}": kind for name, kind in results.items()}
    b.feed("taken", _value(d.chance()), [])
    b.add("If", ["taken"], outputs, then_branch=branch, else_branch=branch)
    return Placed(b.model(outputs), b.feeds)


def in_loop(d: Draw, results: Types) -> Placed | None:
    """The loop stacks the results that are tensors, and carries those that are sequences."""
    b, node = _with_inputs(d), d.node()
    if not all(_takes("Loop", b, k) and not k.HasField("optional_type") for k in results.values()):
        return None
    sequences = {name: kind for name, kind in results.items() if kind.HasField("sequence_type")}
    if not all(_takes("SequenceEmpty", b, kind) for kind in sequences.values()):
        return None
    b.feed("trips", _value(TRIPS), [])
    b.constant("always", _value(True))
    # The first input is carried, so that it is new in each trip. Old loops must carry something.
    first = d.inputs[0] if d.inputs else None
    if first and _takes("Loop", b, type_of(first)) and not first.is_optional:
        starts, carried_type, node.input[0] = ["x0"], type_of(first), "carried"
    else:
        starts, carried_type = ["trips"], _tensor(TensorProto.INT64)
    for name, kind in sequences.items():
        b.add("SequenceEmpty", [], [f"no_{name}"], dtype=innermost(kind).elem_type)
        starts.append(f"no_{name}")
    flag = _tensor(TensorProto.BOOL, [])
    body_inputs = {"trip": _tensor(TensorProto.INT64, []), "going": flag, "carried": carried_type}
    body_inputs |= {f"last_{name}": kind for name, kind in sequences.items()}
    nodes = [helper.make_node("Identity", ["going"], ["going_on"]), node]
    ordered = sequences | results
    body = _graph(nodes, body_inputs, {"going_on": flag, "carried": carried_type} | ordered)
    b.add("Loop", ["trips", "always", *starts], ["end", *(f"all_{n}" for n in ordered)], body=body)

    def expect(values):
        return [v if isinstance(v, list) else np.stack([v] * TRIPS) for v in values]

    outputs = {f"all_{name}": kind for name, kind in results.items()}
    return Placed(b.model(outputs), b.feeds, expect)


PLACEMENTS = {"top": at_top_level, "constant": on_constants, "if": in_branch, "loop": in_loop}


def _with_inputs(d: Draw) -> Builder:
    """Feed some inputs, declaring all, some or none of their sizes. The others are constants."""
    b = Builder(d)
    open_share = d.pick(0, 0, 0.4, 1)
    for name, value in d.named_values().items():
        if d.chance(0.1 if name == "x0" else 0.6):
            b.constant(name, value)
        elif not isinstance(value.data, np.ndarray) or d.chance(0.05):
            b.feed(name, value)
        else:
            sizes = [
                d.pick(None, f"{name}_{axis}") if d.chance(open_share) else size
                for axis, size in enumerate(value.data.shape)
            ]
            b.feed(name, value, sizes)
    return b


def _takes(op: str, b: Builder, kind: onnx.TypeProto) -> bool:
    return _type_name(kind) in _data_types(op, b.opsets[""])


@functools.cache
def _data_types(op: str, opset: int) -> set[str]:
    return set(onnx.defs.get_schema(op, opset).type_constraints[0].allowed_type_strs)


def _type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()})"
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
    return "map"


def _tensor(code: int, shape=None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(code, shape)


def _value(scalar) -> Value:
    array = np.array(scalar)
    return Value(array, array.dtype)


def _graph(nodes, inputs: Types, outputs: Types) -> onnx.GraphProto:
    declared = ([helper.make_value_info(*pair) for pair in t.items()] for t in (inputs, outputs))
    return helper.make_graph(nodes, "sweep", *declared)

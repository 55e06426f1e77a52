"""What a session's options change in a model before it loads: weights, and the inputs' sizes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from convolt.errors import InputError
from convolt.graph.external_data import proto_nodes
from convolt.inference.options import SessionOptions
from convolt.inference.values import OrtValue, contents_of


def apply_overrides(proto: onnx.ModelProto, options: SessionOptions) -> None:
    if not isinstance(options, SessionOptions):
        return  # ONNX Runtime's own class does not tell what was added to it
    _fix_dimensions(proto.graph, options)
    given = options.external_initializers | options.initializers
    if not given and not options.external_files:
        return
    attributes = [attribute for node in proto_nodes(proto) for attribute in node.attribute]
    graphs = [proto.graph, *(graph for a in attributes for graph in (a.g, *a.graphs))]
    weights = [tensor for graph in graphs for tensor in graph.initializer]
    # Shared initializers may be meant for several models, so those need not all be used.
    if unknown := options.external_initializers.keys() - {tensor.name for tensor in weights}:
        raise InputError(f"the model has no initializer {min(unknown)!r}")
    for tensor in weights:
        if tensor.name in given:
            _replace(tensor, given[tensor.name])
    for tensor in (*weights, *(attribute.t for attribute in attributes)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _read_from_memory(tensor, options.external_files)


def _fix_dimensions(graph: onnx.GraphProto, options: SessionOptions) -> None:
    for size in (size for value in graph.input for size in value.type.tensor_type.shape.dim):
        if size.dim_param in options.free_dimensions:
            size.dim_value = options.free_dimensions[size.dim_param]
        elif size.denotation.lower() in options.denoted_dimensions and size.dim_value <= 0:
            size.dim_value = options.denoted_dimensions[size.denotation.lower()]


def _replace(tensor: onnx.TensorProto, value: OrtValue) -> None:
    array = np.asarray(contents_of(value))
    new = onnx.numpy_helper.from_array(array, tensor.name)
    if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        raise InputError(
            f"the initializer {tensor.name!r}: expected {dtype} of shape {list(tensor.dims)}, "
            f"got {array.dtype} of shape {list(array.shape)}"
        )
    tensor.CopyFrom(new)


def _read_from_memory(tensor: onnx.TensorProto, files: Mapping[str, bytes]) -> None:
    """A range that is too short is refused later, as any data that does not fit its shape."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    data = files.get(fields.get("location", "").removeprefix("./"))
    offset, length = fields.get("offset", "0"), fields.get("length", "0")
    if data is not None and offset.isdecimal() and length.isdecimal():
        tensor.raw_data = data[int(offset) : int(offset) + (int(length) or len(data))]
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]

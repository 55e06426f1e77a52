"""Read the weights that lie in files beside a model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from convolt.data_files import confined, folders_of
from convolt.errors import ModelError


def read_external_data(proto: onnx.ModelProto, folders: Sequence[Path]) -> None:
    """Move all external data into the model, so that nothing later opens a file."""
    for tensor in _external_tensors(proto):
        try:
            tensor.raw_data = _read(tensor, folders)
        except (OSError, ValueError, TypeError) as error:
            raise ModelError(
                f"cannot read the external data of {tensor.name!r} from "
                f"{_fields(tensor).get('location')!r}: {getattr(error, 'strerror', None) or error}"
            ) from error
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def external_files(model: Path) -> list[Path]:
    """Return the files that a model, which is known to load, takes data from."""
    locations = external_locations(onnx.load_model_from_string(model.read_bytes()))
    return [confined(location, folders_of(model)) for location in locations]


def external_locations(proto: onnx.ModelProto) -> list[str]:
    """Return each file of external data once, as the model names it."""
    return list(dict.fromkeys(_fields(t).get("location", "") for t in _external_tensors(proto)))


def proto_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of a file: also those of subgraphs, of functions and of their defaults."""
    pending: list[Iterable[onnx.NodeProto]] = [proto.graph.node]
    for function in proto.functions:
        pending += [function.node, *(graph.node for graph in _graphs(function.attribute_proto))]
    while pending:
        for node in pending.pop():
            yield node
            pending += [graph.node for graph in _graphs(node.attribute)]


def _graphs(attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    return [graph for given in attributes for graph in (given.g, *given.graphs)]


def _external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    attributes = [given for node in proto_nodes(proto) for given in node.attribute]
    attributes += [given for function in proto.functions for given in function.attribute_proto]
    tensors = [t for graph in (proto.graph, *_graphs(attributes)) for t in graph.initializer]
    tensors += [tensor for given in attributes for tensor in (given.t, *given.tensors)]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _fields(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _read(tensor: onnx.TensorProto, folders: Sequence[Path]) -> bytes:
    fields = _fields(tensor)
    path = confined(fields.get("location", ""), folders)
    offset, length = int(fields.get("offset", 0)), int(fields.get("length", 0))
    size = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
    if length not in (0, size):
        raise ValueError(f"its length is {length}, but shape {list(tensor.dims)} takes {size}")
    available = path.stat().st_size
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("that is not a regular file")
    if not 0 <= offset <= offset + size <= available:
        raise ValueError(f"it takes {size} bytes from {offset} on, but the file has {available}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)

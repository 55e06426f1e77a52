"""A model exactly as it is in memory, in a form that can be pickled."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray
from onnx_ir.passes import common


class _Stored(NamedTuple):
    """An array with its strides. Folding leaves views, and plans follow their layout."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    memory: bytes
    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def of(array: NDArray[Any]) -> _Stored:
        low, high = byte_bounds(array)
        memory = bytes((ctypes.c_char * (high - low)).from_address(low)) if array.size else b""
        offset = array.ctypes.data - low if array.size else 0
        return _Stored(array.shape, array.dtype, memory, offset, array.strides)


class Snapshot(NamedTuple):
    structure: bytes
    weights: dict[str, _Stored]
    marks: dict[str | None, dict[str, Any]]
    """What rewrites have noted on values, which a file has no place for."""

    @staticmethod
    def of(model: ir.Model) -> Snapshot:
        copy, weights = model.clone(), dict[str, _Stored]()
        common.NameFixPass()(copy)  # a file tells values apart by name alone
        for value in _initializers(copy):
            tensor = value.const_value
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                key = str(len(weights))
                weights[key] = _Stored.of(np.asarray(tensor.numpy()))
                value.const_value = ir.Tensor(np.empty(0, weights[key].dtype), doc_string=key)
        marks = {value.name: dict(value.meta) for value in _values(copy) if value.meta}
        return Snapshot(ir.to_proto(copy).SerializeToString(), weights, marks)

    def restore(self) -> ir.Model:
        model = ir.from_proto(onnx.load_model_from_string(self.structure))
        for value in _initializers(model):
            tensor = value.const_value
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                array: NDArray[Any] = np.ndarray(*self.weights[str(tensor.doc_string)])
                value.const_value = ir.Tensor(array, name=value.name)
                if not value.is_graph_input():
                    value.shape = ir.Shape(array.shape)
        for value in _values(model):
            value.meta.update(self.marks.get(value.name, {}))
        return model


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def _values(model: ir.Model) -> list[ir.Value]:
    inputs = [value for graph in model.graphs() for value in graph.inputs]
    results = [value for node in model.graph.all_nodes() for value in node.outputs]
    return [*inputs, *_initializers(model), *results]

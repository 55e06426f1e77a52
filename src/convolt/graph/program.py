"""A small ONNX model under construction, with the inputs to run it on."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Generator = Callable[[np.random.Generator, tuple[int, ...]], NDArray[Any]]


class Program:
    """Values are names. An array given to an operator becomes a weight; "" omits an input."""

    def __init__(self, opset: int = 19, seed: int = 0) -> None:
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.feeds: dict[str, NDArray[Any]] = {}
        self.outputs: list[str] = []
        """What the model returns. If empty, the first result of the last node."""
        self.notes: dict[str, Any] = {}
        """Whatever the strategy wants to tell the filter and the expectation."""

    def random(self, *shape: int) -> NDArray[np.float32]:
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def weight(self, *shape: int) -> NDArray[np.float32]:
        """Return random filters, scaled to keep outputs near unit size."""
        return self.random(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)

    def input(
        self, *shape: int, generate: Generator | None = None, dynamic: Collection[int] = ()
    ) -> str:
        """Add an input, of normal floats by default. The model does not fix the dynamic axes."""
        return self.feed(
            self.random(*shape) if generate is None else generate(self.rng, shape), dynamic=dynamic
        )

    def feed(self, value: NDArray[Any], name: str = "", *, dynamic: Collection[int] = ()) -> str:
        """Add an input with these contents."""
        name = name or f"x{len(self.inputs)}"
        shape = [
            f"{name}_{axis}" if axis in dynamic else size for axis, size in enumerate(value.shape)
        ]
        self.inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
        )
        self.feeds[name] = value
        return name

    def const(self, value: NDArray[Any]) -> str:
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return name

    def op(self, kind: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(
        self, kind: str, count: int, *inputs: str | NDArray[Any], **attributes: Any
    ) -> list[str]:
        """Add a node with count outputs."""
        names = [value if isinstance(value, str) else self.const(value) for value in inputs]
        first = f"{kind.lower()}{len(self.nodes)}"
        outputs = [first, *(f"{first}_{index}" for index in range(1, count))]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def model(self, *outputs: str) -> onnx.ModelProto:
        """Return the model. Its outputs declare nothing, so their shapes are tested too."""
        names = outputs or self.outputs or self.nodes[-1].output[:1]
        declared = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, "program", self.inputs, declared, self.initializers)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def __repr__(self) -> str:
        shapes = {name: list(feed.shape) for name, feed in self.feeds.items()}
        return "\n".join([f"inputs {shapes}", *map(str, map(helper.printable_node, self.nodes))])


def ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def floats(*values: float) -> NDArray[np.float32]:
    return np.array(values, np.float32)

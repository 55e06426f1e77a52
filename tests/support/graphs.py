"""Build tiny ONNX models, and run them on convolt and on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import convolt
from convolt.accuracy import compare

Feeds = dict[str, np.ndarray]
Case = tuple[onnx.ModelProto, Feeds, list[np.ndarray]]


class Graph:
    """Minimal builder in which values are names and arrays become initializers."""

    def __init__(self, opset: int = 19) -> None:
        self.opset = opset
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.feeds: Feeds = {}

    def random(self, *shape: int) -> np.ndarray:
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def weight(self, *shape: int) -> np.ndarray:
        """Random filter, scaled to keep outputs near unit size."""
        return self.random(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)

    def feed(self, value: np.ndarray, name: str = "") -> str:
        name = name or f"x{len(self.inputs)}"
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, dtype, value.shape))
        self.feeds[name] = value
        return name

    def input(self, *shape: int) -> str:
        return self.feed(self.random(*shape))

    def const(self, value: np.ndarray) -> str:
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return name

    def op(self, kind: str, *inputs: str | np.ndarray, **attrs: Any) -> str:
        names = [v if isinstance(v, str) else self.const(v) for v in inputs]
        out = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [out], **attrs))
        return out

    def conv(self, x: str, *filter_shape: int, **attrs: Any) -> str:
        """Convolution with a random filter and a random bias."""
        w, b = self.weight(*filter_shape), self.random(filter_shape[0])
        return self.op("Conv", x, w, b, kernel_shape=filter_shape[2:], **attrs)

    def batch_norm(self, x: str, channels: int) -> str:
        scale, shift, mean = (self.random(channels) for _ in range(3))
        variance = self.rng.uniform(0.2, 2.0, channels).astype(np.float32)
        return self.op("BatchNormalization", x, scale, shift, mean, variance, epsilon=1e-2)

    def resize(
        self,
        x: str,
        mode: str,
        coords: str,
        *,
        scales: Sequence[float] = (),
        sizes: Sequence[int] = (),
        roi: Sequence[float] = (),
        **attrs: Any,
    ) -> str:
        target = ("", ints(*sizes)) if sizes else (floats(*scales),)
        attrs.update(mode=mode, coordinate_transformation_mode=coords)
        return self.op("Resize", x, floats(*roi) if roi else "", *target, **attrs)

    def regroup(
        self, x: str, split: Sequence[int], perm: Sequence[int], merge: Sequence[int]
    ) -> str:
        """Reshape, Transpose, Reshape: the way exporters spell a channel shuffle."""
        moved = self.op("Transpose", self.op("Reshape", x, ints(*split)), perm=perm)
        return self.op("Reshape", moved, ints(*merge))

    def ops(self, kind: str, count: int, *inputs: str | np.ndarray, **attrs: Any) -> list[str]:
        """Add a node with several outputs."""
        first = self.op(kind, *inputs, **attrs)
        self.nodes[-1].output.extend(f"{first}_{index}" for index in range(1, count))
        return list(self.nodes[-1].output)

    def last(self, x: str) -> str:
        """Return an image unchanged, but stored channels-last, as it is after a convolution."""
        return self.op("MaxPool", x, kernel_shape=[1] * (self.feeds[x].ndim - 2))

    def model(self, *outputs: str) -> onnx.ModelProto:
        infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "case", self.inputs, infos, self.initializers)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def session(self, *outputs: str, **options: Any) -> convolt.InferenceSession:
        return convolt.InferenceSession(self.model(*outputs).SerializeToString(), **options)

    def by_onnxruntime(self, *outputs: str) -> list[np.ndarray]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self.model(*outputs).SerializeToString(), options).run(
            None, self.feeds
        )

    def check(
        self, *outputs: str, expected: Sequence[np.ndarray] | None = None, native: bool = True
    ) -> list[str]:
        """Assert the accuracy contract, by default against ONNX Runtime. Return the algorithms."""
        session = self.session(*outputs, threads=2)
        expected = self.by_onnxruntime(*outputs) if expected is None else expected
        for actual, reference in zip(session.run(None, self.feeds), expected, strict=True):
            assert compare(actual, reference).problem is None
        steps = session.trace(self.feeds).steps
        assert all(step.native for step in steps) == native
        return [step.algorithm for step in steps]

    def done(self, *outputs: str, expected: Sequence[np.ndarray] | None = None) -> Case:
        """Finish the model. Outputs declare their rank only, so shapes are tested too."""
        model = self.model(*outputs)
        if expected is None:
            expected = ReferenceEvaluator(model).run(None, self.feeds)
        arrays = [np.ascontiguousarray(value, dtype=np.float32) for value in expected]
        for info, array in zip(model.graph.output, arrays, strict=True):
            info.type.CopyFrom(
                helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None] * array.ndim)
            )
        onnx.checker.check_model(model, full_check=True)
        return model, self.feeds, arrays


def ints(*values: int) -> np.ndarray:
    return np.array(values, dtype=np.int64)


def floats(*values: float) -> np.ndarray:
    return np.array(values, dtype=np.float32)

"""Build tiny ONNX models, and run them on convolt and on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import helper
from onnx.reference import ReferenceEvaluator

import convolt
from convolt.accuracy import compare
from convolt.testing import Program, floats, ints, on_onnxruntime

Feeds = dict[str, np.ndarray]
Case = tuple[onnx.ModelProto, Feeds, list[np.ndarray]]


class Graph(Program):
    """A program with shorthands for common nodes, and for checking it."""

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

    def last(self, x: str) -> str:
        """Return an image unchanged, but stored channels-last, as it is after a convolution."""
        return self.op("MaxPool", x, kernel_shape=[1] * (self.feeds[x].ndim - 2))

    def session(self, *outputs: str, **options: Any) -> convolt.InferenceSession:
        return convolt.InferenceSession(self.model(*outputs).SerializeToString(), **options)

    def by_onnxruntime(self, *outputs: str) -> list[np.ndarray]:
        return on_onnxruntime().run(self.model(*outputs).SerializeToString(), self.feeds)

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


def parsed(text, opsets='"": 17'):
    return onnx.parser.parse_model(
        f"<ir_version: 8, opset_import: [{opsets}]> {text}"
    ).SerializeToString()


def dynamic_network():
    g = Graph()
    x = g.conv(g.input(1, 3, 8, 8), 32, 3, 3, 3, pads=(1,) * 4, strides=(2, 2))
    x = g.conv(
        g.conv(g.op("Relu", x), 32, 32, 3, 3, pads=(1,) * 4), 32, 1, 3, 3, group=32, pads=(1,) * 4
    )
    y = g.op("Resize", g.conv(x, 16, 32, 1, 1), "", floats(1, 1, 2, 2), mode="linear")
    for axis in (0, 2, 3):
        g.inputs[0].type.tensor_type.shape.dim[axis].dim_param = f"d{axis}"
    return g, y

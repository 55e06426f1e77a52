"""Models of one node, to run on its host operator, in a session, and on ONNX Runtime."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import convolt
from convolt.graph import load, rewrite
from convolt.graph.evaluation import HostNode
from convolt.testing import on_onnxruntime

ML = "ai.onnx.ml"

_rng = np.random.default_rng(0)


def normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.asarray(_rng.standard_normal(shape), dtype)


def whole(low: int, high: int, *shape: int, dtype: Any = np.int64) -> np.ndarray:
    return np.asarray(_rng.integers(low, high, shape), dtype)


def words(*texts: str) -> np.ndarray:
    return np.array(texts, object)


class Node:
    """Its name is spelled as in `Resize-11` or `ai.onnx.ml.Scaler-1`. None omits an input."""

    def __init__(self, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> None:
        operator, _, opset = name.partition("-")
        self.name, self.opset = name, int(opset or 21)
        self.domain, _, self.op_type = operator.rpartition(".")
        self.feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
        for array in self.feeds.values():
            array.flags.writeable = False
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        results = [f"y{i}" for i in range(outputs)]
        self.proto = helper.make_node(
            self.op_type, names, results, domain=self.domain, **attributes
        )

    def model(self, *, constant: bool = False, ranked: bool = True) -> bytes:
        """The inputs are weights, or else are fed and declare at most their ranks."""
        weights = [numpy_helper.from_array(x, name) for name, x in self.feeds.items() if constant]
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if ranked else None
            )
            for name, x in self.feeds.items()
            if not constant
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self.proto.output))
        graph = helper.make_graph([self.proto], "node", inputs, outputs, weights)
        opsets = [
            helper.make_opsetid(*pair) for pair in ({"": 21} | {self.domain: self.opset}).items()
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def host_node(self) -> HostNode:
        model = load(self.model())
        rewrite(model, [])
        return HostNode(model.graph[0], model.opset_imports)

    def on_host(self) -> list[Any]:
        host = self.host_node()
        return host([self.feeds[value.name] for value in host.inputs])

    def session(self, *, constant: bool = False, ranked: bool = True, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", convolt.SlowOperatorWarning)
            model = self.model(constant=constant, ranked=ranked)
            return convolt.InferenceSession(model, threads=1, **options)

    def in_session(self, *, constant: bool = False, **options: Any) -> list[Any]:
        return self.session(constant=constant, **options).run(None, {} if constant else self.feeds)

    def on_onnxruntime(self) -> list[Any]:
        # onnx's inference takes a Resize's sizes of unknown length for none.
        return list(on_onnxruntime().run(self.model(ranked=self.op_type != "Resize"), self.feeds))

    def check(self, expected: list[Any] | None = None, tolerance: float = 2e-5) -> None:
        """Assert one meaning: on the host, wherever a session puts it, and on constants."""
        expected = self.on_onnxruntime() if expected is None else expected
        for results in (self.on_host(), self.in_session(), self.in_session(constant=True)):
            assert_same(results, expected, tolerance)

    @property
    def schema(self) -> onnx.defs.OpSchema:
        return onnx.defs.get_schema(self.op_type, self.opset, self.domain)


def assert_same(results: list[Any], expected: list[Any], tolerance: float = 2e-5) -> None:
    for actual, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, list):
            assert_same(actual, wanted, tolerance)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


def each(*cases: Any, names: str = "node") -> pytest.MarkDecorator:
    """Parametrise a test by nodes, or by tuples that begin with one."""
    ids = [(case[0] if isinstance(case, tuple) else case).name for case in cases]
    return pytest.mark.parametrize(names, cases, ids=ids)

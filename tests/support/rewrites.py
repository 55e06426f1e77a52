"""Try one rewrite: on drawn programs, or on a small model written as text."""

import math
import warnings

import numpy as np
import onnx.parser
import pytest
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import convolt
from convolt.graph import find_rule, load, rewrite
from convolt.graph.export import optimize
from convolt.testing import on_convolt, on_onnxruntime, scan

SIDES = st.integers(3, 7)


def normal(*shape):
    return np.asarray(np.random.default_rng(math.prod(shape)).standard_normal(shape), np.float32)


def or_missing(*kinds):
    """Run a test on a pattern, and on each way to spoil it. Drawing those could skip some."""
    return pytest.mark.parametrize("miss", [None, *kinds])


def expecting(program, after):
    """Note the operators that a rewrite leaves. None stands for those that are there now."""
    program.notes["after"] = [node.op_type for node in program.nodes] if after is None else after
    return program


def scan_rule(rule, programs, miss):
    """Assert that a rule keeps the results, and rewrites all programs or, for a miss, none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", convolt.SlowOperatorWarning)
        report = scan(
            programs,
            [rule],
            expected_ops=lambda program: program.notes["after"],
            rtol=1e-5,
            atol=1e-5,
            engines=[on_onnxruntime()] if miss else [on_onnxruntime(), on_convolt()],
            examples=10 if miss else 30,
            min_valid=1,
        )
    assert report.invalid == 0
    assert (report.rewritten if miss else report.declined) == 0


class Trial:
    """A model in ONNX's text form, which starts at its inputs. Keywords give its weights."""

    def __init__(self, text, opset=19, **weights):
        self.proto = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {opset}]> g {text}'
        )
        self.proto.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
        )
        self.model = self.proto.SerializeToString()

    def rewritten(self, *rules):
        """Return the graph after some rules, and their decisions."""
        model = load(self.model)
        return model.graph, rewrite(model, [find_rule(rule) for rule in rules])

    def assert_left(self, rule, reason=None):
        """Assert that a rule declines for a reason or, without one, sees no match."""
        reasons = [decision.reason for decision in self.rewritten(rule)[1]]
        assert None not in reasons, "it was rewritten"
        assert any(reason in given for given in reasons) if reason else not reasons, reasons

    def assert_becomes(self, rule, operators, **feeds):
        """Assert the operators that a rule leaves, and that ONNX Runtime's results stay.

        Inputs that are not given are random, and have 3 for each size that is not fixed.
        """
        result, _ = optimize(self.model, [find_rule(rule)])
        assert operators is None or [node.op_type for node in result.graph.node] == operators
        feeds = {value.name: _random(value) for value in self.proto.graph.input} | feeds
        before, after = (
            on_onnxruntime().run(model, feeds) for model in (self.model, result.SerializeToString())
        )
        for actual, expected in zip(after, before, strict=True):
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, strict=True)
        return result


def _random(value):
    kind = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    array = 3 * normal(*[size.dim_value or 3 for size in kind.shape.dim])
    return np.asarray(array if dtype.kind == "f" else abs(array) * 9, dtype)

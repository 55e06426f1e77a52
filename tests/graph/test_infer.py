"""Ranks that onnx's inference misses, and on which later rewrites depend."""

import pytest

from tests.support.rewrites import Trial


def rank_of(inputs, nodes, opset=12):
    graph, _ = Trial(f"({inputs}) => (y) {{ {nodes} }}", opset).rewritten()
    shape = graph.outputs[0].shape
    return None if shape is None else len(shape)


@pytest.mark.parametrize(("length", "rank"), [("3", 3), ("0", 0), ("n", None)])
def test_a_reshape_has_an_axis_for_each_number_in_its_shape(length, rank):
    assert rank_of(f"float[m] x, int64[{length}] shape", "y = Reshape(x, shape)") == rank


@pytest.mark.parametrize(
    ("node", "opset", "rank"),
    [
        ("ReduceMax<keepdims = 0>(r)", 12, 0),
        ("ReduceMax(r)", 12, None),
        ("ReduceMax<keepdims = 0, axes = [0]>(r)", 12, None),
        ("ReduceSum<keepdims = 0>(r, axes)", 13, None),
        ("ReduceSum<keepdims = 0, noop_with_empty_axes = 1>(r)", 13, None),
    ],
)
def test_reducing_all_of_an_unknown_rank_gives_a_scalar(node, opset, rank):
    inputs = "float[m] x, int64[n] shape, int64[1] axes"
    assert rank_of(inputs, f"r = Reshape(x, shape)  y = {node}", opset) == rank

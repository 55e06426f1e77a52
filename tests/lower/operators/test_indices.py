"""Operators that give or take indices: MaxPool, ArgMax and Gather."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convolt
from tests.support.graphs import Graph


def check_exactly(g, *outputs, expected=None):
    session = g.session(*outputs, threads=2)
    expected = g.by_onnxruntime(*outputs) if expected is None else expected
    for actual, reference in zip(session.run(None, g.feeds), expected, strict=True):
        np.testing.assert_array_equal(actual, reference, strict=True)
    assert all(step.native for step in session.trace(g.feeds).steps)


def with_ties(g, dtype, *shape):
    """ONNX Runtime loses the index of a maximum that is the type's lowest value."""
    low = 1 if dtype == np.uint8 else -127
    return g.feed((low + 50 * g.rng.integers(0, 6, shape)).astype(dtype))


@given(st.data(), st.integers(1, 3), st.integers(1, 2))
def test_max_pool_of_any_geometry(data, rank, outputs):
    draw, g = data.draw, Graph(22)

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    dtype = draw(st.sampled_from([np.float32, np.float16, np.int8, np.uint8]))
    results = g.ops(
        "MaxPool",
        outputs,
        with_ties(g, dtype, 2, draw(st.sampled_from([1, 3, 19])), *per_axis(5, 9)),
        kernel_shape=per_axis(2, 3),
        strides=per_axis(1, 3),
        dilations=per_axis(1, 2),
        pads=per_axis(0, 1) + per_axis(0, 1),
        ceil_mode=draw(st.integers(0, 1)),
        storage_order=draw(st.integers(0, 1)),
    )
    check_exactly(g, *results)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8])
@pytest.mark.parametrize("outputs", [1, 2])
def test_max_pool_on_every_target(target, dtype, outputs):
    g = Graph()
    x = with_ties(g, dtype, 2, 21, 7, 19)
    check_exactly(g, *g.ops("MaxPool", outputs, x, kernel_shape=(3, 3), pads=(1,) * 4))


def test_max_pool_names_the_first_nan_or_lowest_value(target):
    g, nan, inf = Graph(), np.nan, np.inf
    x = g.feed(np.float32([[[1, nan, nan, nan, inf, 2, -inf, -inf, -inf]]]))
    expected = [np.float32([[[nan, nan, -inf]]]), np.int64([[[1, 3, 6]]])]
    check_exactly(g, *g.ops("MaxPool", 2, x, kernel_shape=[3], strides=[3]), expected=expected)


def test_max_pool_window_wholly_in_the_padding(target):
    g = Graph()
    x, options = g.feed(np.int8([[[5]]])), {"kernel_shape": [2], "dilations": [2], "pads": [1, 1]}
    outputs = *g.ops("MaxPool", 2, x, **options), g.op("MaxPool", x, **options)
    lowest = np.int8([[[-128]]])
    check_exactly(g, *outputs, expected=[lowest, np.int64([[[-1]]]), lowest])


def test_max_pool_with_a_reader_of_each_output():
    g = Graph()
    values, indices = g.ops("MaxPool", 2, g.input(1, 5, 6, 6), kernel_shape=(2, 2))
    g.check(g.op("Add", g.op("Relu", values), g.op("Cast", indices, to=1)))


def test_max_pool_indices_beyond_float32():
    g, data = Graph(), np.zeros((1, 1, 4100, 4100), np.uint8)
    data[..., -1, -1] = 1
    check_exactly(g, *g.ops("MaxPool", 2, g.feed(data), kernel_shape=(4, 4), strides=(4, 4)))


@pytest.mark.parametrize(("kind", "sign"), [("ArgMax", 1), ("ArgMin", -1)])
def test_arg_max_beyond_float32(target, kind, sign):
    g, data, places = Graph(), np.zeros(2**24 + 9, np.float32), [2**24 + 1, 2**24 + 7]
    data[places] = sign
    x = g.feed(data)
    outputs = [g.op(kind, x, select_last_index=last) for last in (0, 1)]
    check_exactly(g, *outputs, expected=np.int64(places)[:, None])


def test_arg_max_along_a_long_middle_axis(target):
    g = Graph()
    data = g.rng.integers(0, 500_000, (2, 2**20 + 400_000, 3)).astype(np.float32)
    x = g.feed(data)
    check_exactly(g, *(g.op("ArgMax", x, axis=1, select_last_index=last) for last in (0, 1)))


@pytest.mark.parametrize(("dtype", "bad"), [(np.int32, 5), (np.int32, -6), (np.int64, 2**63 - 1)])
def test_bad_gather_index_is_named(target, dtype, bad):
    g, good = Graph(), np.array([4, -5, 0], dtype)
    first = g.op("Gather", np.arange(9), g.feed(good))
    second = g.op("Gather", np.arange(5) * 100, g.feed(good, "picks"))
    third = g.op("Gather", g.input(401, 3), second)
    session = g.session(first, third)
    message = rf"^Gather node '{second}': indices must be in \[-5, 4\], got {bad}$"
    with pytest.raises(convolt.InputError, match=message):
        session.run(None, g.feeds | {"picks": np.array([1, bad, 77], dtype)})
    check_exactly(g, first, third)

"""Rounding stays local: each output's error is bounded by the values that it reads."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import convolt
from convolt.ops.launch import recording
from convolt.testing import floats
from tests.support.graphs import Graph
from tests.support.rounding import LAYERS, Layer, distortions

pytestmark = pytest.mark.usefixtures("spare_adders")


@pytest.mark.parametrize("name", LAYERS)
def test_loud_and_silent_parts_stay_local(name):
    layer = Layer(name)
    assert layer.algorithm in layer.algorithms()
    one, three = (layer.graph.session(threads=count) for count in (1, 3))

    @given(distortions(), st.booleans())
    def check(distort, is_rectified):
        x = distort(np.maximum(layer.x, 0) if is_rectified else layer.x)
        (y,) = one.run(None, {"x0": x})
        layer.assert_local(x, y)
        np.testing.assert_array_equal(three.run(None, {"x0": x})[0], y)

    check()


@pytest.mark.parametrize("name", ["3x3", "deep 3x3", "first 7x7", "pointwise"])
def test_on_every_target(target, name):
    layer = Layer(name)
    layer.x[..., 5:9, :] = 0
    layer.x[:, 1, :, 9:] *= 1e7
    layer.assert_local(layer.x, layer.graph.session().run(None, layer.graph.feeds)[0])


@pytest.mark.parametrize("name", ["3x3", "deep 3x3", "first 7x7", "pointwise", "2x2"])
@pytest.mark.parametrize("ignored", [1, 5, 40])
@pytest.mark.parametrize("filters", [slice(1), slice(1, None), slice(None)], ids=str)
def test_loud_channels_do_not_reach_filters_that_ignore_them(name, ignored, filters):
    def without(w):
        w[filters, 1 : 1 + ignored] = 0
        return w

    layer = Layer(name, without)
    session = layer.graph.session()
    for loudness in (3e2, 1e4, 1e9):
        x = layer.x.copy()
        x[:, 1 : 1 + ignored] *= loudness
        x[:, 0, 7, 7] *= loudness  # which the loud channels must not hide from its neighbours
        layer.assert_local(x, session.run(None, {"x0": x})[0])


def without_a_tap(w):
    w[3, :, 0, 1] = 0
    return w


def with_a_filter_of_ones(w):
    w[3] = 1
    return w


@pytest.mark.parametrize("change", [lambda w: w, without_a_tap, with_a_filter_of_ones])
def test_weights_that_come_with_the_call(change):
    layer = Layer("deep 3x3", change)
    x = np.rint(layer.x)
    x[..., 9, 9] *= 1e6
    x[..., 14:, :] = 0
    y = convolt.conv(x, layer.w, padding=1)
    layer.assert_local(x, y)
    if change is with_a_filter_of_ones:
        np.testing.assert_array_equal(y[:, 3, :8], layer.exact(x, layer.w)[:, 3, :8])


def ignoring_channels(count):
    def change(w):
        w[1:, 1 : 1 + count] = 0
        w[0] = 0
        return w

    return change


@pytest.mark.parametrize("name", ["wide pointwise", "first 7x7"])
@pytest.mark.parametrize(
    "change", [lambda w: w, ignoring_channels(1), ignoring_channels(150), with_a_filter_of_ones]
)
def test_fast_forms_of_given_weights_stay_local(name, change):
    layer = Layer(name, change)
    x = np.moveaxis(np.moveaxis(np.rint(layer.x), 1, -1).copy(), -1, 1)
    x[:, 1, :6] *= 1e7
    x[..., 9, 9] *= 1e6
    x[..., 14:, :] = 0
    with recording() as plans:
        y = convolt.conv(x, layer.w, stride=layer.strides, padding=layer.pads[0])
    assert layer.algorithm in " ".join(step.algorithm for step in plans[0].plan.steps)
    layer.assert_local(x, y)
    if change is with_a_filter_of_ones:
        np.testing.assert_array_equal(y[:, 3, 6:8, :2], layer.exact(x, layer.w)[:, 3, 6:8, :2])


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e30])
def test_an_odd_given_weight_reaches_only_its_filter(odd):
    layer = Layer("wide pointwise")
    layer.w[5, 7] = odd
    x = np.moveaxis(layer.x, 1, -1).copy()
    y, expected = convolt.conv(x, layer.w, channels_last=True), x @ layer.w[..., 0, 0].T
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["3x3", "pointwise"])
def test_small_integers_sum_exactly(name):
    layer = Layer(name, lambda w: np.rint(w * 300) / 64)
    x = np.rint(layer.x * 20)
    y = layer.graph.session().run(None, {"x0": x})[0]
    np.testing.assert_array_equal(y, layer.exact(x, layer.w))


def test_windows_wholly_in_the_padding_give_zero():
    g = Graph()
    y = g.op("Conv", g.input(1, 32, 30, 30), g.weight(32, 32, 3, 3), pads=(3, 0, 0, 4))
    (result,) = g.session(y).run(None, g.feeds)
    assert not result[:, :, 0].any()
    assert not result[..., -2:].any()


READERS = {
    "comparison": lambda g, y: g.op("Greater", g.op("Relu", y), floats(1)),
    "divisor": lambda g, y: g.op("Div", floats(1), g.op("Add", y, floats(1e-8))),
    "cast": lambda g, y: g.op("Cast", g.op("Mul", y, floats(0.1)), to=TensorProto.INT32),
    "peak": lambda g, y: g.op("ArgMax", g.op("Flatten", y), axis=1),
}
HARMLESS = {
    "dividend": lambda g, y: g.op("Div", y, floats(3)),
    "half": lambda g, y: g.op("Cast", y, to=TensorProto.FLOAT16),
    "shape": lambda g, y: g.op("Add", y, g.op("Floor", g.op("Cast", g.op("Size", y), to=1))),
    "sigmoid": lambda g, y: g.op("Greater", g.op("Sigmoid", y), floats(0.7)),
}


@pytest.mark.parametrize("name", ["3x3", "pointwise"])
@pytest.mark.parametrize("reader", READERS | HARMLESS)
def test_what_a_later_node_can_tell_is_computed_directly(name, reader):
    layer = Layer(name)
    result = (READERS | HARMLESS)[reader](layer.graph, layer.y)
    assert (layer.algorithm in layer.algorithms(result)) == (reader in HARMLESS)


def test_a_factor_is_not_folded_into_sums_that_are_compared():
    """Eighty-one ninths add up to less than nine."""
    g = Graph()
    count = g.op("Conv", g.feed(np.ones((1, 9, 5, 5), np.float32)), np.ones((1, 9, 3, 3), "f"))
    y = g.op("Equal", g.op("Mul", count, floats(1 / 9)), floats(9))
    assert g.session(y).run(None, g.feeds)[0].all()


@pytest.mark.parametrize(("form", "word"), [("winograd", "winograd"), ("pairing", "paired")])
def test_fast_forms_can_be_disabled(form, word):
    layer = Layer("deep 3x3")
    assert word in layer.algorithms()
    assert word not in layer.algorithms(disabled_optimizers=[form])


@pytest.mark.parametrize("depth", [512, 1001])
def test_rows_that_are_mostly_zeros(target, spare_adders, rng, depth):
    g = Graph()
    name, w = g.input(45, depth), g.random(depth, 100)
    g.op("MatMul", name, w)
    x, most = g.feeds[name], depth // 16
    for row, count in zip(x, itertools.cycle([0, 1, 5, most, most + 1, depth, 9, 3, 20])):
        row[rng.permutation(depth)[count:]] = 0
    x[20:31, 8:] = 0  # whole tiles of them
    x[7, 3], x[5, 4] = 1e6, 1e6
    session = g.session(threads=1)
    assert "paired" in session.trace(g.feeds).steps[-1].algorithm
    (y,), wide = session.run(None, g.feeds), x.astype(np.float64)
    is_sparse = np.count_nonzero(x, axis=1)[:, None] <= most
    assert (abs(y - wide @ w) <= np.where(is_sparse, 1e-6, 1e-4) * (abs(wide) @ abs(w))).all()
    np.testing.assert_array_equal(session.run(None, {name: x[::-1].copy()})[0], y[::-1])

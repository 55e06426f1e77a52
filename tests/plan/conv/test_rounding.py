"""Rounding stays local: each output's error is bounded by the values that it reads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import convolt
from convolt.testing import floats
from tests.support import oracles
from tests.support.graphs import Graph

pytestmark = pytest.mark.usefixtures("spare_adders")

BOUND = 1e-4  # of the sum of the products' sizes

# The shapes of input and filters, the stride, and the algorithm that the layer must take.
LAYERS = {
    "3x3": ((1, 24, 21, 30), (40, 24, 3, 3), 1, "winograd 4x4"),
    "deep 3x3": ((1, 128, 22, 19), (96, 128, 3, 3), 1, "winograd"),
    "5x5": ((2, 32, 21, 20), (48, 32, 5, 5), 1, "winograd 2x2"),
    "stride 2": ((1, 128, 45, 40), (128, 128, 3, 3), 2, "winograd"),
    "grouped": ((1, 144, 20, 27), (144, 16, 3, 3), 1, "winograd"),
    "3-D": ((1, 16, 4, 18, 17), (32, 16, 3, 3, 3), 1, "winograd"),
    "first 7x7": ((1, 3, 91, 100), (64, 3, 7, 7), 2, "winograd 3x3"),
    "first 5x5": ((1, 4, 120, 131), (96, 4, 5, 5), 2, "winograd 4x4"),
    "pointwise": ((1, 100, 13, 11), (200, 100, 1, 1), 1, "pointwise (paired)"),
    "2x2": ((1, 48, 14, 12), (160, 48, 2, 2), 2, "direct (paired)"),
}


class Layer:
    def __init__(self, name, change=lambda w: w):
        self.shape, filter_shape, stride, self.algorithm = LAYERS[name]
        self.graph = g = Graph()
        self.w, rank = change(g.weight(*filter_shape)), len(self.shape) - 2
        self.groups = self.shape[1] // filter_shape[1]
        self.strides, self.pads = (stride,) * rank, ((filter_shape[2] - 1) // 2,) * 2 * rank
        options = {"strides": self.strides, "pads": self.pads, "group": self.groups}
        self.y = g.op("Conv", g.input(*self.shape), self.w, **options)
        self.x = g.feeds["x0"]

    def algorithms(self, *outputs, **options):
        steps = self.graph.session(*outputs, **options).trace(self.graph.feeds).steps
        return " ".join(step.algorithm for step in steps)

    def exact(self, x, w):
        ones, last = (1,) * len(self.strides), np.moveaxis(x, 1, -1)
        return np.moveaxis(oracles.conv(last, w, self.strides, ones, self.pads, self.groups), -1, 1)

    def assert_local(self, x, y):
        errors, sizes = abs(y - self.exact(x, self.w)), self.exact(abs(x), abs(self.w))
        assert not (errors > BOUND * sizes).any(), f"{(errors / (sizes + 1e-300)).max():.2g}"


@st.composite
def distortions(draw):
    """Return what multiplies some boxes of an array: pixels, channels, regions or parts of them."""
    span = st.sampled_from(["all", "all", "one", "few", "many"])
    factor = st.one_of(st.just(0.0), st.floats(-9, 9).map(lambda power: 10**power))
    boxes = draw(st.lists(st.tuples(span, span, factor), min_size=1, max_size=3))
    seed = draw(st.integers(0, 2**32))

    def distort(array):
        rng, result = np.random.default_rng(seed), array.astype(np.float64)

        def part(size, kind):
            length = {"all": size, "one": 1, "few": min(3, size), "many": (size + 1) // 2}[kind]
            start = rng.integers(size - length + 1)
            return slice(start, start + length)

        for channels, pixels, scale in boxes:
            box = part(array.shape[1], channels), *(part(n, pixels) for n in array.shape[2:])
            result[:, *box] *= scale
        # Far beyond these, float32 itself overflows or is flushed.
        sizes = abs(result).clip(1e-15, 1e15)
        return (np.sign(result) * sizes).astype(np.float32)

    return distort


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

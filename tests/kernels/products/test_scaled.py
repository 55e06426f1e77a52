"""precision="fast": products of floats rounded to int16, and the contracts that still hold."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convolt
from tests.support.graphs import Graph
from tests.support.rounding import Layer, distortions


def fast(layer, **options):
    session = layer.graph.session(precision="fast", **options)
    assert "int16" in [step.precision for step in session.trace(layer.graph.feeds).steps]
    return lambda x: session.run(None, {"x0": x})[0]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["deep 3x3", "pointwise", "2x2"])
def test_the_usual_error(target, name):
    layer = Layer(name)
    error = relative_error(fast(layer)(layer.x), layer.exact(layer.x, layer.w))
    assert 1e-5 < error < (1e-3 if name == "deep 3x3" else 2.5e-4)


@pytest.mark.parametrize(
    ("depth", "filters"), [(33, 130), (47, 97), (50, 64), (130, 35), (6000, 48)]
)
def test_sizes_around_words_and_vectors(target, spare_adders, depth, filters):
    g = Graph()
    x, w = g.input(23, depth), g.random(depth, filters)
    g.op("MatMul", x, w)
    session = g.session(precision="fast")
    assert session.trace(g.feeds).steps[-1].precision == "int16"
    assert relative_error(session.run(None, g.feeds)[0], g.feeds[x] @ w.astype(np.float64)) < 1e-3


def test_a_pixel_parallel_to_a_filter_does_not_overflow():
    layer = Layer("pointwise")
    for size in (1e-15, 1e-8, 1, 1e12, 1e30):
        x = np.broadcast_to(layer.w[:1] * np.float32(size), layer.shape).copy()
        assert relative_error(fast(layer)(x).astype(np.float64), layer.exact(x, layer.w)) < 2e-4


@pytest.mark.parametrize("name", ["deep 3x3", "stride 2", "pointwise", "2x2"])
def test_loud_and_silent_parts_stay_local(spare_adders, name):
    layer = Layer(name)
    one, three = (fast(layer, threads=count) for count in (1, 3))
    # A weight is rounded by its filter's size, so each input that is read counts with that.
    filter_sizes = np.sqrt(np.square(layer.w).mean((1, 2, 3), keepdims=True)) * (layer.w != 0)
    bound = 2e-2 if "winograd" in layer.algorithms(precision="fast") else 1e-3

    @given(distortions(), st.booleans())
    def check(distort, is_rectified):
        x = distort(np.maximum(layer.x, 0) if is_rectified else layer.x)
        errors = abs((y := one(x)) - layer.exact(x, layer.w))
        assert (errors <= bound * layer.exact(abs(x), filter_sizes)).all()
        np.testing.assert_array_equal(three(x), y)

    check()


@pytest.mark.parametrize("name", ["deep 3x3", "pointwise"])
@pytest.mark.parametrize("weight", [1, 1e-3, 0], ids=["read", "scaled down", "ignored by some"])
@pytest.mark.parametrize("loudness", [1e3, 1e9])
def test_outlier_channels(target, name, weight, loudness):
    def change(w):
        w[slice(None) if weight else slice(0, None, 2), 3:5] *= weight
        return w

    layer = Layer(name, change)
    layer.x[:, 3:5] *= loudness
    y, expected = fast(layer)(layer.x), layer.exact(layer.x, layer.w)
    assert relative_error(y[:, ::2], expected[:, ::2]) < 1e-3


@pytest.mark.parametrize("name", ["deep 3x3", "pointwise"])
def test_nan_and_infinity_stay_local(name):
    layer = Layer(name)
    layer.x[0, 5, 3, 3], layer.x[0, 2, 9, 9] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = layer.exact(layer.x, layer.w)
    np.testing.assert_allclose(fast(layer)(layer.x), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["none", "tanh", "swish"])
def test_shorter_activations(target, name):
    g = Graph(opset=20)
    x = g.input(4001)
    g.op("Mul", x, g.op("Sigmoid", x)) if name == "swish" else g.op("Gelu", x, approximate=name)
    values = np.linspace(-20, 20, 4001, dtype=np.float32)
    values[:5] = 0, 1e30, -1e30, np.inf, np.nan
    wide = values.astype(np.float64)
    gates = {
        "none": (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2,
        "tanh": (1 + np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))) / 2,
        "swish": (1 + np.tanh(wide / 2)) / 2,
    }
    (rough,), (fine,) = (g.session(precision=p).run(None, {x: values}) for p in ("fast", "float32"))
    np.testing.assert_array_equal(rough[:5], np.float32([0, 1e30, 0, np.inf, np.nan]))
    assert (abs(rough - wide * gates[name])[5:] <= 2e-4 * abs(wide[5:])).all()
    assert (rough != fine)[5:].any()


def test_what_a_later_node_can_tell_stays_in_float32():
    layer = Layer("pointwise")
    result = layer.graph.op("Floor", layer.y)
    assert "int16" not in layer.algorithms(result, precision="fast")


def test_the_choice(monkeypatch):
    layer = Layer("pointwise")
    assert "int16" not in layer.algorithms()
    monkeypatch.setenv("CONVOLT_PRECISION", "fast")
    session = layer.graph.session()
    assert "int16" in layer.algorithms()
    assert "int16" not in layer.algorithms(precision="float32")
    monkeypatch.setenv("CONVOLT_PRECISION", "quick")
    with pytest.raises(convolt.InputError, match=r"CONVOLT_PRECISION must be .* got 'quick'"):
        layer.graph.session()
    with pytest.raises(convolt.InputError, match=r"precision must be .* got 'bf16'"):
        convolt.Conv(layer.w, precision="bf16")
    twin = pickle.loads(pickle.dumps(session))
    np.testing.assert_array_equal(
        twin.run(None, layer.graph.feeds), session.run(None, layer.graph.feeds)
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_layer_on_arrays(channels_last):
    layer = Layer("2x2")
    x, expected = layer.x, layer.exact(layer.x, layer.w)
    if channels_last:
        x, expected = np.moveaxis(x, 1, -1).copy(), np.moveaxis(expected, 1, -1)
    options = {"stride": 2, "channels_last": channels_last}
    rounded, full = (
        convolt.Conv(layer.w, precision="fast", **options),
        convolt.Conv(layer.w, **options),
    )
    assert 1e-5 < relative_error(rounded(x), expected) < 2.5e-4
    assert relative_error(full(x), expected) < 1e-6

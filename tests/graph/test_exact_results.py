"""Results that a later Cast, Floor or comparison needs to be exact, as ONNX Runtime's are."""

import math

import numpy as np
import pytest

from convolt.testing import floats, ints
from tests.support.graphs import Graph

LEVELS = np.arange(256, dtype=np.float32).reshape(1, 256, 1, 1)


def check_exactly(g, y, expected):
    (actual,) = g.session(y).run(None, g.feeds)
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape))
    np.testing.assert_array_equal(actual, g.by_onnxruntime(y)[0])


@pytest.mark.parametrize(
    ("kind", "points"),
    [
        ("Exp", {0: 1, -200: 0}),
        ("Log", {1: 0}),
        ("Sigmoid", {0: 0.5, 20: 1, -200: 0}),
        ("Tanh", {0: 0, 10: 1, -10: -1}),
        ("Erf", {0: 0, 5: 1}),
        ("Softplus", {30: 30, -200: 0}),
        ("Elu", {0: 0, -30: -1}),
        ("HardSwish", {-3: 0, 0: 0, 3: 3}),
        ("HardSigmoid", {-2.5: 0, 0: 0.5, 2.5: 1}),
    ],
)
def test_landmarks(target, kind, points):
    g = Graph()
    check_exactly(g, g.op(kind, g.feed(floats(*points))), floats(*points.values()))


def test_powers(target):
    pairs = [(base, n) for base in (-3, 2, 3, 5, 7, 10, 0.5, 1.5) for n in range(-4, 9)]
    pairs += [(2, n) for n in range(-126, 128)]
    pairs += [(root**4, y) for root in range(1, 12) for y in (0.25, 0.5, 0.75, 1.5, -0.5)]
    g, (x, y) = Graph(), np.array(pairs, np.float32).T
    check_exactly(g, g.op("Pow", g.feed(x), g.feed(y)), (x.astype(float) ** y).astype(np.float32))


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, -1])
def test_constant_powers(target, exponent):
    g, x = Graph(), np.arange(1, 60, dtype=np.float32)
    expected = (x.astype(float) ** exponent).astype(np.float32)
    check_exactly(g, g.op("Pow", g.feed(x), floats(exponent)), expected)


def test_pyramid_levels(target):
    """A detector sends a box to level floor(log2(size / 224)), with log2 spelled as a quotient."""
    g, levels = Graph(), np.arange(-10, 11, dtype=np.float32)
    ratios = g.op("Div", g.feed(224 * 2**levels), floats(224))
    check_exactly(g, g.op("Floor", g.op("Div", g.op("Log", ratios), floats(math.log(2)))), levels)


MEANS = {
    "pool": lambda g, x: g.op("AveragePool", x, kernel_shape=(11, 11)),
    "padded pool": lambda g, x: g.op("AveragePool", x, kernel_shape=(6, 6), pads=(1,) * 4),
    "global pool": lambda g, x: g.op("GlobalAveragePool", x),
    "reduction": lambda g, x: g.op("ReduceMean", x, ints(2, 3)),
    "doubling": lambda g, x: g.resize(x, "linear", "half_pixel", scales=(1, 1, 2, 2)),
}


@pytest.mark.parametrize("name", MEANS)
def test_mean_of_equal_integers(target, name):
    g = Graph()
    check_exactly(g, MEANS[name](g, g.feed(np.tile(LEVELS, (11, 11)))), LEVELS)


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
def test_linear_resize_keeps_a_mask_of_ones(target, coordinates):
    g = Graph()
    x = g.feed(np.ones((1, 1, 14, 14), np.float32))
    y = g.resize(x, "linear", coordinates, sizes=(1, 1, 33, 9))
    assert (g.session(y).run(None, g.feeds)[0] == 1).all()

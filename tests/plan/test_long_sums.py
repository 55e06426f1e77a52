"""Long sums against float64. The terms are equal, so that a running sum's errors lean one way."""

import numpy as np
import pytest

import convolt
from convolt.runtime import Schedule
from convolt.testing import ints
from tests.support import oracles
from tests.support.graphs import Graph

TERM = np.float32(0.7)
EXACT = float(TERM)


def terms(*shape):
    return np.full(shape, TERM)


def ones(*shape):
    return np.ones(shape, np.float32)


def run(kind, x, *others, fed=False, opset=19, **attributes):
    g = Graph(opset)
    y = g.op(kind, g.feed(x), *(map(g.feed, others) if fed else others), **attributes)
    return g.session(y, threads=2).run(None, g.feeds)[0]


def softmax(n):
    x = terms(n)
    x[0] = 1
    return run("Softmax", x)[0], 1 / (1 + (n - 1) * np.exp(EXACT - 1))


def layer_norm(n):
    """The rows are short, and cannot be merged."""
    g, x = Graph(), terms(n // 2, 3)
    x[:, 1] = -TERM
    y = g.op("Slice", g.feed(x), ints(0), ints(2), ints(1))
    y = g.op("LayerNormalization", y, ones(2), axis=0, epsilon=0.0)
    return g.session(y).run(None, g.feeds)[0][0, 0], 1


def fold(n):
    taps = n // 256
    return convolt.col2im(terms(1, taps, taps), [2 * taps - 1], [taps])[
        0, 0, taps - 1
    ], taps * EXACT


def weight_gradient(n, groups, rows):
    shape = (1, 2, rows, n // rows)
    dw = convolt.conv_grad_weights(
        ones(*shape), terms(*shape), (2, 2 // groups, 1, 1), groups=groups
    )
    return dw, n * EXACT


# Each gives a result and its true value, for a power of four of terms.
SUMS = {
    "matmul, fed": lambda n: (run("MatMul", terms(2, n), ones(n, 3), fed=True), n * EXACT),
    "matmul, constant": lambda n: (run("MatMul", terms(2, n), ones(n, 3)), n * EXACT),
    "gemm": lambda n: (run("Gemm", terms(2, n), ones(3, n), terms(3), transB=1), (n + 1) * EXACT),
    "conv, deep": lambda n: (run("Conv", terms(1, n, 1, 2), ones(2, n, 1, 1)), n * EXACT),
    "conv, long": lambda n: (run("Conv", terms(1, 1, n), ones(2, 1, n)), n * EXACT),
    "first layer, 3-D": lambda n: (
        run("Conv", terms(1, 1, 64, 64, 64), ones(2, 1, 64, 64, 64)),
        64**3 * EXACT,
    ),
    "depthwise": lambda n: (run("Conv", terms(1, 2, n), ones(2, 1, n), group=2), n * EXACT),
    "average pool": lambda n: (
        run("AveragePool", terms(1, 2, n // 32, 32), kernel_shape=(n // 32, 32)),
        EXACT,
    ),
    "one row": lambda n: (run("ReduceSum", terms(4 * n)), 4 * n * EXACT),
    "short rows": lambda n: (run("ReduceSum", terms(n, 2, 2), ints(0, 2)), 2 * n * EXACT),
    "columns": lambda n: (run("ReduceSum", terms(n, 2), ints(0)), n * EXACT),
    "softmax": softmax,
    "layer norm": layer_norm,
    "area resize": lambda n: (convolt.resize(terms(1, 1, 1, n // 4), (1, 1), mode="area"), EXACT),
    "antialiased resize": lambda n: (
        convolt.resize(terms(1, n // 4, 1, 16), (2, 1), antialias=True, channels_last=True),
        EXACT,
    ),
    "resize gradient": lambda n: (
        convolt.resize_grad(terms(1, 1, 1, n // 4), (1, 1, 1, 1)),
        n // 4 * EXACT,
    ),
    "bias gradient": lambda n: (convolt.conv_grad_bias(terms(n, 2, 2)), 2 * n * EXACT),
    "weight gradient, long rows": lambda n: weight_gradient(n, 1, 4),
    "weight gradient, many bands": lambda n: weight_gradient(4 * n, 1, n // 64),
    "weight gradient, depthwise": lambda n: weight_gradient(n, 2, 1024),
    "fold": fold,
}


@pytest.mark.parametrize("name", SUMS)
def test_sum_does_not_drift(target, name):
    actual, expected = SUMS[name](2**20)
    np.testing.assert_allclose(actual, expected, rtol=6e-6)


def test_area_resize_of_a_long_axis(target, rng):
    x = rng.random((1, 1, 4, 200_000), np.float32) + 1000
    np.testing.assert_allclose(convolt.resize(x, (1, 1), mode="area"), x.mean(dtype=float), 1e-5)


@pytest.mark.parametrize(
    ("channels", "kernel", "groups"), [(1901, 3, 1), (70, 17, 1), (20, 35, 20)]
)
def test_long_convolution_has_the_same_bits_in_any_tile(target, rng, channels, kernel, groups):
    """Whether a tap in the padding is skipped depends on the tile."""
    x = rng.random((1, 9, 9, channels), np.float32)
    w, bias = rng.random((20, channels // groups, kernel, kernel), np.float32), ones(20)
    options = {"padding": kernel, "stride": 3, "groups": groups, "channels_last": True}
    first, second = (
        convolt.conv(x, w, bias, **options, threads=threads, schedule=Schedule(tile_rows=rows))
        for threads, rows in ((1, 1), (2, 5))
    )
    np.testing.assert_array_equal(first, second)
    expected = oracles.conv(x, w, (3, 3), (1, 1), (kernel,) * 4, groups) + 1
    np.testing.assert_allclose(first, expected, rtol=2e-6)


def test_a_deep_product_is_paired_in_chunks(target):
    g, depth = Graph(), 12_547
    x, weights, bias = g.input(2, 7, depth), g.weight(128, depth).T.copy(), g.random(128)
    y = g.op("Relu", g.op("Add", g.op("MatMul", x, weights), bias))
    expected = np.maximum(g.feeds[x].astype(float) @ weights + bias, 0).astype(np.float32)
    algorithms = g.check(y, expected=[expected])
    assert algorithms == ["matmul (paired)" if target.has_spare_adders else "matmul"]


def test_chunks_of_a_deep_product_do_not_drift(rng):
    weights = np.tile(rng.uniform(1, 2, 128).astype(np.float32), (2**15, 1))
    actual = run("MatMul", terms(8, len(weights)), weights)
    np.testing.assert_allclose(actual[0], len(weights) * EXACT * weights[0].astype(float), 3e-5)

import pickle

import numpy as np
import pytest

import convolt
from convolt.testing import floats
from tests.cases import CASES, IN_KERNELS, within_if
from tests.support.graphs import Graph


def check_case(model, feeds, expected):
    session = convolt.InferenceSession(model.SerializeToString(), threads=2)
    results = session.run(None, feeds)
    for actual, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-4, strict=True)
    np.testing.assert_equal(pickle.loads(pickle.dumps(session)).run(None, feeds), results)
    return session


@pytest.mark.parametrize("name", CASES)
def test_reported_case(name):
    model, feeds, expected = CASES[name]()
    session = check_case(model, feeds, expected)
    if name in IN_KERNELS:
        assert all(step.native for step in session.trace(feeds).steps)


@pytest.mark.parametrize("name", CASES)
def test_reported_case_within_if(name):
    check_case(*within_if(CASES[name]()))


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_a_window_of_nan_stays_nan(kind):
    g = Graph()
    data = np.ones((1, 20, 4, 4), np.float32)
    data[:, :, :2, :2] = np.nan
    y = g.op(kind, g.feed(data), kernel_shape=(2, 2), strides=(2, 2))
    g.check(y, expected=[data[:, :, ::2, ::2]])


@pytest.mark.parametrize(("kind", "combine"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_ceil_mode_kernel_larger_than_its_input(kind, combine):
    g = Graph()
    y = g.op(kind, g.input(1, 20, 2, 2), kernel_shape=(3, 3), strides=(2, 2), ceil_mode=1)
    g.check(y, expected=[combine(g.feeds["x0"], axis=(2, 3), keepdims=True)])


def test_batch_norm_after_a_grouped_conv_transpose():
    g = Graph()
    y = g.op(
        "ConvTranspose",
        g.input(1, 12, 5, 6),
        g.weight(12, 5, 3, 3),
        g.random(15),
        group=3,
        strides=(2, 2),
    )
    y = g.batch_norm(y, 15)
    g.check(y)
    assert "fold_batch_norm" in [made.rule for made in g.session(y).decisions if not made.reason]


@pytest.mark.parametrize("bounds", [(), (-0.5,), ("", 0.5), ("", -0.5), (0.7, 0.2)])
@pytest.mark.parametrize("relu_first", [True, False])
def test_relu_beside_a_clip_that_omits_a_bound(bounds, relu_first):
    g = Graph()
    limits = [bound and floats(bound).reshape(()) for bound in bounds]
    x = g.conv(g.input(1, 8, 5, 5), 20, 8, 1, 1)
    y = (
        g.op("Clip", g.op("Relu", x), *limits)
        if relu_first
        else g.op("Relu", g.op("Clip", x, *limits))
    )
    g.check(y)

"""Indices that are a broadcast pick whole rows, with the same result as their copy."""

import numpy as np
import pytest

from convolt.host.indexing import gather_elements, scatter_elements
from convolt.testing import ints
from tests.support.graphs import Graph

BROADCASTS = pytest.mark.parametrize(
    ("column", "shape", "axis"),
    [
        ((3, 1, 1), (3, 5, 6), 0),
        ((3, 1, 1), (3, 4, 6), 0),
        ((3, 1, 1), (3, 5, 2), 0),
        ((4, 2, 1), (4, 2, 6), 1),
        ((1, 2, 1), (4, 2, 6), 1),
        ((1, 1, 1), (4, 5, 6), 1),
        ((4, 5, 1), (4, 5, 6), 2),
    ],
)


@BROADCASTS
def test_gather(rng, column, shape, axis):
    g = Graph()
    x, indices = g.random(4, 5, 6), np.broadcast_to(rng.integers(-4, 4, column), shape)
    (expected,) = g.by_onnxruntime(g.op("GatherElements", g.feed(x), indices.copy(), axis=axis))
    np.testing.assert_array_equal(gather_elements(x, indices, axis=axis), expected, strict=True)


@BROADCASTS
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatter(rng, column, shape, axis, reduction):
    g, options = Graph(18), {"axis": axis, "reduction": reduction}
    x, updates = rng.integers(0, 99, (4, 5, 6)), rng.integers(0, 99, shape)
    indices = np.broadcast_to(rng.integers(-4, 4, column), shape)
    y = g.op("ScatterElements", g.feed(x), indices.copy(), updates, **options)
    actual = scatter_elements(np.asfortranarray(x), indices, updates, **options)
    np.testing.assert_array_equal(actual, g.by_onnxruntime(y)[0], strict=True)


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
def test_an_expand_is_not_copied_for_a_later_stage():
    g = Graph()
    indices = g.op("Expand", g.feed(ints(2, 0).reshape(2, 1)), ints(2, 777))
    rows = g.op("Compress", g.input(4, 777), g.feed(np.array([True, False, True, True])), axis=0)
    y = g.op("GatherElements", rows, indices)
    session = g.session(y)
    np.testing.assert_array_equal(session.run(None, g.feeds)[0], g.by_onnxruntime(y)[0])
    assert "copy" not in [step.algorithm for step in session.trace(g.feeds).steps]


def test_an_expand_is_a_view_for_a_host_operator():
    g = Graph()
    rows = g.op("Expand", g.op("Neg", g.input(3, 1)), ints(3, 777))
    y = g.op("Compress", rows, g.feed(np.array([True, False, True])), axis=0)
    assert g.check(y, native=False) == ["elementwise", "host", "host"]

"""Softmax of long rows, which has a kernel of its own, against float64 NumPy."""

import numpy as np
import pytest

from tests.support.graphs import Graph
from tests.support.guarded import fenced


@pytest.mark.parametrize("length", [256, 257, 319, 18710])
def test_rows_with_an_epilogue_and_values_that_are_not_finite(target, length):
    g = Graph()
    x, addend = 5 * g.random(2, 4, length) - 90, g.random(4, 1) / length
    x[0, 0, ::2], x[0, 1], x[0, 2, -1], x[0, 3, 7], x[1, 0, -1] = (
        -np.inf,
        -np.inf,
        np.nan,
        np.inf,
        99,
    )
    turned = g.op(
        "Transpose", g.feed(fenced(np.ascontiguousarray(x.swapaxes(0, 1)))), perm=(1, 0, 2)
    )
    session = g.session(g.op("Add", g.op("Softmax", turned), addend), threads=2)
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype(float) - x.max(-1, keepdims=True))
    expected = powers / powers.sum(-1, keepdims=True) + addend
    np.testing.assert_allclose(session.run(None, g.feeds)[0], expected, rtol=1e-5, atol=1e-9)
    assert [step.algorithm for step in session.trace(g.feeds).steps] == ["softmax"]

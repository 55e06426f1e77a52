"""The operators that detectors end in, against ONNX Runtime."""

import numpy as np
import pytest

from convolt import InputError, ShapeError
from convolt.testing import floats, ints
from tests.support.graphs import Graph

pytestmark = pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")


@pytest.mark.parametrize("is_centred", [0, 1])
@pytest.mark.parametrize(
    ("most", "overlap", "least"), [(2**62, 0.3, 0.2), (17, 0.0, None), (0, 0.5, 0), (5, 0.5, 2)]
)
def test_suppression(target, rng, is_centred, most, overlap, least):
    g = Graph()
    # Whole numbers give equal scores, empty boxes, and overlaps exactly at the threshold.
    boxes = g.feed(rng.integers(0, 30, (2, 300, 4)).astype(np.float32))
    scores = g.feed(rng.integers(0, 50, (2, 3, 300)).astype(np.float32) / 50)
    limits = [ints(most), floats(overlap), *[floats(least or 0)] * (least is not None)]
    y = g.op("NonMaxSuppression", boxes, scores, *limits, center_point_box=is_centred)
    g.check(y, native=False)


@pytest.mark.parametrize(
    ("count", "overlap", "cause"), [(6, 0.5, r"\(1, 5, 4\) do not fit"), (5, -1, "from 0 to 1")]
)
def test_suppression_names_what_is_wrong(count, overlap, cause):
    g = Graph()
    y = g.op("NonMaxSuppression", g.input(1, 5, 4), g.input(1, 2, count), ints(3), floats(overlap))
    with pytest.raises((InputError, ShapeError), match=cause):
        g.session(y).run(None, g.feeds)


@pytest.mark.parametrize(
    ("shape", "batch_dims"),
    [((7, 1), 0), ((3,), 0), ((0, 2), 0), ((4, 2, 6, 2), 1), ((4, 5, 1), 2)],
)
def test_gather_nd(rng, shape, batch_dims):
    g = Graph()
    y = g.op("GatherND", g.input(4, 5, 6), rng.integers(-4, 4, shape), batch_dims=batch_dims)
    g.check(y)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatter_nd(reduction):
    g = Graph()
    indices = np.array([[[0, 1], [3, -1]], [[2, 2], [-4, 0]]])
    y = g.op("ScatterND", g.input(4, 5, 6), indices, g.input(2, 2, 6), reduction=reduction)
    g.check(y)

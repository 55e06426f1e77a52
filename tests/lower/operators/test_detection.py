"""The operators that detectors end in, against ONNX Runtime."""

import numpy as np
import pytest

from convolt import InputError, ShapeError
from convolt.host import suppression
from convolt.kernels.detection.few_boxes import MOST_CANDIDATES
from convolt.testing import floats, ints
from tests.support.graphs import Graph

pytestmark = pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")


@pytest.mark.parametrize("is_centred", [0, 1])
@pytest.mark.parametrize(
    ("most", "overlap", "least"), [(2**62, 0.3, 0.2), (17, 0.0, None), (0, 0.5, 0), (5, 0.5, 2)]
)
@pytest.mark.parametrize("count", [300, 3001])
def test_suppression(target, rng, is_centred, most, overlap, least, count):
    g = Graph()
    # Whole numbers give equal scores, empty boxes, and overlaps exactly at the threshold.
    boxes = g.feed(rng.integers(0, 30, (2, count, 4)).astype(np.float32))
    scores = g.feed(rng.integers(0, 50, (2, 3, count)).astype(np.float32) / 50)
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


@pytest.mark.parametrize("most", [2**62, 2100])
def test_suppression_of_classes_that_are_moved_apart(rng, most):
    g = Graph()
    lows = rng.uniform(0, 60, (6000, 2)) + 90 * rng.integers(0, 40, (6000, 1))
    boxes = np.concatenate([lows, lows + rng.uniform(0, 30, lows.shape)], 1, dtype=np.float32)
    scores = rng.integers(-200, 200, (1, 1, 6000)).astype(np.float32) * rng.choice(
        floats(-1, 1), 6000
    )
    y = g.op("NonMaxSuppression", g.feed(boxes[None]), g.feed(scores), ints(most), floats(0.3))
    g.check(y, native=False)
    assert 2100 <= len(g.by_onnxruntime(y)[0]) < 5000


@pytest.mark.parametrize("candidates", [1, MOST_CANDIDATES, MOST_CANDIDATES + 1])
def test_only_a_long_list_links_a_kernel(monkeypatch, target, rng, candidates):
    g, count, links, link = Graph(), MOST_CANDIDATES + 37, [], suppression.run_once
    monkeypatch.setattr(suppression, "run_once", lambda call: links.append(link(call)))
    # No two boxes meet, so all candidates are kept. Only the last list may be long.
    boxes = np.arange(count, dtype=np.float32)[None, :, None] + floats(0, 0, 1, 1)
    scores = np.stack([rng.permutation(count) - count + n for n in (0, 50, candidates)])
    fed = g.feed(boxes), g.feed(scores[None].astype(np.float32))
    y = g.op("NonMaxSuppression", *fed, ints(2**62), floats(0.5), floats(-0.5))
    (rows,) = g.session(y).run(None, g.feeds)
    np.testing.assert_array_equal(rows, g.by_onnxruntime(y)[0], strict=True)
    assert len(rows) == 50 + candidates
    assert len(links) == (candidates > MOST_CANDIDATES)


@pytest.mark.parametrize("shape", [(0, 2, 5), (1, 0, 5), (1, 2, 0), (0, 1, 3000)])
def test_suppression_of_nothing(shape):
    g = Graph()
    y = g.op("NonMaxSuppression", g.input(shape[0], shape[2], 4), g.input(*shape), ints(3000))
    assert g.session(y).run(None, g.feeds)[0].shape == (0, 3)


@pytest.mark.parametrize("count", [8, 3000])
def test_scores_rank_by_value_and_then_by_place(target, count):
    g, scores = Graph(), np.full((1, 1, count), np.nan, np.float32)
    scores[..., :8] = [np.nan, -np.inf, -0.0, 1e-42, 0, np.inf, -1e-42, -0.0]
    y = g.op("NonMaxSuppression", g.feed(np.zeros((1, count, 4), "f")), g.feed(scores), ints(8))
    assert g.session(y).run(None, g.feeds)[0][:, 2].tolist() == [5, 3, 2, 4, 7, 6, 1, 0]


@pytest.mark.parametrize("count", [4, 3000])
def test_a_nan_box_meets_no_other_and_a_nan_score_comes_last(count):
    g = Graph()
    boxes, scores = np.tile(floats(0, 0, 1, 1), (1, count, 1)), np.zeros((1, 1, count), np.float32)
    boxes[0, 0], boxes[0, 2, 0], scores[..., 0] = [5, 5, 6, 6], np.nan, -np.nan
    y = g.op("NonMaxSuppression", g.feed(boxes), g.feed(scores), ints(count), floats(0.5))
    assert g.session(y).run(None, g.feeds)[0][:, 2].tolist() == [1, 2, 0]

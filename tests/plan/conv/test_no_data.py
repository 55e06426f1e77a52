"""Rasters mark gaps with a huge number or NaN. Windows that miss the gap must not show it."""

import numpy as np
import pytest

from tests.support.graphs import Graph

LAYERS = {
    "dilated": ("Conv", (64, 24, 24), (64, 64, 3, 3), {"dilations": [2, 2]}),
    "one axis": ("Conv", (128, 200), (128, 128, 5), {}),
    "transposed": ("ConvTranspose", (64, 20, 20), (64, 64, 3, 3), {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gap_stays_local(name, spare_adders):
    kind, shape, filter_shape, options = LAYERS[name]
    g = Graph()
    x = g.input(1, *shape)
    y = g.op(kind, x, g.weight(*filter_shape), **options)
    session, gap = g.session(y), (..., *[slice(size // 3, size // 2) for size in shape[1:]])
    g.feeds[x][gap] = np.nan
    (expected,) = g.by_onnxruntime(y)
    is_clean = ~np.isnan(expected)
    assert 0.5 < is_clean.mean() < 1
    for marker in (np.nan, -9999, np.finfo(np.float32).min):
        g.feeds[x][gap] = marker
        (actual,) = session.run(None, g.feeds)
        np.testing.assert_allclose(actual[is_clean], expected[is_clean], 1e-4, 1e-4)

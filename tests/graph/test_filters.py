"""The weights that rewrites must not rearrange or scale."""

import numpy as np
import pytest

from tests.support.rewrites import Trial, normal


def convolved(reader, w, conv, x="float[1, 4, 3]", **weights):
    text = (
        f"({x} x, float[4, 4, 1] fed) => ({x.partition('[')[0]}[] y) {{ c = {conv} y = {reader} }}"
    )
    return Trial(text, **{"w": w, "k": np.array(2, w.dtype)} | weights)


POOL, DOUBLE, W = "GlobalAveragePool(c)", "Mul(c, k)", normal(4, 4, 1)
PLAIN = "Conv(x, w)"


@pytest.mark.parametrize(
    "trial",
    [
        convolved(POOL, W, "Conv(x, fed)"),
        convolved(POOL, W, "ConvTranspose(x, w)"),
        convolved(POOL, W.astype(np.float16), PLAIN, "float16[1, 4, 3]"),
        convolved(POOL, normal(4, 0, 1), PLAIN, "float[1, 0, 3]"),
        convolved(POOL, normal(4, 4), "Conv<strides = [1]>(x, w)", "float[]"),
        convolved("Floor(p) p = " + POOL, W, PLAIN),
    ],
    ids=["fed", "transposed", "half floats", "empty", "no window", "exact"],
)
def test_filters_that_stay_where_they_are(trial):
    trial.assert_left("pool_before_widening")


GROUPS = "ConvTranspose<group = {}>(x, w)"


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (convolved(DOUBLE, W.astype(np.float16), PLAIN, "float16[1, 4, 3]"), "rounded differently"),
        (convolved(DOUBLE, normal(1, 4, 1), PLAIN, k=normal(4, 1)), "not one per channel"),
        (convolved(DOUBLE, W, "Conv(x, w, b)", b=normal(1)), "not one per channel"),
        (convolved(DOUBLE, normal(4, 0, 1), PLAIN, "float[1, 0, 3]"), "not one per channel"),
        (convolved(DOUBLE, W, GROUPS.format(3), "float[1, c, 3]"), "not one per channel"),
        (convolved(DOUBLE, W, "Conv<group = 0>(x, w)"), "not one per channel"),
    ],
)
def test_filters_that_are_not_scaled(trial, reason):
    trial.assert_left("fold_scale", reason)


def test_an_offset_does_not_copy_the_weights():
    graph, _ = convolved("Add(c, k)", W, PLAIN).rewritten("fold_scale")
    assert [node.inputs[1].name for node in graph] == ["w"]

"""Attention masks and normalisation."""

import numpy as np

from convolt.testing import floats
from tests.cases.building import F32, case, column, inside_if, scalar, softmax64
from tests.support.graphs import Case, Graph


def masked(fill: float, flush: bool) -> Case:
    g = Graph(20)
    q, k, v = g.random(2, 19, 24), g.random(2, 24, 19), g.random(2, 19, 24)
    mask = np.triu(np.full((19, 19), fill, F32))  # row 0 sees nothing
    weights = g.op("Softmax", g.op("Add", g.op("MatMul", g.feed(q), g.feed(k)), mask))
    exact = softmax64((q.astype(float) @ k + mask).astype(F32).astype(float))
    if flush:
        weights, exact = (
            g.op("Where", g.op("IsNaN", weights), scalar(0), weights),
            np.nan_to_num(exact),
        )
    return g.done(g.op("MatMul", weights, g.feed(v)), expected=[exact @ v])


@case
def softmax_nan_stays_in_its_row() -> Case:
    return masked(-np.inf, False)


@case
def softmax_mask_lowest_float() -> Case:
    return masked(np.finfo(F32).min, False)


@case
def attention_row_fully_masked() -> Case:
    g = Graph(23)
    q, k, v = (g.random(1, 2, 9, 16) for _ in range(3))
    mask = np.tril(np.ones((9, 9), bool), -1)
    exact = (
        np.nan_to_num(softmax64(np.where(mask, q.astype(float) @ k.swapaxes(2, 3) / 4, -np.inf)))
        @ v
    )
    return g.done(
        g.op("Attention", g.feed(q), g.feed(k), g.feed(v), g.feed(mask)), expected=[exact]
    )


def standard(x: np.ndarray, groups: int) -> np.ndarray:
    rows = x.astype(float).reshape(groups, -1)
    return (
        (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    ).reshape(x.shape)


@case
def layer_norm_large_mean() -> Case:
    """Small integers on top of 30,000: every value and sum is exact in float32."""
    g = Graph()
    data = (30_000 + g.rng.integers(-3, 4, (5, 64))).astype(F32)
    return g.done(
        g.op("LayerNormalization", g.feed(data), np.ones(64, F32)), expected=[standard(data, 5)]
    )


@case
def group_norm_large_mean() -> Case:
    g = Graph(21)
    data = (3_000 + g.rng.integers(-3, 4, (2, 24, 16, 16))).astype(F32)
    y = g.op("GroupNormalization", g.feed(data), np.ones(24, F32), np.zeros(24, F32), num_groups=6)
    return g.done(y, expected=[standard(data, 12)])


def instance_norm(data: np.ndarray) -> Case:
    g = Graph()
    channels = data.shape[1]
    y = g.op("InstanceNormalization", g.feed(data), np.ones(channels, F32), np.zeros(channels, F32))
    return g.done(y, expected=[standard(data, channels)])


@case
def instance_norm_large_image() -> Case:
    """A million pixels near 200, as style transfer meets them."""
    return instance_norm(np.random.default_rng(0).normal(200, 2, (1, 3, 1024, 1024)).astype(F32))


def batch_norm_opset11(wrap: bool) -> Case:
    g = Graph(11)
    data, (gain, shift, mean), variance = (
        g.random(2, 4, 5, 7) + 3,
        g.random(3, 4),
        floats(0.5, 1, 2, 3),
    )
    x = g.feed(data)
    build = lambda: g.op("BatchNormalization", x, gain, shift, mean, variance)  # noqa: E731
    exact = (data - column(mean)) / np.sqrt(column(variance) + 1e-5) * column(gain) + column(shift)
    return g.done(inside_if(g, build) if wrap else build(), expected=[exact])


@case
def batch_norm_opset11_plain() -> Case:
    return batch_norm_opset11(False)


@case
def batch_norm_opset11_inside_if() -> Case:
    """One output means inference, although momentum has a default."""
    return batch_norm_opset11(True)

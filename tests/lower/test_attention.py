"""Attention as one step: against float64 NumPy, in every spelling, and its near misses."""

import tracemalloc

import numpy as np
import pytest

import convolt
from convolt.accuracy import compare
from convolt.testing import floats, ints
from tests.support.graphs import Graph
from tests.support.guarded import fenced

LOWEST = np.finfo(np.float32).min


def attended(q, k, v, adjust=lambda scores: scores):
    with np.errstate(invalid="ignore"):
        scores = adjust(q.astype(float) @ k.astype(float).swapaxes(-1, -2))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v


def factors(g, queries, keys, depth=8, features=8, stack=(2,)):
    shapes = (queries, depth), (keys, depth), (keys, features)
    return [fenced(g.random(*stack, *shape)) for shape in shapes]


def spelled(g, q, k, v, adjust=lambda scores: scores, after=lambda weights: weights):
    order = [*range(k.ndim - 2), k.ndim - 1, k.ndim - 2]
    scores = g.op("MatMul", g.feed(q), g.op("Transpose", g.feed(k), perm=order))
    return g.op("MatMul", after(g.op("Softmax", adjust(scores), axis=-1)), g.feed(v))


def fused_result(g, y, threads=2):
    session = g.session(y, threads=threads)
    algorithms = [step.algorithm for step in session.trace(g.feeds).steps]
    assert "attention" in algorithms
    assert "softmax" not in algorithms
    return session.run(None, g.feeds)[0]


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (49, 121, 17, 33), (99, 250, 36, 7), (80, 9, 16, 16)], ids=str
)
def test_edges_of_panels_blocks_and_tiles(target, sizes):
    g = Graph()
    q, k, v = factors(g, *sizes)
    bias = g.random(2, *sizes[:2])
    y = spelled(g, q, k, v, lambda scores: g.op("Add", scores, g.feed(fenced(bias))))
    result = fused_result(g, y)
    np.testing.assert_allclose(result, attended(q, k, v, lambda s: s + bias), atol=2e-5)
    np.testing.assert_array_equal(result, fused_result(g, y, threads=1))


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_a_single_query_keeps_non_finite_values_local(zeroes_nan):
    g = Graph()
    q, k, v = factors(g, 1, 251, 19, 21, stack=(6,))
    mask = np.zeros((6, 1, 251), np.float32)
    mask[0], mask[1], mask[2, :, :130], mask[3, :, 200] = -np.inf, LOWEST, -np.inf, 300
    k[4, 125, 0], v[5, 250, 5] = np.nan, np.inf

    def cleaned(weights):
        return g.op("Where", g.op("IsNaN", weights), floats(0), weights) if zeroes_nan else weights

    y = spelled(g, q, k, v, lambda scores: g.op("Add", scores, mask), cleaned)
    expected = attended(q, k, v, lambda scores: scores + mask)
    expected[[0, 4]] = 0 if zeroes_nan else np.nan
    np.testing.assert_allclose(fused_result(g, y), expected, atol=2e-5)


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_masks_and_non_finite_values_stay_local(target, zeroes_nan):
    g = Graph()
    q, k, v = factors(g, 9, 250, stack=(3,))
    mask = np.zeros((9, 250), np.float32)
    mask[0], mask[1], mask[2, :130], mask[3, 100:], mask[4, 7] = (
        -np.inf,
        LOWEST,
        *[-np.inf] * 2,
        300,
    )
    mask[5, 200] = np.inf
    q[0, 6, 3] = k[1, 125, 0] = v[2, 249, 5] = np.nan

    def cleaned(weights):
        return g.op("Where", g.op("IsNaN", weights), floats(0), weights) if zeroes_nan else weights

    y = spelled(g, q, k, v, lambda scores: g.op("Add", scores, mask), cleaned)
    expected = attended(q, k, v, lambda scores: scores + mask)
    assert np.isfinite(expected[0, [1, 2, 3, 4, 7, 8]]).all()
    if zeroes_nan:
        expected[:, [0, 5]] = expected[0, 6] = expected[1] = 0
    np.testing.assert_allclose(fused_result(g, y), expected, atol=2e-5)


def test_a_where_hides_the_nan_of_padded_keys():
    g = Graph()
    q, k, v = factors(g, 20, 30)
    is_real = np.arange(30) < np.reshape([30, 11], (2, 1, 1))
    k[1, 11:] = np.nan
    y = spelled(g, q, k, v, lambda scores: g.op("Where", g.feed(is_real), scores, floats(-1e9)))
    expected = attended(q, k, v, lambda scores: np.where(is_real, scores, -1e9))
    np.testing.assert_allclose(fused_result(g, y), expected, atol=2e-5)


def test_a_million_equal_weights_do_not_drift():
    g = Graph()
    k, v = np.zeros((10**6, 1), np.float32), np.full((10**6, 1), 0.7, np.float32)
    np.testing.assert_allclose(fused_result(g, spelled(g, k[:1], k, v)), 0.7, rtol=3e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_shifted_windows_read_and_write_their_heads_in_place(batch):
    g, windows = Graph(), 4 * batch
    packed = g.op("Transpose", g.input(windows, 9, 3, 2, 8), perm=[2, 0, 3, 1, 4])
    q, k, v = (g.op("Squeeze", x, ints(0)) for x in g.ops("Split", 3, packed, ints(1, 1, 1)))
    k = g.op("Div", g.op("Transpose", k, perm=[0, 1, 3, 2]), floats(-2))
    scores = g.op("Add", g.op("MatMul", g.op("Mul", q, floats(0.4)), k), g.random(1, 2, 9, 9))
    scores = g.op("Add", g.op("Reshape", scores, ints(-1, 4, 2, 9, 9)), g.random(1, 4, 1, 9, 9))
    mixed = g.op("MatMul", g.op("Softmax", g.op("Reshape", scores, ints(-1, 2, 9, 9))), v)
    joined = g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), ints(windows, 9, 16))
    assert g.check(joined) == ["attention"]


def test_shared_keys_capped_scores_and_an_epilogue():
    g = Graph()
    q, k, v = g.random(2, 3, 5, 8), g.random(2, 1, 7, 8), g.random(7, 4)
    y = spelled(g, q, k, v, lambda s: g.op("Mul", g.op("Tanh", s), g.input(3, 1, 1)))
    assert g.check(g.op("Relu", g.op("Add", y, g.input(5, 4)))) == ["attention"]


@pytest.mark.parametrize("mask", [None, "keys", "rows", "added"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_operator(mask, is_packed):
    g = Graph(23)
    q, k, v = factors(g, 5, 7, stack=(2, 3))
    given = {
        None: np.ones(7, bool),
        "keys": np.arange(7) < np.reshape([7, 3], (2, 1, 1, 1)),
        "rows": np.tri(5, 7, -1, bool),
        "added": np.where(np.tri(5, 7, -1), g.random(3, 5, 7), -np.inf).astype(np.float32),
    }[mask]
    bias = given if mask == "added" else np.where(given, 0, -np.inf)
    expected = np.nan_to_num(attended(q, k, v, lambda scores: scores / np.sqrt(8) + bias))
    if is_packed:
        q, k, v, expected = (x.swapaxes(1, 2).reshape(2, -1, 24) for x in (q, k, v, expected))
    options = {"q_num_heads": 3, "kv_num_heads": 3} if is_packed else {}
    y = g.op("Attention", *map(g.feed, [q, k, v, given][: 4 if mask else 3]), **options)
    np.testing.assert_allclose(fused_result(g, y), expected, atol=1e-5)


@pytest.mark.parametrize("sizes", [(1, 5), (50, 30), (130, 250)], ids=str)
def test_the_causal_operator(sizes):
    g = Graph(23)
    q, k, v = factors(g, *sizes, stack=(1, 2))
    y = g.op("Attention", *map(g.feed, (q, k, v)), is_causal=1, scale=1.0)
    expected = attended(q, k, v, lambda scores: np.where(np.tri(*sizes), scores, -np.inf))
    np.testing.assert_allclose(fused_result(g, y), expected, atol=1e-5)


def test_a_causal_mask_is_never_stored():
    g = Graph(23)
    y = g.op("Attention", *map(g.feed, factors(g, 4096, 4096, stack=(1, 1))), is_causal=1)
    fused_result(g, y)  # so that compiling does not count
    tracemalloc.start()
    try:
        fused_result(g, y)
        assert tracemalloc.get_traced_memory()[1] < 4096 * 4096 // 2
    finally:
        tracemalloc.stop()


def test_memory_grows_with_the_tokens():
    g = Graph(23)
    q, k, v = factors(g, 4096, 4096, stack=(1, 1))
    y = g.op("Attention", *map(g.feed, (q, k, v)), scale=1.0)
    trace = g.session(y).trace(g.feeds)
    assert [step.operators for step in trace.steps] == [("Mul", "MatMul", "Softmax", "MatMul")]
    assert trace.arena_bytes < 4 * q.nbytes
    assert (
        compare(fused_result(g, y)[..., -3:, :], attended(q[..., -3:, :], k, v).astype("f")).problem
        is None
    )


@pytest.mark.parametrize(
    ("miss", "reason"),
    [
        ("axis", "normalises axis 1"),
        ("returned", "needed elsewhere"),
        ("read again", "read twice"),
        ("changed", "changes its weights"),
        ("vector", None),
        ("broadcast", None),
        ("repeated", None),
        ("regrouped", None),
    ],
)
def test_near_misses_run_as_they_are_written(miss, reason):
    g = Graph()
    scores = g.op("MatMul", g.input(2, 6, 4), g.input(2, 4, 6))
    if miss == "broadcast":
        scores = g.op("Add", scores, g.input(3, 1, 6, 6))
    if miss == "repeated":
        scores = g.op(
            "Add", g.op("MatMul", g.input(3, 1, 6, 4), g.input(4, 6)), g.input(1, 2, 6, 6)
        )
    if miss == "regrouped":
        scores = g.op("Reshape", scores, ints(3, 4, 6))
    weights = g.op("Softmax", scores, axis=1 if miss == "axis" else -1)
    if miss == "changed":
        weights = g.op("Sqrt", weights)
    y = g.op("MatMul", weights, g.input(6) if miss == "vector" else g.input(6, 6))
    y = g.op("Add", y, weights) if miss == "read again" else y
    outputs = [y, weights] if miss == "returned" else [y]
    assert "softmax" in g.check(*outputs)
    (decision,) = [d for d in g.session(*outputs).decisions if d.rule == "fuse_attention"]
    assert reason in decision.reason if reason else decision.reason is None


def test_attention_among_constants_of_a_dynamic_batch_is_planned_away():
    """DETR's first decoder layer is like this."""
    g = Graph()
    x = g.input(2, 4, 4, dynamic=[0])
    same = g.op("Expand", g.random(4, 4), g.op("Shape", x))
    mixed = g.op("MatMul", g.op("Softmax", g.op("MatMul", same, same)), same)
    assert g.check(g.op("Add", x, g.op("Transpose", mixed, perm=[0, 2, 1]))) == ["elementwise"]


def test_it_can_be_switched_off():
    g = Graph()
    session = g.session(spelled(g, *factors(g, 3, 3)), disabled_optimizers=["fuse_attention"])
    assert "softmax" in [step.algorithm for step in session.trace(g.feeds).steps]


def test_sizes_that_do_not_fit_name_their_node():
    g = Graph()
    y = spelled(g, *factors(g, 3, 5))
    g.inputs[2].type.tensor_type.shape.dim[1].dim_param = "n"
    with pytest.raises(convolt.ConvoltError, match=r"MatMul.*cannot multiply \[2, 3, 5\] by"):
        g.session(y).run(None, g.feeds | {g.inputs[2].name: g.random(2, 4, 8)})

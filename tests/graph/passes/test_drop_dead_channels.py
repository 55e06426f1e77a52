import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, normal, or_missing, scan_rule

RULE = "drop_dead_channels"


@st.composite
def pruned_convolutions(draw, miss):
    g = Graph()
    x = g.conv(g.input(1, 3, draw(SIDES), 5), 40, 3, 1, 1)
    x = g.op(draw(st.sampled_from(["Relu", "Sigmoid", "HardSwish"])), x)
    filters = g.weight(4, 40, *[draw(st.sampled_from([1, 3]))] * 2)
    dead = g.rng.permutation(40)[: 5 if miss == "few" else draw(st.integers(16, 40))]
    filters[:, dead] = 2e-38 if miss == "tiny" else draw(st.sampled_from([0, 1e-40]))
    g.outputs = [g.op("Conv", x, filters), *[x] * (miss == "output")]
    return expecting(g, None)


@or_missing("output", "few", "tiny")
def test_scan(miss):
    scan_rule(RULE, pruned_convolutions(miss), miss)


def pruned(first="Conv(x, w, b)", activation="Relu", outputs="", **weights):
    filters = normal(4, 40, 1, 1)
    filters[:, 8:] = 0
    text = f"""(float[1, 40, 3, 3] x, float[40] fed) => (float[] y {outputs}) {{
        c = {first}
        a = {activation}(c)
        y = Conv(a, pruned)
    }}"""
    return Trial(text, **{"w": normal(40, 40, 1, 1), "b": normal(40), "pruned": filters} | weights)


def test_a_whole_vector_of_channels_is_kept():
    result = pruned().assert_becomes(RULE, ["Conv", "Relu", "Conv"])
    shapes = sorted(tuple(tensor.dims) for tensor in result.graph.initializer)
    assert shapes == [(4, 16, 1, 1), (16,), (16, 40, 1, 1)]


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (pruned(activation="Softmax<axis = 1>"), None),
        (pruned(first="Neg(x)"), None),
        (pruned("Conv<group = 2>(x, w, b)", w=normal(40, 20, 1, 1)), None),
        (pruned("Conv(x, w)", w=normal(48, 40, 1, 1)), None),
        (pruned(outputs=", float[] c"), "graph output"),
        (pruned("Conv(x, w, fed)"), "bias"),
        (pruned(b=normal(48)), "bias"),
    ],
)
def test_near_misses(trial, reason):
    trial.assert_left(RULE, reason)


def test_an_activation_of_the_input():
    text = "(float[1, 40, 3, 3] x) => (float[] y) { a = Relu(x) y = Conv(a, w) }"
    Trial(text, w=np.zeros((4, 40, 1, 1), np.float32)).assert_left(RULE)


def test_it_sees_through_a_spelled_out_swish():
    g = Graph()
    x = g.conv(g.input(1, 3, 6, 5), 40, 3, 1, 1)
    filters = g.weight(4, 40, 1, 1)
    filters[:, 3:33] = 0
    y = g.op("Conv", g.op("Mul", x, g.op("Sigmoid", x)), filters)
    g.check(y)
    made = [decision.rule for decision in g.session(y).decisions if not decision.reason]
    assert made == ["detect_activation", "drop_dead_channels", "fuse_epilogues"]

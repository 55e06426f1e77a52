import numpy as np
import pytest
from hypothesis import strategies as st

from convolt.testing import floats
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, normal, or_missing, scan_rule

RULE = "fold_constants"


@st.composite
def constants(draw, miss):
    g = Graph()
    weights = g.const(g.random(1, 1, draw(SIDES), draw(SIDES)))
    if miss == "default":
        g.feed(g.random(*g.initializers[0].dims), name=weights)
    if miss == "pooling":
        value = g.op("MaxPool", weights, kernel_shape=[2, 2])
    else:
        value = g.op(draw(st.sampled_from(["Exp", "Transpose", "ReduceMean", "Softmax"])), weights)
    g.op("Add", g.input(1), value)
    return expecting(g, None if miss else ["Add"])


@or_missing("default", "pooling")
def test_scan(miss):
    scan_rule(RULE, constants(miss), miss)


def folded(node, kind="float", opset=21, **weights):
    return Trial(f"(float[1] x) => ({kind}[] y) {{ {node} }}", opset, **weights)


BYTES, TENTH = np.arange(4, dtype=np.int8), np.float32(0.1)
HALVES = np.array([300, 3], np.float16)


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (folded("y = RandomNormal<shape = [3]>()"), "random"),
        (folded("y = DequantizeLinear(q, s)", q=BYTES, s=TENTH), "integer kernels"),
        (folded("y = Cast<to = 8>(q)", "string", q=BYTES), "not a tensor of numbers"),
        (
            folded("s = SequenceConstruct(w) y = SequenceLength(s)", "int64", w=TENTH),
            "not a tensor",
        ),
        (folded("y = Mul(h, h)", "float16", h=HALVES), "overflow"),
        (folded("y = RMSNormalization(w, w)", opset=23, w=normal(3)), "expanded first"),
    ],
)
def test_near_misses(trial, reason):
    trial.assert_left(RULE, reason)


@pytest.mark.parametrize(
    "trial",
    [
        folded("y = DequantizeLinear(q, s)", q=BYTES.astype(np.int16), s=TENTH),
        folded("y = DequantizeLinear<axis = 0, block_size = 2>(q, s)", q=BYTES, s=floats(1, 2)),
        folded("y = Cast<to = 1>(q)", q=BYTES),
        folded("y = Add(h, h)", "float16", h=HALVES),
        folded('u, "", y = Unique(q)', "int64", q=BYTES),
    ],
)
def test_what_resembles_a_near_miss_is_folded(trial):
    trial.assert_becomes(RULE, [])


def test_position_embeddings_are_resized_once():
    text = '(float[1,2,3,3] x) => (float[] y) { p = Resize<mode="cubic">(w, , , s) y = Add(x, p) }'
    trial = Trial(text, w=normal(1, 2, 5, 5), s=np.array([1, 2, 3, 3]))
    trial.assert_becomes(RULE, ["Add"])
    large = folded("y = Resize(w, , , s)", w=normal(1, 2, 5, 5), s=np.array([1, 2, 2000, 2000]))
    large.assert_left(RULE, "left to its kernel")

import pytest
from hypothesis import strategies as st

from convolt.testing import floats
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, normal, or_missing, scan_rule

RULE = "fold_batch_norm"


@st.composite
def normalised_convolutions(draw, miss):
    g, kind = Graph(), draw(st.sampled_from(["Conv", "ConvTranspose"]))
    groups, inputs, outputs = (draw(st.integers(1, 4)) for _ in range(3))
    filters = g.weight(
        *((groups * outputs, inputs) if kind == "Conv" else (groups * inputs, outputs)), 2, 3
    )
    x, bias = (
        g.input(1, groups * inputs, draw(SIDES), 5),
        [g.random(groups * outputs)] * draw(st.booleans()),
    )
    y = g.op(kind, x, g.feed(filters) if miss == "fed filters" else filters, *bias, group=groups)
    g.outputs = [g.batch_norm(y, groups * outputs)]
    g.outputs += [y] if miss == "output" else [g.op("Relu", y)] if miss == "reader" else []
    return expecting(g, None if miss else [kind])


@or_missing("reader", "output", "fed filters")
def test_scan(miss):
    scan_rule(RULE, normalised_convolutions(miss), miss)


def normalised(node="y = BatchNormalization(c, s, s, s, v)", opset=19, **weights):
    text = f"(float[2, 3, 4] x, float[3] fed) => (float[] y) {{ c = Conv(x, w) {node} }}"
    defaults = {"w": normal(3, 3, 1), "s": normal(3), "v": floats(1, 2, 3)}
    return Trial(text, opset, **defaults | weights)


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (normalised("y, m, n = BatchNormalization<training_mode = 1>(c, s, s, s, v)"), "own"),
        (normalised("y, m, n, p, q = BatchNormalization(c, s, s, s, v)", 9), "own"),
        (normalised("y = BatchNormalization(c, s, s, fed, v)"), "not constant"),
        (
            normalised("y = BatchNormalization<spatial = 0>(c, s, s, s, s)", 7, s=normal(3, 4)),
            "statistics are not one per channel",
        ),
        (normalised(v=floats(1, -2, 3)), "not finite"),
        (normalised("y = InstanceNormalization(c, s, s)"), None),
    ],
)
def test_near_misses(trial, reason):
    trial.assert_left(RULE, reason)

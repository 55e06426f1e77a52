import numpy as np
import pytest
from hypothesis import strategies as st

from convolt.testing import floats
from tests.support.graphs import Graph
from tests.support.rewrites import Trial, expecting, normal, or_missing, scan_rule

RULE = "fold_scale"


@st.composite
def scaled_convolutions(draw, miss):
    g, kind = Graph(), draw(st.sampled_from(["Conv", "ConvTranspose"]))
    groups = draw(st.sampled_from([1, 2]))
    bias = [g.random(4)] * draw(st.booleans())
    y = g.op(kind, g.input(1, 4, 4, 4), g.weight(4, 4 // groups, 1, 1), *bias, group=groups)
    shape = draw(st.sampled_from([(), (1,), (4, 1, 1), (1, 4, 1, 1)]))
    numbers = g.random(*{"per column": (4,), "more axes": (1, 1, 4, 1, 1)}.get(miss, shape))
    operator = "Mul" if miss == "zero" else draw(st.sampled_from(["Mul", "Add"]))
    operands = draw(
        st.permutations(
            [
                y,
                np.asarray(
                    numbers * (draw(st.sampled_from([0, 1e-36])) if miss == "zero" else 1),
                    np.float32,
                ),
            ]
        )
    )
    g.outputs = [g.op(operator, *operands)]
    g.outputs += [g.op("Relu", y)] if miss == "reader" else []
    return expecting(g, None if miss else [kind])


@or_missing("reader", "zero", "per column", "more axes")
def test_scan(miss):
    scan_rule(RULE, scaled_convolutions(miss), miss)


def scaled(numbers, x="float[1, 4, 3]", operator="Mul"):
    text = f"({x} x) => (float[] y) {{ c = Conv(x, w) y = {operator}(c, k) }}"
    return Trial(text, w=normal(4, 4, 1), k=numbers)


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (scaled(normal(1, 4, 1, 1)), "not one per channel"),
        (scaled(floats(1e30)), "huge"),
        (scaled(floats(np.nan)), "huge"),
        (scaled(normal(4, 1), "float[]"), None),
        (scaled(floats(2), operator="Sub"), None),
    ],
)
def test_near_misses(trial, reason):
    trial.assert_left(RULE, reason)

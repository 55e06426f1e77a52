import pytest
from hypothesis import strategies as st

from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, normal, or_missing, scan_rule

RULE = "pool_before_widening"


@st.composite
def pooled_convolutions(draw, miss):
    g = Graph()
    options = {"stride": {"strides": (2, 2)}, "padding": {"pads": (1,) * 4}, "groups": {"group": 2}}
    x, depth = g.input(2, 4, draw(SIDES), draw(SIDES)), 2 if miss == "groups" else 4
    y = g.conv(x, 2 if miss == "narrows" else 6, depth, 1, 1, **options.get(miss, {}))
    g.outputs = [g.op("GlobalAveragePool", y), y]
    return expecting(g, None if miss else ["Conv", "GlobalAveragePool", "Conv"])


@or_missing("narrows", "stride", "padding", "groups")
def test_scan(miss):
    scan_rule(RULE, pooled_convolutions(miss), miss)


@pytest.mark.parametrize(
    "nodes", ["y = GlobalAveragePool(x)", "c = Conv(x, w) y = GlobalMaxPool(c)"]
)
def test_other_pools(nodes):
    text = f"(float[1, 2, 3, 3] x) => (float[] y) {{ {nodes} }}"
    Trial(text, w=normal(4, 2, 1, 1)).assert_left(RULE)

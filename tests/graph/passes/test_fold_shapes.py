from hypothesis import strategies as st

from convolt.testing import ints
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, expecting, or_missing, scan_rule

RULE = "fold_shapes"


@st.composite
def shape_arithmetic(draw, miss):
    g = Graph()
    shape, axis = [draw(SIDES) for _ in range(3)], draw(st.integers(-3, 2))
    x = g.input(*shape, dynamic=[(axis + (not miss)) % 3])
    size = g.op("Gather", g.op("Shape", x), ints(axis))
    size = g.op(
        draw(st.sampled_from(["Add", "Mul", "Div", "Sub"])), size, ints(draw(st.integers(1, 2)))
    )
    g.op("Slice", x, ints(0), size, ints(1))
    return expecting(g, None if miss else ["Slice"])


@or_missing("dynamic")
def test_scan(miss):
    scan_rule(RULE, shape_arithmetic(miss), miss)

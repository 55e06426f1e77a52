import numpy as np
import pytest
from hypothesis import strategies as st

from convolt.testing import floats, ints
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, expecting, or_missing, scan_rule


@st.composite
def normalizations(draw, miss):
    opset, is_centred, side = draw(st.sampled_from([11, 18])), draw(st.booleans()), draw(SIDES)
    g = Graph(opset)
    x = g.input(side, side)

    def mean(value, axis, keepdims=1):
        if opset < 18:
            return g.op("ReduceMean", value, axes=[axis], keepdims=keepdims)
        return g.op("ReduceMean", value, ints(axis), keepdims=keepdims)

    last = draw(st.sampled_from([1, -1]))
    terms = g.op("Sub", x, mean(x, last)) if is_centred else x
    base = g.input(side, side) if miss == "other input" else terms
    if miss == "power" or draw(st.booleans()):
        squares = g.op("Pow", base, floats(4 if miss == "power" else 2))
    else:
        squares = g.op("Mul", base, base)
    variance = mean(squares, 0 if miss == "axis" else last, int(miss != "dropped axis"))
    root = g.op("Sqrt", g.op("Add", *draw(st.permutations([variance, floats(0.1)]))))
    if miss == "numerator" or draw(st.booleans()):
        inverse = g.op("Div", floats(2 if miss == "numerator" else 1), root)
        g.op("Mul", *draw(st.permutations([terms, inverse])))
    elif draw(st.booleans()):
        g.op("Mul", terms, g.op("Reciprocal", root))
    else:
        g.op("Div", terms, root)
    return expecting(g, None if miss else ["Standardize" if is_centred else "DivideByRms"])


@or_missing("other input", "power", "axis", "dropped axis", "numerator")
def test_scan(miss):
    scan_rule("detect_normalization", normalizations(miss), miss)


@pytest.mark.parametrize("op_type", ["LayerNormalization", "RMSNormalization"])
def test_rows_of_any_length_take_one_step(target, op_type):
    for shape in [(1, 1), (2, 5, 16), (7, 37), (3, 70_001)]:
        g = Graph(23)
        x, gain = g.random(*shape) + 30, g.random(shape[-1])
        x[..., 1:2, 0] = np.nan
        terms = x - x.mean(-1, float, keepdims=True) * (op_type == "LayerNormalization")
        expected = terms / np.sqrt(np.square(terms).mean(-1, keepdims=True) + 1e-5) * gain
        session = g.session(g.op(op_type, g.feed(x), gain))
        np.testing.assert_allclose(session.run(None, g.feeds)[0], expected, atol=1e-4)
        assert [step.algorithm for step in session.trace(g.feeds).steps] == ["normalise"]

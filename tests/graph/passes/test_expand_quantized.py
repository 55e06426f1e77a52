import numpy as np
import pytest
from hypothesis import strategies as st

from convolt.testing import floats
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, or_missing, scan_rule

RULE = "expand_quantized"


@st.composite
def dequantisations(draw, miss):
    g = Graph()
    dtype, axis, shape = (
        draw(st.sampled_from([np.uint8, np.int8])),
        draw(st.integers(-2, 1)),
        (draw(SIDES), draw(SIDES)),
    )
    per_axis = draw(st.booleans())
    whole = lambda rng, shape: np.asarray(rng.integers(0, 128, shape), dtype)  # noqa: E731
    size = (shape[axis],) if per_axis else ()
    scale = np.asarray(g.rng.uniform(0.1, 1, size), np.float16 if miss else np.float32)
    g.op("DequantizeLinear", g.input(*shape, generate=whole), scale, whole(g.rng, size), axis=axis)
    parameters = (["Cast", "Reshape"] if per_axis else ["Cast"]) * 2
    unsigned = ["FlipSign", "Add"] if dtype == np.int8 else []
    return expecting(g, None if miss else [*parameters, *unsigned, "Dequantize"])


@or_missing("half floats")
def test_scan(miss):
    scan_rule(RULE, dequantisations(miss), miss)


TENTH = np.float32(0.1)
AXIS = {"scale": floats(0.1, 0.2, 0.3), "zero": np.array([1, 2, 3], np.uint8)}


@pytest.mark.parametrize(
    ("node", "x", "y", "weights"),
    [
        ("DequantizeLinear(x, scale)", "int8[3, 4]", "float", {"scale": TENTH}),
        ('DequantizeLinear(x, scale, "")', "uint8[]", "float", {"scale": floats(0.1)}),
        ("DequantizeLinear<axis = -1>(x, scale, zero)", "uint8[]", "float", AXIS),
        ("QuantizeLinear(x, scale)", "float[3, 4]", "uint8", {"scale": TENTH}),
        ("QuantizeLinear(x, scale, zero)", "float[4, 3, 2]", "uint8", AXIS),
        (
            "QuantizeLinear(x, scale, zero)",
            "float[9]",
            "int8",
            {"scale": TENTH, "zero": np.int8(9)},
        ),
    ],
)
def test_optional_inputs_types_and_ranks(node, x, y, weights):
    feeds = {"x": np.arange(6, dtype=np.uint8).reshape(2, 3)} if x.endswith("[]") else {}
    trial = Trial(f"({x} x) => ({y}[] y) {{ y = {node} }}", **weights)
    result = trial.assert_becomes(RULE, None, **feeds)
    assert not any("Linear" in node.op_type for node in result.graph.node)


@pytest.mark.parametrize(
    ("inputs", "attributes", "reason"),
    [
        ("uint8[2, 4] x, float[2, 2] scale", "<block_size = 2>", "per block"),
        ("uint8[] x, float[3] scale", "", "a rank is unknown"),
        ("uint8[2, 3] x, float[] scale", "", "a rank is unknown"),
    ],
)
def test_near_misses(inputs, attributes, reason):
    text = f"({inputs}) => (float[] y) {{ y = DequantizeLinear{attributes}(x, scale) }}"
    Trial(text, 21).assert_left(RULE, reason)


def test_16_bits_between_two_quantised_nodes_stay_floats():
    text = """(float[3, 4] x) => (float[] y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    graph, _ = Trial(text, 21, scale=TENTH, zero=np.int16(0)).rewritten(
        RULE, "fold_constants", "remove_identity"
    )
    assert "Cast" not in [node.op_type for node in graph]

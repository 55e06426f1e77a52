import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper

from convolt.errors import ModelError
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, or_missing, scan_rule

RULE = "inline_branch"


@st.composite
def branches(draw, miss):
    g, is_fed, is_taken = Graph(), miss == "fed", np.array(draw(st.booleans()))
    x, graphs = g.input(draw(SIDES)), {}
    for name, kind in (("then_branch", "Relu"), ("else_branch", "Neg")):
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        graphs[name] = helper.make_graph([helper.make_node(kind, [x], [name])], name, [], [result])
    g.op("If", g.feed(is_taken) if is_fed else is_taken, **graphs)
    return expecting(g, None if is_fed else ["Relu" if is_taken else "Neg", "Identity"])


@or_missing("fed")
def test_scan(miss):
    scan_rule(RULE, branches(miss), miss)


THEN = "then_branch = a () => (float[] p) { p = Neg(x) }"
ELSE = "else_branch = b () => (float[] q) { q = Abs(x) }"


@pytest.mark.parametrize(
    ("node", "condition", "message"),
    [
        (f"If(go) <{THEN}, {ELSE}>", np.array(1), "must be a tensor of BOOL"),
        (f"If(go, go) <{THEN}, {ELSE}>", True, "expected 1 input"),
        (f"If(go) <{ELSE}>", True, "must have the graphs"),
        (f"If(go) <{THEN.replace('()', '(float[] z)')}, {ELSE}>", True, "0 input"),
        (f"If(go) <{THEN.replace('p)', 'p, float[] p)')}, {ELSE}>", True, "1 output"),
    ],
)
def test_an_invalid_node_is_left_to_be_refused(node, condition, message):
    with pytest.raises(ModelError, match=message):
        Trial(f"(float[2] x) => (float[] y) {{ y = {node} }}", go=condition).rewritten(RULE)


def test_a_condition_of_two_elements_is_left_to_fail_in_the_run():
    text = f"(float[2] x) => (float[] y) {{ y = If(go) <{THEN}, {ELSE}> }}"
    Trial(text, go=[True, True]).assert_left(RULE)


def test_a_loop_is_no_branch():
    text = """(float[2] x) => (float[] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float a) => (float z) { z = Neg(a) }>
    }"""
    Trial(text).assert_left(RULE)

"""The driver's scopes and names, and the checker that watches it in every test."""

import onnx_ir as ir
import pytest

from convolt.errors import LimitError, ModelError
from convolt.graph import load, rewrite
from convolt.graph.nodes import bodies, is_op
from convolt.graph.rules import Declined, Replace
from convolt.testing import floats, ints
from tests.support.checker import BrokenGraphError
from tests.support.rewrites import Trial, normal

BRANCH = """(bool go, float[3] x) => (float[] y) {{
    {before}
    y = If(go) <
        then_branch = a () => (float[] p) {{ {nodes} }},
        else_branch = b () => (float[] q) {{ q = Neg(x) }}>
}}"""


def in_a_branch(nodes, before="", **weights):
    return Trial(BRANCH.format(before=before, nodes=nodes), **weights)


def test_constants_that_cannot_be_folded_fail_only_where_they_must_run():
    weights = {"w": normal(3), "index": ints(7)}
    in_a_branch("p = Gather(w, index)", **weights).assert_left("fold_constants", "if it runs")
    with pytest.raises(ModelError, match="Gather"):
        in_a_branch("p = Neg(g)", "g = Gather(w, index)", **weights).rewritten("fold_constants")


def test_limits_hold_in_a_branch():
    with pytest.raises(LimitError):
        in_a_branch("p = ConstantOfShape(s)", s=ints(2**40)).rewritten("fold_constants")


def test_a_branch_folds_outer_constants_and_frees_them():
    graph, _ = in_a_branch("n = Neg(w) p = Add(x, n)", w=normal(3)).rewritten("fold_constants")
    assert not graph.initializers
    assert [node.op_type for node in bodies(graph[0])["then_branch"]] == ["Add"]


def test_outer_work_that_a_branch_no_longer_reads_goes():
    graph, _ = in_a_branch("s = Shape(e) p = Reshape(x, s)", "e = Exp(x)").rewritten("fold_shapes")
    assert [node.op_type for node in graph] == ["If"]


def test_an_input_that_nothing_reads_any_more_stays():
    Trial("(float[3] x) => (int64[] y) { y = Shape(x) }").assert_becomes("fold_shapes", [])


def test_new_names_avoid_the_models_own():
    text = """(float[3] folded_0) => (float[] folded_1) {
        n = Neg(w)
        folded_2 = Add(folded_0, n)
        folded_1 = Abs(folded_2)
    }"""
    Trial(text, w=normal(3)).assert_becomes("fold_constants", ["Add", "Abs"])


def test_a_replacement_takes_the_names_of_the_node_and_its_result():
    text = """(float[1, 2, 3] x) => (float[] y) {
        [first] c = Conv(x, w)
        [second] m = Mul(c, k)
        [third] p = GlobalAveragePool(m)
        y = Neg(p)
    }"""
    trial = Trial(text, w=normal(2, 2, 1), k=floats(2))
    conv = trial.rewritten("fold_scale")[0][0]
    assert (conv.name, conv.outputs[0].name) == ("first", "m")
    graph, _ = trial.rewritten("fold_scale", "pool_before_widening")
    assert [node.name for node in graph] == ["third", "third", "y"]


def reading_ahead(node):
    return Replace.by(ir.node("Abs", node.graph.outputs))


def out_of_order(node):
    first = ir.node("Abs", node.inputs)
    second = ir.node("Abs", first.outputs)
    return Replace(second.outputs, [second, first])


def abandoning(node):
    ir.node("Abs", node.inputs)
    return Declined("it has second thoughts")


def retyping(node):
    return Replace.by(ir.node("Cast", node.inputs, {"to": 7}))


def renaming(node):
    node.graph.outputs[0].name = "other"
    return Replace(node.inputs)


def doubling_a_name(node):
    node.outputs[0].name = "x"
    return Declined("it has done enough")


def hoarding(node):
    node.graph.register_initializer(ir.val("spare", const_value=ir.tensor(floats(1))))
    return Replace(node.inputs)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (reading_ahead, "not defined before it"),
        (out_of_order, "not defined before it"),
        (abandoning, "does not read it"),
        (retyping, "FLOAT became INT64"),
        (renaming, "the inputs and outputs"),
        (doubling_a_name, "two values are named"),
        (hoarding, "nothing reads the initializer"),
    ],
)
def test_the_checker_names_the_rule_that_breaks_a_graph(fault, message):
    def faulty(node, facts):
        return fault(node) if is_op(node, "Neg") else None

    model = load(Trial("(float[3] x) => (y) { n = Neg(x) y = Relu(n) }").model)
    with pytest.raises(BrokenGraphError, match=f"after faulty.*{message}"):
        rewrite(model, [faulty])

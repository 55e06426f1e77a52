"""What the expansion leaves alone. tests/host/test_composites.py has what it computes."""

from convolt.graph import load, rewrite
from convolt.graph.passes.expand_composites import expand_composites
from tests.support.rewrites import Trial


def expanded(text, opset, **weights):
    model = load(Trial(text, opset, **weights).model)
    reasons = [decision.reason for decision in rewrite(model, [expand_composites])]
    return [node.op_type for node in model.graph], reasons


def test_an_operator_with_a_kernel_keeps_it():
    assert expanded("(float[3] x) => (float[] y) { y = Softmax(x) }", 18) == (["Softmax"], [])


def test_a_borrowed_operator_has_no_body():
    text = "(float[1, 8, 1] x) => (float[] y) { y = DFT(x) }"
    assert expanded(text, 20) == (["DFT"], [])


def test_a_body_that_needs_a_rank():
    text = "(float[] x, float[] c) => (float[] y) { y = RotaryEmbedding(x, c, c) }"
    operators, (reason,) = expanded(text, 23)
    assert operators == ["RotaryEmbedding"]
    assert "no body" in reason


def test_omitted_inputs_and_outputs():
    text = """(float[1, 2, 3, 4] x) => (float[] y, float[] key, float[] scores) {
        y, key, "", scores = Attention(x, x, x, "", x, x)
    }"""
    operators, reasons = expanded(text, 23)
    assert "Attention" not in operators
    assert set(reasons) == {None}

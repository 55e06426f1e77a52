import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

from convolt.testing import Program, ScanError, on_onnxruntime, on_reference, scan


@st.composite
def chains(draw):
    program = Program()
    x = program.input(draw(st.integers(4, 30)), draw(st.integers(4, 30)))
    for kind in draw(st.lists(st.sampled_from(["Tanh", "Neg", "Relu"]), min_size=1, max_size=9)):
        x = program.op(kind, x)
    return program


def relu_becomes_abs(model):
    for node in model.graph.node:
        node.op_type = node.op_type.replace("Relu", "Abs")


def relu_becomes_leaky_by_zero(model):
    for node in model.graph.node:
        if node.op_type == "Relu":
            node.op_type = "LeakyRelu"
            node.attribute.append(onnx.helper.make_attribute("alpha", 0.0))
    return model


def test_a_wrong_pass_is_caught_shrunk_and_saved(tmp_path):
    with pytest.raises(ScanError, match="output 0 differs on onnxruntime") as caught:
        scan(chains(), [relu_becomes_abs], save_to=tmp_path)
    model, feeds = (
        onnx.load(caught.value.folder / "model.onnx"),
        dict(np.load(caught.value.folder / "inputs.npz")),
    )
    assert [node.op_type for node in model.graph.node] == ["Relu"]
    assert feeds["x0"].shape == (4, 4)
    assert caught.value.folder.parent == tmp_path
    assert on_onnxruntime().run(model.SerializeToString(), feeds)[0].min() == 0


def test_a_right_pass_is_counted():
    report = scan(
        chains(),
        [relu_becomes_leaky_by_zero],
        is_valid=lambda program: len(program.nodes) != 2,
        atol=1e-6,
        engines=[on_onnxruntime(), on_reference()],
    )
    assert min(report.invalid, report.rewritten, report.declined) > 0
    assert report.drawn == report.invalid + report.rewritten + report.declined == 100


def test_unexpected_operators_fail(tmp_path):
    with pytest.raises(ScanError, match=r"expected the operators \['Neg'\], got \['Tanh'\]"):
        scan(chains(), [], expected_ops=["Neg"], save_to=tmp_path)


def with_unknown_operator(program):
    program.op("NoSuchOperator", "x0")
    return program


@pytest.mark.parametrize(
    ("programs", "is_valid"),
    [
        (chains(), lambda _: False),
        (chains().map(with_unknown_operator), lambda _: True),
        (chains().filter(lambda _: False), lambda _: True),
    ],
)
def test_only_invalid_programs_fail(programs, is_valid):
    with pytest.raises(ScanError, match="fewer than 5 valid programs"):
        scan(programs, [], is_valid=is_valid, examples=20)

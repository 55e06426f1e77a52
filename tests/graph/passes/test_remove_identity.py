import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto

from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, or_missing, scan_rule

RULE = "remove_identity"


@st.composite
def identities(draw, miss):
    g = Graph()
    x = g.input(draw(SIDES), draw(SIDES))
    kind = {"other type": "Cast", "mask": "Dropout", "input to output": "Identity"}.get(
        miss
    ) or draw(st.sampled_from(["Identity", "Cast", "Dropout"]))
    options = {"to": 11 if miss else 1} if kind == "Cast" else {}
    g.outputs = g.ops(kind, 1 + (miss == "mask"), x if miss else g.op("Relu", x), **options)
    return expecting(g, None if miss else ["Relu"])


@or_missing("other type", "mask", "input to output")
def test_scan(miss):
    scan_rule(RULE, identities(miss), miss)


@pytest.mark.parametrize("training", ["fed", "yes", "no"])
def test_dropout_goes_only_if_it_is_known_not_to_train(training):
    text = (
        f"(float[9] x, bool fed) => (float[] y) {{ d = Dropout(x, half, {training}) y = Neg(d) }}"
    )
    trial = Trial(text, half=np.float32(0.5), yes=True, no=False)
    if training == "no":
        trial.assert_becomes(RULE, ["Neg"])
    else:
        trial.assert_left(RULE, "training mode")


@pytest.mark.parametrize(
    ("nodes", "operators"),
    [
        ("i = Cast<to = 6>(x) y = Cast<to = 1>(i)", ["Cast", "Cast"]),
        ("i = Identity(x) y = Neg(i)", ["Neg"]),
        ("y = Cast<to = 1>(x)", ["Identity"]),
    ],
)
def test_what_is_left(nodes, operators):
    Trial(f"(float[9] x) => (float[] y) {{ {nodes} }}").assert_becomes(RULE, operators)


def test_two_outputs_keep_their_names():
    text = "(float[9] x) => (float[] y, float[] z) { y = Neg(x) z = Identity(y) }"
    Trial(text).assert_left(RULE, "must keep their names")


@pytest.mark.parametrize("reader", ["Identity", "Cast<to = 3>"])
def test_quantised_bytes_stay_bytes(reader):
    text = (
        f"(float[9] x) => (float[] y) {{ q = QuantizeLinear(x, s, z) r = {reader}(q) y = Neg(r) }}"
    )
    trial = Trial(text, s=np.float32(0.1), z=np.int8(0))
    graph, _ = trial.rewritten("expand_quantized", RULE)
    assert graph[-1].inputs[0].dtype == TensorProto.INT8


@pytest.mark.parametrize(
    ("mode", "height", "is_removed"),
    [("half_pixel", 4, True), ("half_pixel", 5, False), ("tf_half_pixel_for_nn", 4, False)],
)
def test_a_resize_to_the_same_size(mode, height, is_removed):
    resize = f'Resize<mode = "linear", coordinate_transformation_mode = "{mode}">(x, , , sizes)'
    text = f"(float[1, 2, 4, 3] x) => (float[] y) {{ r = {resize} y = Neg(r) }}"
    trial = Trial(text, sizes=np.array([1, 2, height, 3]))
    trial.assert_becomes(RULE, ["Neg"] if is_removed else ["Resize", "Neg"])

import pytest
from hypothesis import strategies as st

from convolt.testing import floats, ints
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, normal, or_missing, scan_rule

RULE = "fold_pad"


@st.composite
def padded_convolutions(draw, miss):
    g, (top, left, bottom, right) = (
        Graph(),
        draw(st.lists(st.integers(0, 2), min_size=4, max_size=4)),
    )
    pads = ints(miss == "batch", 0, -1 if miss == "crop" else top, left, 0, 0, bottom, right)
    fill = [floats(miss == "value").reshape(())] * (miss == "value" or draw(st.booleans()))
    x = g.op(
        "Pad",
        g.input(1, 3, 6, draw(SIDES)),
        pads,
        *fill,
        mode="edge" if miss == "edge" else "constant",
    )
    if miss == "pool":
        g.op("MaxPool", x, kernel_shape=(2, 2))
    else:
        own = (
            {"auto_pad": "SAME_UPPER"}
            if miss == "same"
            else draw(st.sampled_from([{}, {"pads": (1, 0, 0, 2)}, {"auto_pad": "VALID"}]))
        )
        g.conv(x, 4, 3, 3, 3, **own)
    return expecting(g, None if miss else ["Conv"])


@or_missing("edge", "value", "crop", "batch", "pool", "same")
def test_scan(miss):
    scan_rule(RULE, padded_convolutions(miss), miss)


def padded(pad, conv="Conv", opset=19, x="float[1, 2, 4, 4]", **weights):
    text = f"""({x} x, float fill, int64[8] fed) => (float[] y) {{
        p = {pad}
        y = {conv}(p, w)
    }}"""
    defaults = {"w": normal(3, 2, 2, 2), "pads": ints(0, 0, 1, 2, 0, 0, 0, 1)}
    return Trial(text, opset, **defaults | weights)


OLD = "Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = {}>(x)"
AXES = {"pads": ints(0, 0, 1, 0, 0, 0, 0, 0), "axes": ints(3, 2, 0, 1)}


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (padded("Relu(x)"), None),
        (padded("Pad(x, pads)", "ConvTranspose", w=normal(2, 3, 2, 2)), None),
        (padded("Pad(x, pads, fill)"), "not zeros"),
        (padded(OLD.format(1.0), opset=10), "not zeros"),
        (padded("Pad(x, fed)"), "not fixed"),
        (padded("Pad(x, s) s = Shape(z) z = Expand(fill, fed)"), "not fixed"),
        (padded('Pad(x, pads, "", axes)', **AXES), "every axis"),
        (padded("Pad(x, pads)", pads=ints(0, 0, 0, 0, 1, 0, 0, 0)), "the batch"),
        (padded("Pad(x, pads)", "Conv<pads = [1, 1]>", x="float[]", w=normal(3, 2, 2)), "2 pads"),
    ],
)
def test_near_misses(trial, reason):
    trial.assert_left(RULE, reason)


def test_an_old_pad_has_its_amounts_in_an_attribute():
    padded(OLD.format(0.0), opset=10).assert_becomes(RULE, ["Conv"])


def test_other_attributes_are_kept():
    conv = "Conv<strides = [2, 1], dilations = [1, 2]>"
    padded("Pad(x, pads)", conv).assert_becomes(RULE, ["Conv"])

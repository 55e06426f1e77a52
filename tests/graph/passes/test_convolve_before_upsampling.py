import pytest
from hypothesis import strategies as st

from convolt.testing import floats, ints
from tests.support.graphs import Graph
from tests.support.rewrites import Trial, expecting, normal, or_missing, scan_rule

RULE = "convolve_before_upsampling"


@st.composite
def upsampled_convolutions(draw, miss):
    g = Graph()
    x, scale = g.input(2, 4, 4, 6), 0.5 if miss == "shrinks" else 2
    depth, sides = 8 if miss == "channels" else 4, (int(4 * scale), int(6 * scale))
    target = draw(
        st.sampled_from([{"scales": (1, depth / 4, scale, scale)}, {"sizes": (2, depth, *sides)}])
    )
    mode = (
        "nearest" if miss == "channels" else draw(st.sampled_from(["nearest", "linear", "cubic"]))
    )
    if miss == "crop":
        y = g.resize(
            x, "linear", "tf_crop_and_resize", roi=(0, 0, -0.3, 0, 1, 1, 1, 1), sizes=(2, 4, *sides)
        )
    else:
        y = g.resize(x, mode, "asymmetric", **target)
    before, after = (
        [g.input(2, 3, *sides) for _ in range(draw(st.integers(0, 1)))] for _ in range(2)
    )
    after += [g.input(2, 3, *sides, dynamic=(0,))] if miss == "unsure" else []
    others = len(before + after)
    y = g.op("Concat", *before, y, *after, axis=1) if others else y
    filters, side = 9 if miss == "wide" else 5, 2 if miss == "window" else 1
    y = g.conv(y, filters, depth + 3 * others, side, side)
    if miss == "norm":
        g.batch_norm(y, filters)
    rest = [[], ["Conv", "Add"], ["Concat", "Conv", "Add"]][min(others, 2)]
    return expecting(g, None if miss else ["Conv", "Resize", *rest])


@or_missing("shrinks", "crop", "window", "norm", "channels", "wide", "unsure")
def test_scan(miss):
    scan_rule(RULE, upsampled_convolutions(miss), miss)


def upsampled(resize, x="float[1, 4, 3, 3]", opset=19, **weights):
    text = f"({x} x, float[4] fed) => (float[] y) {{ r = {resize} y = Conv(r, w) }}"
    return Trial(text, opset, **{"w": normal(5, 4, 1, 1), "twice": floats(1, 1, 2, 2)} | weights)


BY_SIZES = 'Resize(x, "", "", sizes)'
FITTED = 'Resize<keep_aspect_ratio_policy = "not_larger">(x, "", "", sizes)'


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (upsampled("Relu(x)"), None),
        (
            Trial("(float[1, 4, 3, 3] x) => (float[] y) { y = Conv(x, w) }", w=normal(5, 4, 1, 1)),
            None,
        ),
        (upsampled('Resize(x, "", fed)'), "channels"),
        (upsampled('Resize(x, "", twice)', "float[1, c, 3, 3]"), "channels"),
        (upsampled('Resize(x, "", twice)', "float[]"), "channels"),
        (upsampled('Resize(x, "", twice)', w=normal(5, 6, 1, 1)), "channels"),
        (upsampled('Resize(x, "", twice)', twice=floats(2, 1, 2, 2)), "just the pixels"),
        (upsampled(BY_SIZES, "float[1, 4, h, 3]", sizes=ints(1, 4, 6, 6)), "just the pixels"),
        (upsampled(BY_SIZES, "float[1, 4, 0, 3]", sizes=ints(1, 4, 0, 6)), "just the pixels"),
    ],
)
def test_near_misses(trial, reason):
    trial.assert_left(RULE, reason)


@pytest.mark.parametrize(
    "resize", ['Resize<axes = [3, 2, 1, 0]>(x, "", twice)', FITTED], ids=["axes", "aspect ratio"]
)
def test_scales_that_do_not_go_by_position(resize):
    upsampled(resize, sizes=ints(1, 4, 6, 6)).assert_left(RULE, "channels")


def test_the_old_operator_is_crossed_too():
    upsampled("Upsample(x, twice)", opset=9).assert_becomes(RULE, ["Conv", "Upsample"])


@pytest.mark.parametrize("axis", [0, 2, -1, 1, -3])
def test_only_a_concat_of_channels_is_crossed(axis):
    text = f"""(float[1, 4, 3, 3] x, float[1, 4, 6, 6] z) => (float[] y) {{
        r = Resize(x, "", twice)
        joined = Concat<axis = {axis}>(r, z)
        y = Conv(joined, w)
    }}"""
    is_crossed = axis in (1, -3)
    trial = Trial(text, w=normal(5, 8 if is_crossed else 4, 1, 1), twice=floats(1, 1, 2, 2))
    if is_crossed:
        trial.assert_becomes(RULE, ["Conv", "Resize", "Conv", "Add"])
    else:
        trial.assert_left(RULE)

import pytest
from hypothesis import strategies as st

from convolt.testing import ints
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, or_missing, scan_rule

RULE = "detect_channel_shuffle"


@st.composite
def shuffles(draw, miss):
    n, groups, members, h, w = (
        2,
        draw(st.integers(2, 4)),
        draw(st.integers(2, 5)),
        draw(SIDES),
        draw(st.integers(8, 9)),
    )
    spelling = draw(st.sampled_from(["constant", "wildcards", "computed"]))
    g = Graph(opset=draw(st.sampled_from([11, 19])))
    x = g.input(
        n,
        groups * members,
        h,
        w,
        dynamic={"constant": (), "wildcards": (0,), "computed": (0, 2, 3)}[spelling],
    )
    split, merge = ints(n, groups, members, h, w), ints(n, groups * members, h, w)
    if spelling == "wildcards":
        split, merge = ints(0, groups, -1, h, w), ints(-1, groups * members, h, w)
    if spelling == "computed":
        shape = g.op("Shape", x)
        batch, pixels = g.op("Gather", shape, ints(0)), g.op("Slice", shape, ints(2), ints(4))
        split = g.op("Concat", batch, ints(groups, members), pixels, axis=0)
        merge = g.op("Concat", batch, ints(-1), pixels, axis=0)
    split = {
        "batch": ints(1, n * groups, members, h, w),
        "pixels": ints(n, groups, h, members, w),
    }.get(miss, split)
    grouped = g.op("Reshape", x, split)
    swapped = g.op(
        "Transpose", grouped, perm=(0, 2, 1, 4, 3) if miss == "permutation" else (0, 2, 1, 3, 4)
    )
    g.outputs = [g.op("Reshape", swapped, ints(n, -1, w, h) if miss == "ending" else merge)]
    g.outputs += {
        "output": [swapped],
        "reader": [g.op("Relu", grouped)] if miss == "reader" else [],
    }.get(miss, [])
    if miss and spelling == "computed":
        g.outputs += [name for node in g.nodes if node.op_type == "Concat" for name in node.output]
    return expecting(g, None if miss else ["ChannelShuffle"])


@or_missing("reader", "output", "permutation", "batch", "pixels", "ending")
def test_scan(miss):
    scan_rule(RULE, shuffles(miss), miss)


def shuffled(x="float[2, 6, 4, 5]", split="Reshape(x, five)", swap="Transpose", **weights):
    """The last Reshape takes the input's own shape, so that only the first part can be at fault."""
    text = f"""({x} x, int64[n] fed, float[2, 2, 3, 4, 5] z) => ({x.partition("[")[0]}[] y) {{
        grouped = {split}
        swapped = {swap}{"<perm = [0, 2, 1, 3, 4]>" * (swap == "Transpose")}(grouped)
        shape = Shape(x)
        y = Reshape(swapped, shape)
    }}"""
    return Trial(text, **{"five": ints(2, 2, 3, 4, 5)} | weights)


def test_the_pattern_that_the_near_misses_start_from():
    shuffled().assert_becomes(RULE, ["ChannelShuffle"])


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (shuffled(swap="Relu"), None),
        (shuffled(split="Relu(z)"), None),
        (shuffled("float[]"), "rank 4"),
        (shuffled("float[2, 6, 20]"), "rank 4"),
        (shuffled(split="Reshape(x, fed)"), "more than the channels"),
        (shuffled(five=ints(2, 2, 3, 5, 4)), "more than the channels"),
        (shuffled("string[2, 6, 4, 5]"), "no kernel"),
        (shuffled("float[2, c, 4, 5]"), "not fixed"),
        (shuffled("float[2, c, 4, 5]", five=ints(2, 2, -1, 4, 5)), "not fixed"),
        (shuffled("float[2, c, 4, 5]", five=ints(2, -1, 3, 4, 5)), "not fixed"),
    ],
)
def test_near_misses(trial, reason):
    trial.assert_left(RULE, reason)


@pytest.mark.parametrize(
    "swap", ["t = Transpose<perm = [0, 2, 1, 3, 4]>(x) y = Reshape(t, s)", "y = Reshape(x, s)"]
)
def test_a_pattern_whose_start_is_missing(swap):
    Trial(f"(float[2, 2, 3, 4, 5] x) => (float[] y) {{ {swap} }}", s=ints(2, 6, 4, 5)).assert_left(
        RULE
    )

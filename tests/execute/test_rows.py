"""Sizes that depend on the data: the results are right, and a new count needs no new plan."""

import numpy as np
import pytest

import convolt
from convolt.accuracy import compare
from convolt.execute.rows import LARGEST_PIECE, pieces
from convolt.plan.planner import Planner
from convolt.testing import floats, ints, on_onnxruntime
from tests.support.graphs import Graph, parsed

pytestmark = pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")

MOST = 300


@pytest.fixture
def planned(monkeypatch):
    """The keys of all plans that are made."""
    keys, make = [], Planner.make
    monkeypatch.setattr(
        Planner, "make", lambda *args, **how: keys.append(args[1]) or make(*args, **how)
    )
    return keys


def marks(count, size=MOST):
    return np.random.default_rng(count).permutation(size) < count


def chosen(g, count, size=MOST):
    """Return the indices of a feed named marks."""
    return g.op("Squeeze", g.op("NonZero", g.feed(marks(count, size), "marks")), ints(0))


def two_heads():
    """Pool the marked boxes from a feature map. One head scores them, and one draws masks."""
    g = Graph()
    features = g.conv(g.input(1, 3, 12, 10), 20, 3, 3, 3, pads=(1,) * 4)
    corners = np.sort(g.rng.uniform(0, 11, (MOST, 2, 2)), 1).reshape(-1, 4).astype(np.float32)
    picks = chosen(g, 1)
    boxes, images = g.op("Gather", g.feed(corners), picks), g.op("Mul", picks, np.int64(0))
    pooled = g.op("RoiAlign", features, boxes, images, output_height=3, output_width=3)
    hidden = g.op("Relu", g.conv(pooled, 8, 20, 3, 3, pads=(1,) * 4))
    masks = g.op("Sigmoid", g.op("ConvTranspose", hidden, g.weight(8, 2, 2, 2), strides=(2, 2)))
    # As `x.view(len(x), 72)` is exported.
    shape = g.op("Concat", g.op("Shape", hidden, end=1), ints(72), axis=0)
    logits = g.op("Gemm", g.op("Reshape", hidden, shape), g.weight(5, 72), transB=1)
    best = g.op(
        "ReduceMax", g.op("Slice", g.op("Softmax", logits), ints(1), ints(5), ints(1)), ints(1)
    )
    g.outputs = [
        masks,
        g.op("Mul", best, boxes),
        g.op("Relu", g.op("Mul", features, g.op("Cast", g.op("Size", picks), to=1))),
    ]
    return g


def assert_agrees(session, model, feeds):
    results = session.run(None, feeds)
    for actual, expected in zip(results, on_onnxruntime().run(model, feeds), strict=True):
        assert compare(actual, expected).problem is None
    return results


@pytest.mark.parametrize("spare", [0, 16])
def test_pieces_cover_any_count_with_little_waste(spare):
    for count in range(700):
        sizes = pieces(count, spare)
        assert all(size.bit_count() == 1 and size <= LARGEST_PIECE for size in sizes)
        assert 0 <= sum(sizes) - count <= max(spare, count // 7)
        assert not count or sum(sizes[:-1]) < count


def test_a_stream_of_counts_makes_no_plans_once_warm(planned):
    g = two_heads()
    session = g.session(threads=2)
    for count in [0, *(2**power for power in range(9))] * 10:  # a draft is planned once more
        session.run(None, g.feeds | {"marks": marks(count)})
    planned.clear()
    for count in range(MOST + 1):
        masks, *_ = session.run(None, g.feeds | {"marks": marks(count)})
        assert len(masks) == count
    assert not planned


def test_results_are_right_and_do_not_depend_on_earlier_runs():
    g = two_heads()
    model, used = g.model().SerializeToString(), g.session(threads=2)
    for count in (MOST, 1, 7, 37, 64, 250):
        feeds = g.feeds | {"marks": marks(count)}
        fresh = g.session(threads=1).run(None, feeds)
        for actual, expected in zip(assert_agrees(used, model, feeds), fresh, strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_layers_keep_their_kernels():
    g = two_heads()
    steps = g.session().trace(g.feeds | {"marks": marks(37)}).steps
    hosted = {operator for step in steps if not step.native for operator in step.operators}
    assert hosted.isdisjoint({"Conv", "ConvTranspose", "Gemm", "RoiAlign", "Sigmoid", "Softmax"})
    assert {"Gather", "Slice"} <= hosted


COUNT = 45  # three pieces, of which the last overshoots

# Each follows a layer, whose result is [rows, 4, 2, 4]. Those that mix rows must see them all.
TAILS = {
    "softmax": lambda g, x: g.op("Softmax", x, axis=1),
    "softmax over rows": lambda g, x: g.op("Softmax", x, axis=0),
    "softmax over rows, from the end": lambda g, x: g.op("Softmax", x, axis=-4),
    "mean": lambda g, x: g.op("ReduceMean", x, ints(2, 3), keepdims=0),
    "mean over rows": lambda g, x: g.op("ReduceMean", x, ints(-4, 2)),
    "mean of all": lambda g, x: g.op("ReduceMean", x),
    "layer norm": lambda g, x: g.op("LayerNormalization", x, g.random(4)),
    "layer norm over rows": lambda g, x: g.op("LayerNormalization", x, g.random(1), axis=0),
    "flatten": lambda g, x: g.op("Flatten", x),
    "flatten into more rows": lambda g, x: g.op("Flatten", x, axis=2),
    "reshape": lambda g, x: g.op("Reshape", x, ints(0, 8, 4)),
    "reshape into more rows": lambda g, x: g.op("Reshape", x, ints(-1, 4)),
    "transpose": lambda g, x: g.op("Transpose", x, perm=(0, 2, 3, 1)),
    "transpose rows": lambda g, x: g.op("Transpose", x),
    "concat": lambda g, x: g.op("Concat", x, x, axis=1),
    "concat rows": lambda g, x: g.op("Concat", x, x, axis=0),
    "concat a weight": lambda g, x: g.op("Concat", x, g.random(COUNT, 1, 2, 4), axis=1),
    "split": lambda g, x: g.ops("Split", 2, x, axis=1, num_outputs=2)[1],
    "split rows": lambda g, x: g.ops("Split", 3, x, num_outputs=3)[1],
    "resize": lambda g, x: g.op("Resize", x, "", floats(1, 1, 2, 2)),
    "resize rows": lambda g, x: g.op("Resize", x, "", floats(2, 1, 1, 1)),
    "pool": lambda g, x: g.op("MaxPool", x, kernel_shape=(2, 2)),
    "pool's indices": lambda g, x: g.ops("MaxPool", 2, x, kernel_shape=(2, 2))[1],
    "shared operand": lambda g, x: g.op("Mul", x, g.input(1, 4, 1, 1)),
    "an operand for each row": lambda g, x: g.op("Mul", x, g.input(COUNT, 1, 1, 1)),
    "an operand of more axes": lambda g, x: g.op("Mul", x, g.input(2, 1, 1, 1, 1)),
    "an operand of one varying row": lambda g, x: g.op("Add", x, first_rows(g, 1)),
    "product": lambda g, x: g.op("MatMul", x, g.input(4, 3)),
    "a product for each row": lambda g, x: g.op("MatMul", x, g.input(COUNT, 1, 4, 3)),
    "product over rows": lambda g, x: g.op(
        "Gemm", g.op("Flatten", x), g.random(COUNT, 3), transA=1
    ),
    "an addend for each row": lambda g, x: g.op(
        "Gemm", g.op("Flatten", x), g.random(32, 3), g.random(COUNT, 3)
    ),
}


def first_rows(g, count):
    return g.op("Compress", g.input(3, 4, 2, 4), g.feed(np.arange(3) < count), axis=0)


@pytest.mark.parametrize("name", TAILS)
def test_only_rows_that_stay_apart_are_run_apart(name):
    g = Graph()
    x = g.conv(g.op("Gather", g.input(50, 3, 2, 4), chosen(g, COUNT, 50)), 4, 3, 1, 1)
    g.check(TAILS[name](g, x), native=False)


@pytest.mark.parametrize("kind", ["ConvInteger", "MatMulInteger", "a zero point for each row"])
def test_integer_layers(planned, kind):
    g, sides = Graph(), (2, 2) if kind == "ConvInteger" else ()
    rows, zeros = g.rng.integers(0, 256, (50, 8, *sides), np.uint8), np.uint8(7)
    x, weights = g.op("Gather", g.feed(rows), chosen(g, COUNT, 50)), rows[:8] // 2
    if kind.endswith("row"):
        zeros = np.arange(COUNT, dtype=np.uint8)
        expected = (rows[g.feeds["marks"]].astype(np.int32) - zeros[:, None]) @ weights
        g.check(g.op("MatMulInteger", x, weights, zeros), expected=[expected], native=False)
    else:
        g.check(g.op(kind, x, weights, zeros), native=False)
        assert not any(shape[:1] == (COUNT,) for key in planned for shape, *_ in key)


def test_a_network_whose_rows_meet_stays_in_one_stage():
    g = Graph()
    x = g.op("MatMul", g.op("Gather", g.input(MOST, 8), chosen(g, 21)), g.weight(8, 8))
    weights = g.op("Softmax", g.op("MatMul", x, g.op("Transpose", x)))
    y = g.op("Softmax", g.op("MatMul", weights, x), axis=0)
    g.check(y, native=False)
    steps = g.session(y).trace(g.feeds).steps
    assert not any("Softmax" in step.operators for step in steps if not step.native)


@pytest.mark.parametrize("is_capped", [False, True])
def test_light_nodes_before_such_a_network_keep_their_kernels_unless_capped(is_capped):
    g = Graph()
    picks, table = chosen(g, 21), g.input(MOST, 8)
    squashed = g.op("Tanh", g.op("Gather", table, picks))
    if is_capped:
        most = g.op("Min", g.op("Shape", picks), ints(16))
        x = g.ops("TopK", 2, squashed, most, axis=0)[0]
    else:  # by way of a steady size, as a voice's durations lead to its decoder
        steady = g.op("ScatterND", table, g.op("Unsqueeze", picks, ints(1)), squashed)
        x = g.op("Compress", steady, g.feed(marks(30)), axis=0)
    results = g.op("MatMul", x, g.op("Transpose", x)), g.op("Sigmoid", squashed)
    g.check(*results, native=False)
    steps = g.session(*results).trace(g.feeds).steps
    hosted = {operator for step in steps if not step.native for operator in step.operators}
    assert ("Tanh" in hosted) == is_capped
    assert "Sigmoid" in hosted


def test_a_size_that_is_fixed_again_does_not_vary():
    g = Graph()
    places = g.op("Unsqueeze", picks := chosen(g, 21), ints(1))
    y = g.op("ScatterND", g.input(MOST, 8), places, g.op("Gather", g.input(MOST, 8), picks))
    assert g.check(g.op("Tanh", y), native=False)[-1] == "elementwise"


def test_sizes_that_the_caller_chooses_are_planned():
    g = Graph()
    x = g.input(1, 3, 4, 4, dynamic=(0, 2))
    g.check(g.op("Tanh", g.op("Resize", x, "", "", g.feed(ints(1, 3, 8, 9)), mode="linear")))


def test_half_floats_are_rounded_in_every_piece():
    g = Graph()
    x = g.feed(g.rng.integers(-4, 5, (MOST, 8)).astype(np.float16))
    weights = g.rng.integers(-4, 5, (8, 3)).astype(np.float16)
    y = g.op("MatMul", g.op("Gather", x, chosen(g, 150)), weights)
    expected = g.feeds[x][g.feeds["marks"]] @ weights
    np.testing.assert_array_equal(g.session(y).run(None, g.feeds)[0], expected, strict=True)


def test_a_bad_box_in_the_last_piece_is_refused():
    g = two_heads()
    g.feeds["x2"][-1, 0] = np.nan
    with pytest.raises(convolt.InputError, match=r"RoiAlign.*finite"):
        g.session().run(None, g.feeds | {"marks": marks(MOST)})


PASTING = """g (float[1, 1, 4, 4] mask, float[n, 2] sides) => (float[] y) {
    one = Constant<value_ints = [1, 1]>()
    rows = Shape<end = 1>(sides)
    whole = Cast<to = 7>(sides)
    none = Constant<value = float[0] {}>()
    y = Loop(rows, , none)
    <body = b (int64 i, bool go, float[k] before) => (bool on, float[] after) {
        on = Identity(go)
        side = Gather(whole, i)
        size = Concat<axis = 0>(one, side)
        large = Resize<mode = "linear">(mask, , , size)
        flat = Constant<value_ints = [-1]>()
        line = Reshape(large, flat)
        after = Concat<axis = 0>(before, line)
    }>
}"""


def test_a_loop_over_boxes_of_any_size_makes_no_plans(planned, rng):
    model = parsed(PASTING)
    session = convolt.InferenceSession(model)
    for _ in range(2):
        planned.clear()
        feeds = {
            "mask": rng.random((1, 1, 4, 4), np.float32),
            "sides": rng.uniform(2, 40, (6, 2)).astype(np.float32),
        }
        assert_agrees(session, model, feeds)
    assert not planned


RECURRENT = """g (float[t, 2, 4] x, float[4, 4] w, bool[t] marks) => (float[] y) {
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    yes = Constant<value = bool {1}>()
    sizes = Shape(x)
    length = Gather(sizes, zero)
    end, rows = Loop(, yes, zero)
    <body = b (int64 i, bool go, int64 n) => (bool on, int64 m, float[] r) {
        m = Add(n, one)
        r = Gather(x, n)
        total = ReduceSum<keepdims = 0>(r)
        on = %s
    }>
    %s
}"""
STEPS = """y = Loop(end, yes) <body = c (int64 j, bool a) => (bool b, float[] step) {
    b = Identity(a)
    some = Compress<axis = 0>(x, marks)
    wide = Concat<axis = 0>(some, some)
    mixed = MatMul(wide, w)
    tanh = Tanh(mixed)
    step = ReduceMax<axes = [0]>(tanh)
}>"""


@pytest.mark.parametrize(
    ("condition", "after", "is_planned"),
    [
        ("Less(m, length)", "y = Tanh(rows)", True),
        ("Greater(total, total)", "y = Tanh(rows)", False),
        ("Less(m, length)", STEPS, True),
    ],
)
def test_loops_that_keep_their_plans(rng, condition, after, is_planned):
    model = parsed(RECURRENT % (condition, after))
    feeds = {
        "x": rng.random((3, 2, 4), np.float32),
        "w": np.eye(4, dtype=np.float32),
        "marks": marks(2, 3),
    }
    session = convolt.InferenceSession(model)
    assert_agrees(session, model, feeds)
    steps = [
        step for step in session.trace(feeds).steps if {"Tanh", "Concat"} & set(step.operators)
    ]
    assert {step.native for step in steps} == {is_planned}


APPENDING = """g (float[3] row, int64 count) => (float[] y) {
    y = Loop(count, , row)
    <body = b (int64 i, bool go, float[k] before) => (bool on, float[] after) {
        on = Identity(go)
        after = Concat<axis = 0>(before, row)
    }>
}"""


def test_a_loop_that_appends_makes_no_plan_for_each_length(planned):
    model, feeds = parsed(APPENDING), {"row": floats(1, 2, 3), "count": np.array(20)}
    assert_agrees(convolt.InferenceSession(model), model, feeds)
    assert len(planned) <= 1

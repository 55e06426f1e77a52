"""If, Loop and Scan, whose graphs run on the engine."""

import pickle

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import convolt
from convolt.accuracy import compare
from convolt.errors import LimitError, ModelError, ShapeError
from convolt.graph.export import optimize
from convolt.testing import on_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore:these nodes have no kernel")

RNG = np.random.default_rng(0)
YES, NO = np.array(True), np.array(False)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def built(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model.SerializeToString()


def check(model, **feeds):
    """Compare with ONNX Runtime, also after `optimize` and a pickle. Return the session."""
    session, expected = convolt.InferenceSession(model), on_onnxruntime().run(model, feeds)
    for results in (
        session.run(None, feeds),
        pickle.loads(pickle.dumps(session)).run(None, feeds),
        on_onnxruntime().run(optimize(model)[0].SerializeToString(), feeds),
    ):
        for actual, reference in zip(results, expected, strict=True):
            assert compare(actual, reference).problem is None
    return session


def made(session):
    return [decision.rule for decision in session.decisions if decision.reason is None]


LAYER = {"w": normal(32, 32, 3, 3) / 17, "one": np.ones(32, np.float32), "mean": normal(32)}
NORMALISED = """c = Conv<pads = [1, 1, 1, 1]>({x}, w)
    n = BatchNormalization(c, one, mean, mean, one)
    s = Sigmoid(n)
    {y} = Mul(n, s)"""


@pytest.mark.parametrize("taken", [YES, NO])
def test_a_branch_gets_rewrites_and_kernels(taken):
    text = f"""(bool go, float[1, 32, h, v] x) => (float[1, 32, h, v] y) {{
        y = If(go) <
            then_branch = a () => (float[1, 32, h, v] p) {{ {NORMALISED.format(x="x", y="p")} }},
            else_branch = b () => (float[1, 32, h, v] q) {{ q = Neg(x) }}
        >
    }}"""
    feeds = {"go": taken, "x": normal(1, 32, 40, 40)}
    session = check(built(text, **LAYER), **feeds)
    assert {"fold_batch_norm", "detect_activation"} <= set(made(session))
    wanted = "winograd" if taken else "elementwise"
    assert session.trace(feeds).steps[int(taken)].algorithm.startswith(wanted)


def test_a_loop_keeps_the_sizes_that_its_body_gives_back():
    text = f"""(int64 count, float[1, 32, 20, 20] x) => (float[] y) {{
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[] a) => (bool on, float[] z) {{
            on = Identity(go)
            {NORMALISED.format(x="a", y="z")}
        }}>
    }}"""
    feeds = {"count": np.array(5), "x": normal(1, 32, 20, 20)}
    session = check(built(text, **LAYER), **feeds)
    assert session.get_outputs()[0].shape == [1, 32, 20, 20]
    (step,) = [step for step in session.trace(feeds).steps if step.algorithm.startswith("winograd")]
    assert step.flops == 5 * 2 * 32 * 32 * 9 * 20 * 20


@pytest.mark.parametrize("count", [0, 1, 4])
def test_sizes_that_a_loop_changes_are_not_folded(count):
    """The second value changes only because the first does, which takes a second guess to see."""
    text = """(int64 count, float[2, 3] x) => (float[] y, float[] z, int64[] shapes) {
        y, z, shapes = Loop(count, "", x, x) <
            body = b (int64 i, bool go, float[] a, float[] before)
                => (bool on, float[] more, float[] same, int64[2] shape) {
                on = Identity(go)
                more = Concat<axis = 0>(a, x)
                same = Identity(a)
                shape = Shape(before)
            }>
    }"""
    check(built(text), count=np.array(count), x=normal(2, 3))


@pytest.mark.parametrize("sizes", ["n, 3", ""])
def test_without_iterations_the_declared_sizes_fill_in_for_unknown_ones(sizes):
    text = f"""(int64 count, float[{sizes}] x) => (float[] y) {{
        y = Loop(count, "") <body = b (int64 i, bool go) => (bool go, float[2, 3] z) {{
            n = Neg(x)
            z = Identity(n)
        }}>
    }}"""
    feeds = {"count": np.array(0), "x": normal(2, 3)}
    assert check(built(text), **feeds).run(None, feeds)[0].shape == (0, 2, 3)


@pytest.mark.parametrize(
    "feeds", [{}, {"go": NO}, {"w": normal(3)}], ids=lambda feeds: str(list(feeds))
)
def test_defaults_that_a_branch_reads_can_be_overridden(feeds):
    text = """(bool go, float[3] x, float[3] w) => (float[] y) {
        y = If(go) <
            then_branch = a () => (float[] p) { n = Neg(w) p = Mul(x, n) },
            else_branch = b () => (float[] q) { q = Add(x, w) }
        >
    }"""
    check(built(text, go=YES, w=normal(3)), x=normal(3), **feeds)


def test_a_body_may_shadow_outer_names():
    text = """(int64 count, float[3] x) => (float[] y, float[] later) {
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[3] x) => (bool go, float[3] z) {
            z = Add(x, x)
        }>
        later = Neg(x)
    }"""
    check(built(text), count=np.array(3), x=normal(3))


def test_work_outside_a_loop_is_not_pulled_into_it():
    text = """(int64 count, float[1, 32, 9, 9] x) => (float[] y) {
        c = Conv(x, w)
        y = Loop(count, "") <body = b (int64 i, bool go) => (bool on, float[] z) {
            on = Identity(go)
            z = BatchNormalization(c, one, mean, mean, one)
        }>
    }"""
    feeds = {"count": np.array(3), "x": normal(1, 32, 9, 9)}
    steps = check(built(text, **LAYER), **feeds).trace(feeds).steps
    assert sum(step.flops for step in steps if "Conv" in step.operators) == 2 * 32 * 32 * 9 * 49


SQUEEZE = """({inputs}) => (float[] y) {{
    shape = Shape(x)
    size = Gather(shape, axis)
    is_one = Equal(size, axis)
    y = If({condition}) <
        then_branch = a () => (float[] p) <float[1] two = {{2}}> {{
            less = Squeeze(x, axis)
            p = Mul(less, two)
        }},
        else_branch = b () => (float[] q) {{ q = Identity(x) }}
    >
}}"""


@pytest.mark.parametrize("size", [1, 3])
def test_a_branch_on_a_fixed_size_is_inlined(size):
    text = SQUEEZE.format(inputs=f"float[n, {size}] x", condition="is_one")
    session = convolt.InferenceSession(built(text, axis=np.array([1])))
    x = normal(4, size)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x[:, 0] if size == 1 else x)
    assert "inline_branch" in made(session)


def test_a_branch_that_cannot_take_the_sizes_fails_only_if_taken():
    text = SQUEEZE.format(inputs="float[4, 3] x, bool go", condition="go")
    session, x = convolt.InferenceSession(built(text, axis=np.array([1]))), normal(4, 3)
    np.testing.assert_array_equal(session.run(None, {"x": x, "go": NO})[0], x)
    with pytest.raises(ShapeError, match=r"If node 'y': Squeeze node 'less': cannot squeeze"):
        session.run(None, {"x": x, "go": YES})


def test_inlined_branches_may_share_names():
    branch = """{y} = If(go) <
        then_branch = a () => (float[] p) <float[1] k = {{{k}}}> {{
            p = If(fed) <
                then_branch = c () => (float[] r) {{ r = Mul(x, k) }},
                else_branch = d () => (float[] r) {{ r = Add(x, k) }}
            >
        }},
        else_branch = b () => (float[] q) {{ q = Identity(x) }}
    >"""
    text = f"""(float[3] x, bool fed) => (float[3] y, float[3] z) {{
        {branch.format(y="y", k=2)} {branch.format(y="z", k=3)}
    }}"""
    assert made(check(built(text, go=YES), x=normal(3), fed=YES)).count("inline_branch") == 2


def test_results_belong_to_the_caller():
    text = """(bool go, float[3] x) => (float[3] y, float[3] z) {
        y, z = If(go) <
            then_branch = a () => (float[] p, float[] k) <float[3] k = {1, 2, 3}> {
                p = Identity(x)
            },
            else_branch = b () => (float[] q, float[] r) { q = Neg(x) r = Neg(x) }
        >
    }"""
    session, feeds = convolt.InferenceSession(built(text)), {"go": YES, "x": np.ones(3, "f")}
    for result in session.run(None, feeds):
        result[...] = 0
    assert [y.tolist() for y in session.run(None, feeds)] == [[1, 1, 1], [1, 2, 3]]


def test_half_floats_stay_wide_across_a_branch():
    text = """(bool go, float16[2] x) => (float16[2] y, float16[2] squares) {
        squares = If(go) <
            then_branch = a () => (float16[] p) { p = Mul(x, x) },
            else_branch = b () => (float16[] q) { q = Neg(x) }
        >
        y = Sqrt(squares)
    }"""
    x = np.array([300, 3], np.float16)
    y, squares = convolt.InferenceSession(built(text)).run(None, {"go": YES, "x": x})
    np.testing.assert_array_equal(y, x, strict=True)
    np.testing.assert_array_equal(squares, np.array([np.inf, 9], np.float16), strict=True)


SCAN_BODY = """body = b (float[2] sum, float[2] p, float[2] q) => (float[2] more, float[2] r) {
    product = Mul(p, q)
    more = Add(sum, product)
    r = Neg(more)
}"""


def test_scan_with_axes_and_directions():
    text = f"""(float[2] s, float[2, 5] x, float[5, 2] y) => (float[] total, float[] rows) {{
        total, rows = Scan(s, x, y) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [0, 1], scan_output_axes = [1], scan_output_directions = [1],
            {SCAN_BODY}>
    }}"""
    session = check(built(text), s=normal(2), x=normal(2, 5), y=normal(5, 2))
    assert [port.shape for port in session.get_outputs()] == [[2], [2, 5]]


def test_scan_of_opset_8_pads_short_sequences():
    text = f"""(int64[3] n, float[3, 2] s, float[3, 5, 2] x) => (float[] total, float[] rows) {{
        total, rows = Scan(n, s, x, x) <num_scan_inputs = 2, directions = [0, 1], {SCAN_BODY}>
    }}"""
    check(built(text, 8), n=np.array([5, 1, 3]), s=normal(3, 2), x=normal(3, 5, 2))


GROWING = """(int64 count, float[1000] x) => (float[] y) {{
    y = Loop(count, "", x) <body = b (int64 i, bool go, float[] a) => (bool on, float[] z) {{
        on = Identity(go)
        z = {step}
    }}>
}}"""


def test_the_memory_limit_holds_in_a_body(monkeypatch):
    monkeypatch.setenv("CONVOLT_MAX_MEMORY", str(10**6))
    session = convolt.InferenceSession(built(GROWING.format(step="Concat<axis = 0>(a, a)")))
    with pytest.raises(LimitError, match="Loop node 'y'"):
        session.run(None, {"count": np.array(12), "x": normal(1000)})


def test_the_memory_limit_holds_for_scan_outputs(monkeypatch):
    monkeypatch.setenv("CONVOLT_MAX_MEMORY", str(10**6))
    text = """(int64 count, float[1000] x) => (float[] y) {
        y = Loop(count, "") <body = b (int64 i, bool go) => (bool on, float[] z) {
            on = Identity(go)
            z = Neg(x)
        }>
    }"""
    with pytest.raises(LimitError, match="the scan outputs"):
        convolt.InferenceSession(built(text)).run(None, {"count": np.array(999), "x": normal(1000)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GROWING.format(step="Cast<to = 7>(a)"), "'z' is INT64, but 'x'"),
        (GROWING.format(step="Neg(a)").replace("bool go,", "bool go, bool b,"), "3 input"),
        (GROWING.format(step="Neg(a)").replace("int64 count", "float count"), "tensor of INT64"),
        (GROWING.format(step="Neg(a)").replace("<body", "<unroll = 1, body"), "'unroll'"),
        (GROWING.format(step="Neg(a)").replace("z = ", "other = "), "defines the output 'z'"),
    ],
)
def test_invalid_loops_are_refused_at_load(text, message):
    with pytest.raises(ModelError, match=message):
        convolt.InferenceSession(built(text))


def test_deep_nesting_loads():
    """Guessing each loop's shapes within each guess of the outer one would take 3 ** 20 passes."""
    inner = "z20 = Concat<axis = 0>(a20, x)"
    for level in reversed(range(20)):
        n = level + 1
        inner = f"""z{level} = Loop(one, "", a{level}) <
            body = b (int64 i{n}, bool go{n}, float[] a{n}) => (bool on{n}, float[] z{n}) {{
                on{n} = Identity(go{n})
                {inner}
            }}>"""
    text = f"(float[2] a0, float[2] x) => (float[] z0) {{ {inner} }}"
    feeds = {"a0": normal(2), "x": normal(2)}
    (y,) = convolt.InferenceSession(built(text, one=np.array(1))).run(None, feeds)
    np.testing.assert_array_equal(y, np.concatenate(list(feeds.values())))


@pytest.mark.parametrize("other", ["x, b", "b, b", "b, k", "b, d"])
def test_the_results_of_a_branch_belong_to_the_caller(other):
    session = convolt.InferenceSession(
        built(f"""(float[2] x, bool c) => (y, z) <float[2] k = {{1, 2}}> {{ y, z = If<
            then_branch = t () => (p, q) {{ p = Neg(x)  q = Abs(x) }},
            else_branch = e () => (r, s) {{
                b = Neg(x)  d = Abs(x)
                r = Identity({other[0]})  s = Identity({other[-1]}) }}>(c) }}""")
    )
    feeds = {"x": np.ones(2, np.float32), "c": np.array(False)}
    arrays = [feeds["x"], *session.run(None, feeds), *session.run(None, feeds)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])

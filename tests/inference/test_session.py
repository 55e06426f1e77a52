"""Loading, feeding, and the rest of ONNX Runtime's interface."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import convolt
from convolt.codegen import jit
from convolt.execute.native import MOST_PLANS
from convolt.testing import floats
from tests.support.graphs import Graph, dynamic_network, parsed

MODEL = parsed("""g (float[N, 3, -1, ?] x, float[1] w = {2}) => (float[N, 3, H, W] y, float[9] z) {
    y = Mul(x, w)  z = ReduceSum<keepdims = 0>(x) }""")
X = np.ones((1, 3, 2, 2), np.float32)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is empty"),
        (b"not a model at all", "not an ONNX"),
        ("absent.onnx", "cannot read absent.onnx: No such file"),
        (
            parsed("g (float[1] x) => (float[1] y) { y = Relu(q) }"),
            "reads 'q', which nothing defines",
        ),
        (
            parsed("g (float[1] x) => (float[1] y) { z = Relu(x) }"),
            "nothing defines the output 'y'",
        ),
        (parsed("g (float[1] x) => (float[1] y) { y = Relu(z)  z = Relu(y) }"), "cycle"),
        (
            parsed("g (float[1] x) => (float[1] y) { [n] y = Relu<slope = 1>(x) }"),
            "Relu node 'n'.*slope",
        ),
        (parsed("g (float[2] x, float[3] w) => (float[1] y) { y = Add(x, w) }"), "Add node"),
        (parsed("g (float[1] x) => (float[1] y) { y = Relu(x) }", '"": 99'), "opset 99"),
        (parsed("g (float[1] x) => (float[1] y) { y = Add(x, x) }", '"": 6'), "opset 6"),
        (
            parsed(
                "g (float[1] x) => (float[1] y) { a = Frob(x)  y = com.microsoft.MoE(a) }",
                '"": 17, "com.microsoft": 1',
            ),
            "unknown operators: Frob, com.microsoft.MoE",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_model(source, message):
    with pytest.raises(convolt.ModelError, match=message):
        convolt.InferenceSession(source)


def test_every_truncation_is_refused():
    g = Graph()
    data = g.model(g.conv(g.input(1, 2, 4, 4), 2, 2, 1, 1)).SerializeToString()
    for length in range(len(data)):
        with pytest.raises(convolt.ModelError):
            convolt.InferenceSession(data[:length])


def test_weights_that_do_not_fit_a_fixed_input_are_a_model_error():
    g = Graph()
    with pytest.raises(convolt.ModelError, match=r"Conv node.*channel"):
        g.session(g.conv(g.input(1, 5, 4, 4), 2, 3, 1, 1))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"'x' is missing: expected tensor\(float\)"),
        ({"x": X, "q": X}, "unknown input 'q'"),
        ({"x": X.astype(np.float64)}, "'x': expected dtype float32, got float64"),
        ({"x": X[0]}, r"'x': expected rank 4.*got shape \[3, 2, 2\]"),
        ({"x": X[:, :2]}, r"'x': expected shape \['N', 3, None, None\], got \[1, 2, 2, 2\]"),
        ({"x": 1.0}, "'x': expected a NumPy array or a list, got float"),
        ({"x": [[1], [1, 2]]}, "'x': expected a regular list"),
    ],
)
def test_bad_feed(feeds, message):
    with pytest.raises(convolt.InputError, match=message):
        convolt.InferenceSession(MODEL).run(None, feeds)


def test_an_index_out_of_range_is_an_error():
    session = convolt.InferenceSession(
        parsed("g (float[3] x, int64[1] i) => (float[1] y) { [pick] y = Gather(x, i) }")
    )
    with pytest.raises(convolt.InputError, match=r"Gather node 'pick': .* \[-3, 2\], got 3"):
        session.run(None, {"x": X[0, :, 0, 0], "i": [3]})


def test_feeds_in_other_forms():
    session = convolt.InferenceSession(MODEL)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for feed in (X.tolist(), X.astype(">f4"), unaligned, np.broadcast_to(np.float32(1), X.shape)):
        assert session.run(["z"], {"x": feed}) == [12]


def test_outputs_by_name():
    session = convolt.InferenceSession(MODEL)
    assert [y.shape for y in session.run(("z", "y", "z"), {"x": X})] == [(), X.shape, ()]
    assert len(session.run([], {"x": X})) == 2
    with pytest.raises(convolt.InputError, match="unknown output 'x'"):
        session.run(["x"], {"x": X})


def test_output_names_from_a_generator():
    assert convolt.InferenceSession(MODEL).run(iter(["z"]), {"x": X}) == [12]


def test_a_default_is_overridden_for_one_run_only():
    session = convolt.InferenceSession(MODEL)
    extras = ({}, {"w": floats(5)}, {"w": floats(7)}, {})
    assert [session.run(["y"], {"x": X} | extra)[0].max() for extra in extras] == [2, 5, 7, 2]


def test_describes_itself_as_onnxruntime_does():
    model = onnx.load_from_string(MODEL)
    model.producer_name, model.model_version = "maker", 3
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    ours, theirs = (
        engine.InferenceSession(model.SerializeToString()) for engine in (convolt, onnxruntime)
    )
    for method in ("get_inputs", "get_overridable_initializers"):
        mine, wanted = (
            [(p.name, p.type, p.shape) for p in getattr(s, method)()] for s in (ours, theirs)
        )
        assert mine == wanted
    assert [(p.name, p.type) for p in ours.get_outputs()] == [
        (p.name, p.type) for p in theirs.get_outputs()
    ]
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == convolt.get_available_providers() == ["CPUExecutionProvider"]


def test_options():
    options = convolt.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_free_dimension_override_by_name("N", 4)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = convolt.InferenceSession(
            MODEL, options, [("CUDAExecutionProvider", {}), "CPUExecutionProvider"]
        )
    assert (session.threads, session.get_inputs()[0].shape[0]) == (3, 4)
    assert convolt.InferenceSession(MODEL, options, threads=1).threads == 1
    with pytest.raises(convolt.InputError, match="threads"):
        convolt.InferenceSession(MODEL, threads=0)
    with pytest.raises(convolt.InputError, match="terminate"):
        session.run(None, {}, convolt.RunOptions(terminate=True))


def test_a_negative_thread_count_in_the_options_means_the_default():
    session = convolt.InferenceSession(MODEL, convolt.SessionOptions(intra_op_num_threads=-1))
    assert session.threads == convolt.InferenceSession(MODEL).threads


def test_only_onnxruntimes_own_keywords_are_accepted():
    convolt.InferenceSession(MODEL, enable_fallback=0, read_config_from_model=0)
    with pytest.raises(TypeError, match="'thread'"):
        convolt.InferenceSession(MODEL, thread=1)


def test_one_disabled_rewrite_as_a_string():
    model = parsed("g (float[1] x) => (y) { a = Identity(x)  y = Relu(a) }")
    session = convolt.InferenceSession(model, disabled_optimizers="remove_identity")
    assert "remove_identity" not in [made.rule for made in session.decisions]


@pytest.mark.parametrize("imported", ['""', '"ai.onnx"', '"": 11, "ai.onnx"'])
@pytest.mark.parametrize("prefix", ["", "ai.onnx."])
def test_the_standard_domain_spelt_out(imported, prefix):
    model = parsed(
        f"""g (float[2] x, bool c) => (y) {{
            a = {prefix}HardSwish(x)
            y = {prefix}If<
                then_branch = t () => (float[2] b) {{ b = own.Twice(a) }},
                else_branch = e () => (float[2] d) {{ d = {prefix}Neg(a) }}>(c)
        }}
        <domain: "own", opset_import: [{imported}: 17]>
        Twice(p) => (q) {{ q = {prefix}Add(p, p) }}""",
        f'{imported}: 17, "own": 1',
    )
    session = convolt.InferenceSession(model)
    results = [session.run(None, {"x": floats(-4, 4), "c": np.array(c)})[0] for c in (True, False)]
    np.testing.assert_allclose(results, [[0, 8], [0, -4]], atol=1e-5)


def test_an_unknown_target_is_refused(monkeypatch):
    monkeypatch.setenv("CONVOLT_TARGET", "avx9")
    with pytest.raises(convolt.InputError, match="CONVOLT_TARGET is 'avx9'"):
        convolt.InferenceSession(MODEL)


def test_local_functions():
    model = parsed(
        """g (float[2] x) => (float[2] y) { y = own.Leak<slope = 0.5>(x) }
        <domain: "own", opset_import: ["": 17]>
        Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
        '"": 17, "own": 1',
    )
    assert convolt.InferenceSession(model).run(None, {"x": floats(-2, 2)})[0].tolist() == [-1, 2]


def test_new_sizes_stop_compiling_and_plans_are_bounded():
    g, y = dynamic_network()
    session = g.session(y)
    for count in range(3 * MOST_PLANS):
        if count == MOST_PLANS:
            compiled = len(jit._libraries)
        g.feeds["x0"] = g.random(1 + count % 2, 3, 60 + count, 200 - count)
        (result,) = session.run(None, g.feeds)
    assert len(jit._libraries) == compiled
    assert len(session._engine._runner.stages[0].planner.plans) == MOST_PLANS
    np.testing.assert_allclose(result, g.by_onnxruntime(y)[0], atol=1e-4)


def test_an_image_that_is_too_small_names_the_node():
    g = Graph()
    y = g.conv(g.input(1, 3, 8, 8), 4, 3, 3, 3, strides=(2, 2))
    g.inputs[0].type.tensor_type.shape.dim[2].dim_param = "height"
    with pytest.raises(convolt.ShapeError, match=r"Conv node.*spans 3 pixels.*has 2"):
        g.session(y).run(None, {"x0": g.random(1, 3, 2, 8)})

"""Where these operators may stand, what is refused, and files from ONNX Runtime's tools."""

import pickle
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from convolt import InferenceSession
from convolt.accuracy import compare
from convolt.errors import ModelError
from convolt.testing import floats, ints, on_onnxruntime
from tests.support.graphs import Graph, parsed
from tests.support.microsoft import MicrosoftGraph

OPSETS = '"": 17, "com.microsoft": 1, "com.microsoft.nchwc": 1, "local": 1'


def test_in_loops_branches_functions_and_pickles(rng):
    """Transposing by batch needs the carried value's rank. A default keeps the model unexpanded."""
    model = parsed(
        """g (float[3,3,3] x, float[3,3,3] w, bool c, float[3] b) => (float[?,?,?] y)
        <float[3] b = {1, 2, 3}> {
            n = Constant<value = int64 {2}>()
            z = Loop(n, c, x) <body = l (int64 i, bool go, float[?,?,?] s)
                    => (bool on, float[?,?,?] t) {
                on = Identity(go)
                u = com.microsoft.FusedMatMul<transBatchA = 1>(s, w)
                t = com.microsoft.FusedMatMul<transBatchA = 1, transA = 1>(u, w)
            }>
            y = If(c) <then_branch = a () => (float[?,?,?] p) { p = local.F<a = 0.5>(z, b) },
                       else_branch = e () => (float[?,?,?] q) { q = com.microsoft.Gelu(z) }>
        }
        <domain: "local", opset_import: ["": 17, "com.microsoft": 1]>
        F <a> (x, b) => (y) {
            t = com.microsoft.BiasGelu(x, b)
            y = com.microsoft.QuickGelu<alpha: float = @a>(t)
        }""",
        OPSETS,
    )
    shapes = {"x": (3, 3, 3), "w": (3, 3, 3)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    session = pickle.loads(pickle.dumps(InferenceSession(model)))
    for flag in (True, False):
        feeds["c"] = np.array(flag)
        (actual,), (expected,) = session.run(None, feeds), on_onnxruntime().run(model, feeds)
        assert compare(actual, expected).problem is None


def test_a_rank_is_known_from_the_length_of_a_fed_shape():
    g = MicrosoftGraph(12)
    x = g.op("Reshape", g.input(24), g.feed(ints(2, 3, 4)))
    g.agrees(g.own("FusedMatMul", x, g.random(4, 3, 5), transBatchA=1, transBatchB=1))


def test_a_model_may_import_no_standard_opset():
    model = parsed(
        "g (float[1] x) => (float[1] y) { y = com.microsoft.Gelu(x) }", '"com.microsoft": 1'
    )
    session = pickle.loads(pickle.dumps(InferenceSession(model)))
    assert session.run(None, {"x": floats(1)})[0] == pytest.approx(0.841345)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = MatMulNBits(x, w)", "unknown operators: com.microsoft.MatMulNBits$"),
        ("y = nchwc.ReorderInput(x)", "nchwc.ReorderInput.*ORT_ENABLE_EXTENDED"),
        ("y = Gelu<beta = 1>(x)", "Gelu node 'y': the attribute 'beta' is not supported"),
        ("y = Gelu(x, x)", "at most 1 inputs"),
        ("y = BiasGelu(x)", r"input 1 \(bias\) is missing"),
        ("y = Attention(x, w)", "'num_heads' is missing"),
        ('y = Attention<num_heads = "2">(x, w)', "'num_heads' has the wrong type"),
        ("y = Attention<num_heads = 3>(x, w)", "multiples of num_heads"),
        ("y = Attention<num_heads = 2, do_rotary = 1>(x, w)", "do_rotary"),
        ("y = Attention<num_heads = 2>(x, w, , , x)", r"input 4 \(past\) is not supported"),
        ("a, y = Attention<num_heads = 2>(x, w)", r"output 1 \(present\) is not supported"),
        ('y = FusedGemm<activation = "Abs">(w, w)', "activation 'Abs' is not supported"),
        ('y = FusedConv<activation = "Clip">(x, x)', "Clip needs 2 activation_params"),
    ],
)
def test_refusals_name_the_cause(node, message):
    text = node.replace("= ", "= com.microsoft.", 1)
    model = parsed(f"g (float[1,2,4] x, float[4,12] w) => (float[?] y) {{ {text} }}", OPSETS)
    with pytest.raises(ModelError, match=message):
        InferenceSession(model)


def network():
    g = Graph(17)
    x = g.op("Relu", g.conv(g.input(1, 3, 8, 8), 8, 3, 3, 3, pads=[1] * 4))
    x = g.op("Add", x, g.op("LeakyRelu", g.conv(x, 8, 8, 1, 1)))
    x = g.op("Concat", g.op("Mul", x, g.op("Sigmoid", x)), x, axis=1)
    x = g.op("Flatten", g.op("GlobalAveragePool", x))
    return g, g.op("Gemm", x, g.weight(16, 10), g.random(10))


def encoder():
    """Return one layer of BERT, as PyTorch exports it."""
    g = Graph(17)

    def linear(x):
        return g.op("Add", g.op("MatMul", x, g.weight(16, 16)), g.random(16))

    def heads(x, *order):
        return g.op("Transpose", g.op("Reshape", linear(x), ints(0, 0, 2, 8)), perm=order)

    def norm(x, skip):
        return g.op("LayerNormalization", g.op("Add", x, skip), g.random(16), g.random(16))

    x = norm(g.input(1, 5, 16), g.input(1, 5, 16))
    scores = g.op("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1))
    mask = g.op(
        "Unsqueeze", g.op("Unsqueeze", g.feed(np.int64([[1, 1, 1, 0, 0]])), ints(1)), ints(2)
    )
    mask = g.op("Mul", g.op("Sub", np.float32(1), g.op("Cast", mask, to=1)), np.float32(-1e4))
    shares = g.op("Softmax", g.op("Add", g.op("Div", scores, np.float32(8**0.5)), mask), axis=3)
    mixed = g.op("Transpose", g.op("MatMul", shares, heads(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
    x = norm(linear(g.op("Reshape", mixed, ints(0, 0, 16))), x)
    inner = linear(x)
    gate = g.op("Add", g.op("Erf", g.op("Div", inner, np.float32(2**0.5))), np.float32(1))
    return g, norm(linear(g.op("Mul", g.op("Mul", inner, gate), np.float32(0.5))), x)


def saved(build, folder):
    g, y = build()
    model = g.model(y)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "source.onnx")
    return folder / "source.onnx", folder / "target.onnx", g.feeds


def error_of(path, feeds, *operators):
    """Return the largest difference from ONNX Runtime, as a share of the largest result."""
    assert {node.op_type for node in onnx.load(path).graph.node} >= set(operators)
    (actual,) = InferenceSession(path).run(None, feeds)
    (expected,) = on_onnxruntime().run(path.read_bytes(), feeds)
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("level", ["BASIC", "EXTENDED"])
@pytest.mark.parametrize("build", [network, encoder])
def test_optimised_files_take_no_more_steps_than_their_originals(build, level, tmp_path):
    source, target, feeds = saved(build, tmp_path)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(target)
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
    )
    onnxruntime.InferenceSession(source, options)
    assert error_of(target, feeds) < 1e-4
    before, after = (
        Counter(step.algorithm for step in InferenceSession(path).trace(feeds).steps)
        for path in (source, target)
    )
    assert after <= before


def test_files_of_the_transformer_optimiser_and_the_dynamic_quantiser(tmp_path):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    source, target, feeds = saved(encoder, tmp_path)
    fused = optimizer.optimize_model(str(source), "bert", 2, 16, opt_level=0)
    fused.save_model_to_file(str(target))
    feeds = {port.name: feeds[port.name] for port in fused.model.graph.input}
    assert error_of(target, feeds, "Attention", "SkipLayerNormalization", "BiasGelu") < 1e-4
    quantization.quantize_dynamic(target, source, extra_options={"DefaultTensorType": 1})
    assert error_of(source, feeds, "QAttention") < 0.02


def test_a_qoperator_file(tmp_path):
    source, target, feeds = saved(network, tmp_path)
    samples = iter([feeds])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    form, kind = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, target, Reader(), form, activation_type=kind, weight_type=kind
    )
    kinds = "Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", "GlobalAveragePool"
    assert error_of(target, feeds, "QGemm", *(f"QLinear{kind}" for kind in kinds)) < 0.02


@pytest.mark.parametrize(
    ("shape", "bias", "options", "is_restored"),
    [
        ((2, 3, 4), (4,), {}, True),
        ((-1, 3, 4), (), {"alpha": 1.0}, True),
        ((2, 3, 4), (6, 4), {}, False),
        ((2, 3, 4), (4,), {"transB": 1}, False),
        ((2, 6, 2), (4,), {}, False),
    ],
)
def test_restore_matmul(shape, bias, options, is_restored):
    g = Graph()
    rows = g.op("Reshape", g.input(3, 2, 4), ints(6, 4))
    product = g.op("Gemm", rows, g.random(4, 4), g.random(*bias), **options)
    steps = g.check(g.op("Neg", g.op("Reshape", product, ints(*shape))))
    assert ("elementwise" not in steps) == is_restored

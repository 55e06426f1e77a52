"""The other operators with kernels, in both layouts, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

import convolt
from convolt.testing import floats, ints
from tests.support.graphs import Graph

SHAPE = (2, 24, 6, 10)

ON_IMAGES = {
    "softmax over channels": lambda g, x: g.op("Softmax", x, axis=1),
    "log softmax": lambda g, x: g.op("LogSoftmax", x),
    "arg max": lambda g, x: g.op("ArgMax", g.op("Round", x), axis=1, keepdims=0),
    "last arg min": lambda g, x: g.op("ArgMin", g.op("Round", x), axis=3, select_last_index=1),
    "mean": lambda g, x: g.op("ReduceMean", x, ints(2, 3), keepdims=0),
    "log sum exp": lambda g, x: g.op("ReduceLogSumExp", g.op("Mul", x, floats(100)), ints(1)),
    "l2 over all": lambda g, x: g.op("ReduceL2", x),
    "global max": lambda g, x: g.op("GlobalMaxPool", x),
    "instance norm": lambda g, x: g.op("InstanceNormalization", x, g.random(24), g.random(24)),
    "group norm": lambda g, x: g.op(
        "GroupNormalization", x, g.random(24), g.random(24), num_groups=4
    ),
    "layer norm": lambda g, x: g.op(
        "LayerNormalization", g.op("Transpose", x, perm=(0, 2, 3, 1)), g.random(24), g.random(24)
    ),
    "batch norm": lambda g, x: g.op("Relu", g.batch_norm(x, 24)),
    "lp norm": lambda g, x: g.op("LpNormalization", x, axis=1),
    "lrn": lambda g, x: g.op("LRN", x, size=5, alpha=0.5),
    "prelu": lambda g, x: g.op("PRelu", x, g.random(24, 1, 1)),
    "gate": lambda g, x: g.op(
        "Mul", x, g.op("Sigmoid", g.conv(g.op("GlobalAveragePool", x), 24, 24, 1, 1))
    ),
    "where": lambda g, x: g.op("Where", g.op("Greater", x, g.random(10)), x, floats(3)),
    "cast": lambda g, x: g.op("Cast", g.op("Cast", g.op("Mul", x, floats(9)), to=3), to=1),
    "depth to space": lambda g, x: g.op("DepthToSpace", x, blocksize=2),
    "pixel shuffle": lambda g, x: g.op("DepthToSpace", x, blocksize=2, mode="CRD"),
    "space to depth": lambda g, x: g.op("SpaceToDepth", x, blocksize=2),
    "tile": lambda g, x: g.op("Tile", x, ints(1, 2, 3, 1)),
    "expand": lambda g, x: g.op("Expand", g.op("GlobalAveragePool", x), ints(3, 1, 1, 4, 4)),
    "gather channels": lambda g, x: g.op("Gather", x, ints(5, -1, 0, 5), axis=1),
    "gather by data": lambda g, x: g.op(
        "Gather", x, g.feed(ints(3, -6, 1, 1).reshape(2, 2)), axis=2
    ),
    "backward slice": lambda g, x: g.op(
        "Slice", x, ints(-1, -99), ints(-99, -99), ints(1, 3), ints(-2, -1)
    ),
    "concat rows": lambda g, x: g.op("Concat", x, g.random(2, 24, 1, 10), x, axis=2),
    "attention": lambda g, x: g.op(
        "MatMul", g.op("Softmax", g.op("MatMul", x, g.op("Transpose", x, perm=(0, 1, 3, 2)))), x
    ),
    "matrix by stack": lambda g, x: g.op("MatMul", g.random(24, 7, 6), x),
    "vector": lambda g, x: g.op("MatMul", x, g.random(10)),
    "gemm": lambda g, x: g.op(
        "Gemm", g.op("Flatten", x), g.weight(70, 1440), g.random(70), transB=1, alpha=0.5, beta=2.0
    ),
    "head": lambda g, x: g.op(
        "Transpose", g.op("Reshape", x, ints(0, 3, 8, -1)), perm=(0, 1, 3, 2)
    ),
}


@pytest.mark.parametrize("name", ON_IMAGES)
@pytest.mark.parametrize("layout", ["planar", "channels-last", "concatenated"])
def test_operator_on_an_image(name, layout):
    g = Graph(opset=21)
    if layout == "concatenated":
        x = g.op("Concat", g.last(g.input(2, 7, 6, 10)), g.last(g.input(2, 17, 6, 10)), axis=1)
    else:
        x = g.input(*SHAPE) if layout == "planar" else g.last(g.input(*SHAPE))
    g.check(ON_IMAGES[name](g, x))


@pytest.mark.parametrize(
    "name",
    ["softmax over channels", "gate", "instance norm", "concat rows", "attention", "pixel shuffle"],
)
def test_batch_of_zero(name):
    g = Graph(opset=21)
    x = g.op(
        "Resize", g.conv(g.input(0, 3, 3, 5), 24, 3, 3, 3, pads=(1,) * 4), "", floats(1, 1, 2, 2)
    )
    x = g.conv(g.conv(x, 24, 24, 3, 3, pads=(1,) * 4), 24, 1, 3, 3, pads=(1,) * 4, group=24)
    y = g.op("Concat", x, x, axis=2) if name == "concat rows" else ON_IMAGES[name](g, x)
    (result,) = g.session(y).run(None, g.feeds)
    assert result.shape[0] == 0
    assert result.ndim == 4


def test_float16_model(target):
    g = Graph()
    half = lambda *shape: g.weight(*shape).astype(np.float16)  # noqa: E731
    x = g.op("Conv", g.feed(g.random(1, 3, 9, 9).astype(np.float16)), half(20, 3, 3, 3), half(20))
    y = g.op("MatMul", g.op("Flatten", g.op("GlobalAveragePool", g.op("Relu", x))), half(20, 10))
    g.check(x, g.op("Softmax", y))


@pytest.mark.parametrize("opset", [10, 13, 21])
@pytest.mark.parametrize("form", ["pairs", "linear", "integer", "dynamic"])
def test_quantised_convolution_is_right_to_one_step(opset, form):
    g = Graph(max(opset, 11) if form == "dynamic" else opset)
    scale, zero = floats(0.03).reshape(()), np.array(120, np.uint8)
    filters = g.rng.integers(-127, 128, (32, 32, 3, 3)).astype(np.int8)
    per_filter = (
        g.rng.uniform(3e-4, 6e-4, 32 if opset > 10 else ()).astype(np.float32),
        np.zeros(32 if opset > 10 else (), np.int8),
    )
    x = g.op("QuantizeLinear", g.input(1, 32, 20, 20), scale, zero)
    if form == "pairs":
        weights = g.op(
            "DequantizeLinear", filters, *per_filter, **({"axis": 0} if opset > 10 else {})
        )
        y = g.op(
            "QuantizeLinear",
            g.op("Conv", g.op("DequantizeLinear", x, scale, zero), weights),
            scale,
            zero,
        )
    elif form == "linear":
        y = g.op(
            "QLinearConv",
            x,
            scale,
            zero,
            filters,
            *per_filter,
            scale,
            zero,
            g.rng.integers(-9999, 9999, 32).astype(np.int32),
        )
    else:
        if form == "dynamic":
            x, _, zero = g.ops("DynamicQuantizeLinear", 3, "x0")
        y = g.op(
            "ConvInteger", x, filters.view(np.uint8), zero, np.array(128, np.uint8), pads=(1,) * 4
        )
    session = g.session(y)
    (actual,), (expected,) = session.run(None, g.feeds), g.by_onnxruntime(y)
    assert actual.dtype == expected.dtype
    assert np.abs(actual.astype(int) - expected).max() <= (actual.dtype == np.uint8)
    assert all(step.native for step in session.trace(g.feeds).steps)


def test_shapes_that_depend_on_data():
    g = Graph()
    scores = g.op("Reshape", g.op("Sigmoid", g.conv(g.input(1, 3, 8, 8), 1, 3, 3, 3)), ints(-1))
    kept = g.op(
        "Gather",
        scores,
        g.op("Squeeze", g.op("NonZero", g.op("Greater", scores, floats(0.4))), ints(0)),
    )
    y = g.op("Softmax", g.op("Reshape", kept, g.op("Concat", ints(1), g.op("Shape", kept), axis=0)))
    session = g.session(y)
    for _ in range(3):
        g.feeds["x0"] = g.random(1, 3, 8, 8)
        np.testing.assert_allclose(session.run(None, g.feeds)[0], g.by_onnxruntime(y)[0], rtol=1e-5)


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
def test_a_loop_without_a_condition_reads_outer_values():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[2, 3] x) => (float[2, 3] total, float[3, 2, 3] history) <int64 three = {3}> {
            step = Relu(x)
            total, history = Loop(three, "", x) <body = b (int64 i, bool go, float[2, 3] sum)
                => (bool again, float[2, 3] next, float[2, 3] seen) {
                again = Identity(go)  next = Add(sum, step)  seen = Identity(next) }>
        }""")
    x = np.arange(-2, 4, dtype=np.float32).reshape(2, 3)
    total, history = convolt.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(history, [x + count * np.maximum(x, 0) for count in (1, 2, 3)])
    np.testing.assert_array_equal(total, history[-1])


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmax_flattens_on_every_path(kind):
    g = Graph(opset=11)
    g.check(
        g.op("Add", g.op(kind, g.input(2, 3, 4)), g.op(kind, g.random(2, 3, 4))),
    )

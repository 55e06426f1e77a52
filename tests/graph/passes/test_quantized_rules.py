"""The rewrites that keep integers through a graph, against ONNX Runtime on the model as written."""

import numpy as np
import pytest

import convolt
from convolt.graph.export import optimize
from convolt.graph.passes import RULES
from convolt.testing import floats, ints, on_onnxruntime
from tests.support.quantized import Quantized, network

both_signs = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def made(g, rule):
    return [d.reason for d in g.session().decisions if d.rule == rule]


def products(steps):
    return [step for step in steps if step.precision == "int8"]


def float_results(steps):
    """Return the steps that store floats. All but a few of these tests' results are bytes."""
    return [s for s in steps if s.operators[-1:] in (("Dequantize",), ("Conv",), ("MulAdd",))]


@both_signs
@pytest.mark.parametrize(
    ("kind", "shape", "weight_shape", "options"),
    [
        ("Conv", (1, 8, 9, 9), (20, 8, 3, 3), {"pads": [1] * 4}),
        ("Conv", (2, 6, 30), (6, 1, 3), {"group": 6}),
        ("ConvTranspose", (1, 8, 5, 6), (8, 12, 2, 2), {"axis": 1, "strides": [2, 2]}),
        ("ConvTranspose", (1, 8, 5, 6), (8, 5, 3, 3), {"axis": 1, "strides": [2, 2], "group": 2}),
        ("ConvTranspose", (1, 8, 5, 6), (8, 5, 1, 1), {"axis": 1, "strides": [2, 2]}),
        ("Gemm", (9, 30), (21, 30), {"transB": 1}),
        ("Gemm", (9, 30), (30, 21), {"axis": 1}),
    ],
)
def test_products_multiply_bytes(dtype, kind, shape, weight_shape, options):
    g = Quantized(dtype)
    g.steps(g.layer(kind, g.image(*shape), *weight_shape, **options))
    steps = g.check_steps()
    assert products(steps)
    assert not float_results(steps)


@pytest.mark.parametrize("bias", ["floats", "another scale", "huge"])
def test_a_bias_that_cannot_join_the_sums(bias):
    g = Quantized()
    weights, scales = g.weights(8, 8, 1, 1)
    steps = np.array([2**31 - 1 if bias == "huge" else 900, *range(7)], np.int32)
    scale = scales * np.float32(0.02 if bias == "huge" else 0.05)
    addend = g.random(8) if bias == "floats" else g.op("DequantizeLinear", steps, scale, axis=0)
    g.steps(g.op("Conv", g.image(1, 8, 7, 7), weights, addend))
    assert products(g.check_steps())


def test_dead_filters_do_not_keep_a_layer_in_floats():
    g, steps = Quantized(), np.arange(-32, 32, dtype=np.int8).reshape(8, 8, 1, 1)
    scales = floats(0, 1e-42, 1e-30, *[0.013] * 5)
    g.steps(g.op("Conv", g.image(1, 8, 7, 7), g.op("DequantizeLinear", steps, scales, axis=0)))
    (step,) = products(g.check_steps())
    assert "Requantize" in step.operators


@pytest.mark.parametrize(
    ("miss", "reason"),
    [
        ("floats", "not bytes"),
        ("scale per input", "not one per filter"),
        ("alpha", "scales its input"),
        ("deep", "overflow"),
    ],
)
def test_products_that_stay_in_floats(miss, reason):
    g, depth = Quantized(), 34_000 if miss == "deep" else 12
    x = g.input(9, depth) if miss == "floats" else g.image(9, depth)
    weights, _ = g.weights(depth, 11, axis=0 if miss == "scale per input" else 1)
    g.steps(g.op("Gemm", x, weights, alpha=0.5 if miss == "alpha" else 1.0))
    assert not products(g.check_steps())
    assert reason in made(g, "multiply_integers")[0]
    assert made(g, "dequantize_weights") == [None]


@both_signs
@pytest.mark.parametrize(
    ("kind", "inputs", "options"),
    [
        ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}),
        ("Transpose", [], {"perm": [0, 2, 3, 1]}),
        ("Reshape", [ints(2, -1)], {}),
        ("Slice", [ints(1), ints(5), ints(1)], {}),
        ("DepthToSpace", [], {"blocksize": 2}),
    ],
)
def test_bytes_are_moved_as_they_are(dtype, kind, inputs, options):
    g = Quantized(dtype)
    g.steps(g.op(kind, g.image(1, 8, 7, 6), *inputs, **options), 0.02, 120)
    operators = {name for step in g.check_steps() for name in step.operators}
    assert operators.isdisjoint({"Dequantize", "Quantize", "Requantize"})


def test_a_negative_scale_turns_a_maximum_around():
    g = Quantized()
    g.steps(g.op("MaxPool", g.image(1, 4, 9, 9, scale=-0.02), kernel_shape=[2, 2]))
    g.check_steps()
    assert not made(g, "move_bytes")


_ARITHMETIC = {
    "sum": lambda g, x: g.op("Add", x, g.image(1, 8, 6, 6, scale=0.031, zero=3)),
    "difference": lambda g, x: g.op("Sub", g.image(1, 8, 1, 1, scale=0.013), x),
    "product": lambda g, x: g.op("Mul", x, g.image(1, 8, 1, 1, scale=0.0043, zero=0)),
    "constants": lambda g, x: g.op(
        "Add", g.op("Mul", x, g.random(8, 1, 1)), g.random(2, 1, 1, 1, 6)
    ),
    "join": lambda g, x: g.op("Concat", x, g.image(1, 5, 6, 6, scale=0.033), axis=1),
    "mean": lambda g, x: g.op("ReduceMean", x, ints(3)),
    "pool": lambda g, x: g.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "resize": lambda g, x: g.op("Resize", x, "", floats(1, 1, 2, 2), mode="linear"),
}


@both_signs
@pytest.mark.parametrize("name", _ARITHMETIC)
def test_arithmetic_needs_no_division(dtype, name):
    g = Quantized(dtype)
    g.steps(_ARITHMETIC[name](g, g.image(1, 8, 6, 6)), 0.0373, 101)
    assert "Quantize" not in {name for step in g.check_steps() for name in step.operators}


def test_padding_that_counts_in_an_average_is_not_a_step_of_zero():
    g = Quantized()
    x = g.image(1, 8, 6, 6)
    g.steps(g.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1), 0.0173)
    g.check_steps()
    assert not made(g, "requantize")


@pytest.mark.parametrize(
    ("zero", "high", "is_dropped"), [(0, 6.0, True), (1, 6.0, False), (0, 2.0, False)]
)
def test_a_clip_goes_only_if_saturating_does_its_work(zero, high, is_dropped):
    g = Quantized()
    x = g.layer("Conv", g.image(1, 8, 6, 6), 16, 8, 1, 1)
    g.steps(g.op("Clip", x, np.float32(0), np.float32(high)), 0.0231, zero)
    (step,) = products(g.check_steps())
    assert ("Clip" not in step.operators) == is_dropped


@both_signs
def test_an_activation_becomes_a_table(target, dtype):
    g = Quantized(dtype)
    x = g.image(3, 1000, scale=0.04)
    g.steps(g.op("Mul", x, g.rounded(g.op("Sigmoid", x), 1 / 255, 0)), 0.021, 14)
    (step,) = g.check_steps()
    assert set(step.operators) - {"FlipSign"} == {"LookUp"}


@pytest.mark.parametrize("other", ["tensor", "vector"])
def test_no_table_for_what_reads_more_than_single_numbers(other):
    g = Quantized()
    factor = g.image(4, 50) if other == "tensor" else g.random(50)
    g.steps(g.op("Tanh", g.op("Mul", g.image(4, 50), factor)), 0.0081)
    g.check_steps()
    assert not made(g, "tabulate")


@both_signs
def test_a_network_stays_in_bytes_and_can_be_saved_so(dtype):
    g = network(dtype, 12)
    assert not float_results(g.check_steps())
    saved, _ = optimize(g.model().SerializeToString(), RULES)
    (actual,) = on_onnxruntime().run(saved.SerializeToString(), g.feeds)
    assert abs(actual.astype(int) - g.by_onnxruntime()[0]).max() <= 1


def test_bits_depend_on_neither_threads_nor_algorithms():
    g = network(np.uint8, 64)
    session = g.session(threads=2)
    assert any("winograd" in step.algorithm for step in session.trace(g.feeds).steps)
    plain = g.session(threads=1, disabled_optimizers=["winograd", "pairing"])
    np.testing.assert_array_equal(plain.run(None, g.feeds), session.run(None, g.feeds))


@pytest.mark.parametrize(
    ("scale", "zero", "message"),
    [
        (np.ones(5, np.float32), np.zeros(5, np.uint8), "has 5 elements, but axis 1"),
        (np.ones(3, np.float32), np.zeros(2, np.uint8), "zero point .* has 2 elements"),
        (np.ones((3, 4), np.float32), np.zeros((3, 4), np.uint8), "scalar or vector"),
        (np.ones((), np.float32), np.zeros((), np.int8), "int8"),
        (np.ones((), np.int32), np.zeros((), np.uint8), "int32"),
    ],
)
def test_bad_parameters_name_their_node(scale, zero, message):
    g = Quantized()
    g.op("DequantizeLinear", g.feed(np.zeros((2, 3, 4), np.uint8)), scale, zero)
    with pytest.raises(convolt.ConvoltError, match=f"DequantizeLinear node .*{message}"):
        g.session()

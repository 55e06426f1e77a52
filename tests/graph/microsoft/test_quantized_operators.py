"""Each expansion of a quantised operator, against ONNX Runtime."""

import numpy as np
import pytest

from tests.support.microsoft import MicrosoftGraph

FORMS = pytest.mark.parametrize(("opset", "dtype"), [(7, np.uint8), (11, np.int8), (17, np.uint8)])


def parameters(scale, zero, dtype):
    return np.array(scale, np.float32), np.array(np.add(zero, 128 * (dtype == np.uint8)), dtype)


def fed(g, dtype, *shape, scale=0.0213):
    return g.feed(g.integers(dtype, *shape), dynamic=[0]), *parameters(scale, 3, dtype)


@FORMS
def test_elementwise(opset, dtype):
    g = MicrosoftGraph(opset)
    x, y = fed(g, dtype, 2, 3, 20), fed(g, dtype, 2, 3, 20, scale=0.0171)
    out = parameters(0.0191, -5, dtype)
    g.agrees(
        g.own("QLinearAdd", *x, *fed(g, dtype, 20), *out),
        g.own("QLinearMul", *x, *y, out[0]),
        g.own("QLinearLeakyRelu", *x, *out, alpha=0.2),
        g.own("QLinearSigmoid", *x, *out),
        g.own("QLinearWhere", g.feed(g.random(2, 3, 20) > 0), *x, *y, *out),
        g.own("QLinearConcat", *out, *x, *y, axis=-1),
    )


@FORMS
def test_pools_and_softmax(opset, dtype):
    g = MicrosoftGraph(opset)
    x, out = fed(g, dtype, 2, 5, 6, 7), parameters(0.0091, -5, dtype)
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
    share = parameters(1 / 256, -128, dtype)
    g.agrees(
        g.own("QLinearAveragePool", *x, *out, **window, count_include_pad=1),
        g.own("QLinearAveragePool", *x, *out, **window, channels_last=1),
        g.own("NhwcMaxPool", x[0], **window, dilations=[1, 1]),
        *(g.own("QLinearGlobalAveragePool", *x, *out, channels_last=flag) for flag in (0, 1)),
        *(g.own("QLinearSoftmax", *x, *share, axis=2, opset=own) for own in (12, 13)),
    )


def test_pools_that_overhang():
    g = MicrosoftGraph()
    x, window = fed(g, np.int8, 2, 8, 9, 3), {"kernel_shape": [3, 2], "strides": [2, 2]}
    g.agrees(
        g.own("NhwcMaxPool", x[0], **window, dilations=[1, 2], ceil_mode=1),
        g.own("QLinearAveragePool", *x, *x[1:], **window, channels_last=1, ceil_mode=1),
    )


def test_reduce_mean():
    """ONNX Runtime defines it, but has no kernel."""
    g = MicrosoftGraph()
    x, out = fed(g, np.uint8, 9, 5, 7), parameters(0.0091, -5, np.uint8)
    mean = g.op("ReduceMean", g.op("DequantizeLinear", *x), np.int64([1]), keepdims=0)
    expected = g.by_onnxruntime(g.op("QuantizeLinear", mean, *out))
    g.agrees(g.own("QLinearReduceMean", *x, *out, axes=[1], keepdims=0), expected=expected)


@FORMS
def test_products(opset, dtype):
    g = MicrosoftGraph(opset)
    x, out = fed(g, dtype, 9, 8), parameters(0.0391, -5, dtype)
    columns = parameters(g.rng.uniform(0.005, 0.01, 6), [0] * 6, np.int8)
    bias = g.rng.integers(-999, 999, 6, np.int32)
    image, filters = fed(g, dtype, 1, 5, 4, 3), g.integers(np.int8, 6, 3, 2, 2)
    g.agrees(
        g.own("QGemm", *x, g.integers(np.int8, 6, 8), *columns, bias, *out, transB=1, alpha=0.7),
        g.own("QGemm", *x, g.integers(np.int8, 9, 6), *columns, transA=1),
        g.own("QLinearConv", *image, filters, *columns, *out, bias, channels_last=1),
    )


@pytest.mark.parametrize("opset", [7, 13, 21])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
def test_own_quantize_and_dequantize(opset, dtype):
    g = MicrosoftGraph(opset)
    x, each = g.input(2, 3, 20), parameters([0.01, 0.02, 0.03], [1, 20, 30], dtype)
    one = parameters(0.02, 9, dtype)
    steps = g.own("QuantizeLinear", x, *each, axis=1), g.own("QuantizeLinear", x, *one)
    g.agrees(
        g.own("DequantizeLinear", steps[0], *each, axis=-2),
        g.own("DequantizeLinear", steps[1], *one),
    )


@pytest.mark.parametrize("opset", [7, 10, 17])
def test_dynamic_products_and_attention(opset):
    g = MicrosoftGraph(opset)
    weights, bias = g.integers(np.int8, 8, 12), g.random(12)
    scale, zero = parameters(g.rng.uniform(0.005, 0.01, 12), [0] * 12, np.int8)
    x, x_scale, x_zero = fed(g, np.uint8, 2, 5, 8)
    mask = g.feed(np.int32([3, 5]))
    g.agrees(
        g.own("DynamicQuantizeMatMul", g.input(2, 5, 8), weights, scale, zero, bias),
        g.own("MatMulIntegerToFloat", x, weights, x_scale, scale, x_zero, zero, bias),
        g.own("MatMulIntegerToFloat", x, weights, x_scale, scale[:1]),
        g.own("QAttention", x, weights, bias, x_scale, scale, mask, x_zero, zero, num_heads=2),
    )


@pytest.mark.parametrize("opset", [7, 17])
def test_embedding(opset):
    g = MicrosoftGraph(opset)
    ids = [g.feed(g.rng.integers(0, count, (2, 5), np.int32)) for count in (9, 2)]
    tables = [g.integers(np.uint8, *shape) for shape in [(9, 8), (7, 8), (2, 8), (8,), (8,)]]
    scales, zeros = zip(*(parameters(n / 100, n, np.uint8) for n in range(1, 6)), strict=True)
    g.agrees(*g.owns("QEmbedLayerNormalization", 2, *ids, *tables, ids[1], *scales, *zeros))


@pytest.mark.parametrize(("opset", "scales"), [(7, (2,)), (17, (2, 24))])
def test_lstm_is_within_the_rounding_of_its_state(opset, scales):
    g = MicrosoftGraph(opset)
    weights = g.integers(np.int8, 2, 5, 24), g.integers(np.int8, 2, 6, 24)
    pairs = [
        parameters(g.rng.uniform(0.005, 0.01, scales), np.zeros(scales), np.int8) for _ in "wr"
    ]
    rest = g.random(2, 48), np.int32([7, 4, 7]), g.random(2, 3, 6) / 3, "", "", *pairs[0], *pairs[1]
    options = {"hidden_size": 6, "direction": "bidirectional"}
    outputs = g.owns("DynamicQuantizeLSTM", 3, g.input(7, 3, 5), *weights, *rest, **options)
    for results in g.results(*outputs):
        for actual, expected in zip(results, g.by_onnxruntime(*outputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=0.01)

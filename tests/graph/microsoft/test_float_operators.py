"""Each expansion of a float operator, against ONNX Runtime, in the spellings of several opsets."""

import numpy as np
import pytest

from tests.support.microsoft import MicrosoftGraph

OPSETS = pytest.mark.parametrize("opset", [7, 12, 21])


@OPSETS
def test_fused_conv(opset):
    g = MicrosoftGraph(opset)
    x, residual = g.input(1, 4, 6, 5, dynamic=[2]), g.input(1, 6, 3, 5)
    inputs = x, g.weight(6, 2, 3, 3), g.random(6)
    window = {"group": 2, "pads": [1] * 4, "strides": [2, 1]}
    activations = {"Relu": None, "LeakyRelu": [0.3], "Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}
    g.agrees(
        g.own("FusedConv", *inputs, residual, activation="Tanh", **window),
        *(
            g.own("FusedConv", *inputs, activation=name, activation_params=numbers, **window)
            for name, numbers in activations.items()
        ),
    )


@OPSETS
def test_fused_gemm(opset):
    g = MicrosoftGraph(opset)
    x, alpha = g.input(5, 3), {"activation_alpha": 0.3}
    activations = {
        "ThresholdedRelu": alpha,
        "Selu": alpha | {"activation_gamma": 1.5},
        "ScaledTanh": alpha | {"activation_beta": 0.6},
    }
    options = {"transA": 1, "transB": 1, "alpha": 0.7, "beta": 2.0}
    g.agrees(
        g.own("FusedGemm", x, g.random(3, 4), activation="Relu"),
        *(
            g.own("FusedGemm", x, g.random(4, 5), g.random(4), activation=name, **options, **more)
            for name, more in activations.items()
        ),
    )


def test_fused_matmul():
    g = MicrosoftGraph(7)
    left, right = g.input(3, 3, 3, 3), g.input(3, 3, 3, 3)
    flags = ["transA", "transB", "transBatchA", "transBatchB"]
    g.agrees(
        *(g.own("FusedMatMul", left, right, **{flag: 1}) for flag in flags),
        g.own("FusedMatMul", left, right, alpha=0.3, **dict.fromkeys(flags, 1)),
        g.own("FusedMatMul", g.input(3), right, transA=1),
        g.own("TransposeMatMul", left, right, transB=1, alpha=0.3),
    )


def test_fused_matmul_of_unknown_rank():
    g = MicrosoftGraph()
    y = g.own("FusedMatMul", g.input(2, 3, 4), g.random(3, 5), transA=1)
    g.inputs[0].type.tensor_type.ClearField("shape")
    g.agrees(y)


@pytest.mark.parametrize(("opset", "dtype"), [(7, "f4"), (12, "f4"), (21, "f4"), (12, "f2")])
def test_gelus(opset, dtype):
    g = MicrosoftGraph(opset)
    x, bias = g.feed((3 * g.random(4, 33)).astype(dtype)), g.random(33).astype(dtype)
    g.agrees(
        g.own("Gelu", x),
        g.own("BiasGelu", x, bias),
        g.own("FastGelu", x, bias),
        g.own("QuickGelu", x),
        g.own("QuickGelu", x, alpha=1.0),
    )


@pytest.mark.parametrize(("opset", "dtype"), [(7, "f4"), (16, "f2"), (21, "f4")])
def test_layer_normalisations(opset, dtype):
    g = MicrosoftGraph(opset)
    # The squares of these overflow float16.
    x, skip = (g.feed((300 * g.random(n, 3, 8)).astype(dtype), dynamic=[1]) for n in (2, 1))
    gain, offset, bias = (g.random(8).astype(dtype) for _ in range(3))
    skipped = g.owns("SkipLayerNormalization", 4, x, skip, gain, offset, bias, epsilon=9e3)
    simplified = g.owns("SkipSimplifiedLayerNormalization", 4, x, skip, gain, bias)
    g.agrees(
        *g.ops("LayerNormalization", 3, x, gain, offset, epsilon=9e3),
        g.op("LayerNormalization", x, g.random(3, 8).astype(dtype), axis=1),
        *g.ops("SimplifiedLayerNormalization", 2, x, gain),
        *skipped[::3],
        *simplified[::3],
    )


@OPSETS
def test_embedding(opset):
    g = MicrosoftGraph(opset)
    ids, segments, positions = (
        g.feed(g.rng.integers(0, count, (2, 5), np.int32), dynamic=[0, 1]) for count in (9, 2, 7)
    )
    mask = g.feed(np.int32([[1, 1, 1, 0, 0], [1] * 5]), dynamic=[0, 1])
    tables, norm = (g.random(9, 8), g.random(7, 8)), (g.random(8), g.random(8))
    g.agrees(
        *g.owns("EmbedLayerNormalization", 3, ids, segments, *tables, g.random(2, 8), *norm, mask),
        *g.owns("EmbedLayerNormalization", 2, ids, "", *tables, "", *norm, "", positions),
    )


MASKS = {
    "none": None,
    "ends": [3, 5],
    "spans": [4, 5, 1, 2],
    "keys": [[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]],
    "pairs": np.random.default_rng(0).integers(0, 2, (2, 5, 5)) | np.eye(5, dtype=int),
}


def mask_input(g, form):
    mask = MASKS[form]
    return "" if mask is None else g.feed(np.int32(mask), dynamic=range(3))


@pytest.mark.parametrize(
    ("form", "opset"), [*((form, 17) for form in MASKS), ("spans", 7), ("pairs", 10)]
)
def test_attention(form, opset):
    g = MicrosoftGraph(opset)
    x, mask = g.input(2, 5, 6, dynamic=[0, 1]), mask_input(g, form)
    uneven = g.weight(6, 20), g.random(20), mask, "", g.random(1, 2, 5, 5)
    options = {"qkv_hidden_sizes": [8, 8, 4], "scale": 0.2, "mask_filter_value": -2.0}
    even = g.weight(6, 24), g.random(24), mask
    g.agrees(
        g.own("Attention", x, *even, num_heads=4),
        g.own("Attention", x, *uneven, num_heads=2, **options),
        g.own("Attention", x, *even, num_heads=4, unidirectional=1, mask_filter_value=-2.0),
    )


def test_a_mask_for_the_longest_sequence_is_cropped():
    """ONNX Runtime has this form on GPUs only."""
    g = MicrosoftGraph()
    inputs = g.input(2, 5, 6), g.weight(6, 24), g.random(24)
    expected = g.by_onnxruntime(g.own("Attention", *inputs, np.int32(MASKS["pairs"]), num_heads=2))
    longest = np.pad(np.int32(MASKS["pairs"]), [(0, 0), (0, 2), (0, 2)])[:, None]
    g.agrees(g.own("Attention", *inputs, longest, num_heads=2), expected=expected)


@pytest.mark.parametrize(
    ("form", "opset", "dtype"),
    [("none", 7, "f4"), ("ends", 17, "f4"), ("keys", 17, "f2"), ("pairs", 23, "f4")],
)
def test_multi_head_attention(form, opset, dtype):
    g = MicrosoftGraph(opset)
    length, mask = 5 if form == "pairs" else 3, mask_input(g, form)
    query, key, value, keys, values = (
        g.feed(g.random(*shape).astype(dtype), dynamic=range(3))
        for shape in [(2, length, 8), (2, 5, 8), (2, 5, 8), (2, 2, 5, 4), (2, 2, 5, 4)]
    )
    bias, scores = g.random(24).astype(dtype), g.random(2, 1, length, 5).astype(dtype)
    options = {"num_heads": 2, "mask_filter_value": -3e38}
    g.agrees(
        g.own("MultiHeadAttention", query, key, value, bias, mask, scores, **options),
        g.own("MultiHeadAttention", query, keys, values, bias, mask, **options),
        g.own("MultiHeadAttention", key, key, value, unidirectional=1, **options),
    )


def test_packed_attention_inputs():
    """ONNX Runtime has these forms on GPUs only."""
    g = MicrosoftGraph()
    packed, bias = g.random(2, 5, 2, 3, 4), g.random(24)
    parts = [g.feed(packed[:, :, :, index].reshape(2, 5, 8)) for index in range(3)]
    expected = g.by_onnxruntime(g.own("MultiHeadAttention", *parts, bias, num_heads=2))
    g.agrees(
        g.own("MultiHeadAttention", g.feed(packed), "", "", bias, num_heads=2),
        g.own("MultiHeadAttention", parts[0], packed[:, :, :, 1:], "", bias, num_heads=2),
        expected=expected * 2,
    )

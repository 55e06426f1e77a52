"""Host operators against ONNX Runtime, or where it has none or is wrong, against known values."""

import math

import ml_dtypes
import numpy as np
from onnx import TensorProto as T

from convolt.testing import floats, ints
from tests.support.nodes import Node, assert_same, each, normal, whole, words

I32, U8, F64 = np.int32, np.uint8, np.float64
IMAGE, BYTES = normal(2, 4, 7, 9), whole(0, 256, 1, 4, 6, 7, dtype=U8)
BOXES = floats(2.5, 3, 20, 11.5, 6, 2, 13, 9, -9, -5, 3, 30, 4, 4, 4, 4).reshape(4, 4)
PER_CHANNEL = (*normal(3, 4), floats(0.5, 1, 2, 3))
SCALE, ZERO = np.float32(1 / 64), U8(121)
WINDOW = {"kernel_shape": (3, 2), "strides": (2, 1), "pads": (1, 0, 2, 1), "dilations": (1, 2)}


def recurrent(name, gates, *more, directions=1, outputs=2, **options):
    weights = (normal(directions, gates * 5, size) / 3 for size in (3, 5))
    bias, lengths, state = normal(directions, gates * 10), I32([6, 0, 4]), normal(directions, 3, 5)
    inputs = (normal(6, 3, 3), *weights, bias, lengths, state, *more)
    return Node(name, *inputs, outputs=outputs, hidden_size=5, **options)


@each(
    Node("Div", ints(7, -7, 7, 2**62 + 3), ints(2, 2, -2, 1)),
    Node("Mod", ints(7, -7, 7, -7), ints(2, 2, -2, -2)),
    Node("Pow", I32([3, -3, -1, 2]), ints(17, 5, -3, -1)),
    Node("Max", np.uint64([2**64 - 1, 3]), np.uint64([[2**64 - 2], [5]]), np.uint64(4)),
    Node("Clip-10", IMAGE, min=0.0),
    Node("Where", whole(0, 2, 2, 1, dtype=bool), words("a", "b"), words("c")),
    Node("Equal", words("a", "b"), words("a")),
    Node("Shrink", whole(-9, 9, 20, dtype=I32), bias=2.0, lambd=3.0),
    *(Node(name, IMAGE * 4) for name in ("Erf", "Gelu", "Mish", "Selu", "Celu", "HardSwish")),
    Node("Cast", floats(1.5, -np.inf, np.nan, 1e-9), to=T.STRING),
    Node("Cast", words("9007199254740993", "-4"), to=T.INT64),
    Node("Cast", words("1e-5", "+INF", "nan"), to=T.FLOAT),
    Node("Slice-9", whole(0, 9, 4, 5), starts=[1], ends=[-1], axes=[1]),
    Node("Slice", words(*"abcde"), ints(-20), ints(-(2**63)), ints(0), ints(-1)),
    Node("Split", whole(0, 9, 7, 2), outputs=3, num_outputs=3),
    Node("Pad", IMAGE, ints(0, 0, -2, 3, 0, 0, 2, -1), mode="reflect"),
    Node("Pad", whole(0, 9, 3, 4), ints(2, -1), ints(7), I32([1])),
    Node("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    Node("SpaceToDepth", normal(1, 3, 4, 6), blocksize=2),
    Node("Trilu", normal(2, 4, 5), ints(-1), upper=0),
    Node("ReverseSequence", normal(3, 4, 2), ints(4, 0, 2), batch_axis=0, time_axis=1),
    Node("CenterCropPad", IMAGE, ints(4, 12), axes=[2, -1]),
    Node("Range", np.float32(1), np.float32(0.3), np.float32(-0.1)),
    Node("Range", np.int64(2**60), np.int64(2**60 + 7), np.int64(3)),
    Node("OneHot", ints(0, 9, -1), ints(5), floats(2, 3), axis=0),
    Node("AffineGrid", normal(2, 3, 4), ints(2, 1, 1, 3, 4), align_corners=1),
    Node("GatherElements", IMAGE, whole(-7, 7, 1, 3, 12, 9), axis=2),
    Node("GatherND", words(*"abcdef").reshape(2, 3), ints(-1, 0).reshape(2, 1), batch_dims=1),
    Node("Scatter-9", normal(3, 4), ints(2, 0, 1).reshape(1, 3), normal(1, 3)),
    *(
        Node("ScatterElements", normal(3, 4), whole(-4, 4, 2, 9), normal(2, 9), axis=1, reduction=r)
        for r in ("add", "mul", "max", "min")
    ),
    Node("TopK-9", normal(3, 5), k=2, outputs=2),
    Node("TopK", normal(3, 0), ints(0), outputs=2),
    Node("TopK", whole(0, 5, 60, 2), np.array([7]), outputs=2, axis=0),
    Node("TopK", whole(0, 5, 2, 60), ints(7), outputs=2, largest=0),
    Node("Unique", whole(0, 2, 2, 9), outputs=4, axis=1, sorted=0),
    Node("Unique", words(*"banana"), outputs=4),
    Node("NonZero", whole(0, 2, 3, 4)),
    Node("Compress", normal(3, 4), np.array([False, True, True]), axis=1),
    Node("ArgMin", whole(0, 3, 4, 6, dtype=I32), axis=1, select_last_index=1),
    Node("ReduceMean-13", I32([[-7, 2], [7, 2]]), axes=[1]),
    Node("ReduceMax", normal(2, 0), ints(1)),
    Node("ReduceLogSumExp", normal(3, 4, dtype=F64) * 900, ints(-1), keepdims=0),
    Node("GlobalLpPool", IMAGE, p=3),
    Node("CumSum", whole(-9, 9, 3, 4), ints(1), exclusive=1, reverse=1),
    Node(
        "Gemm", *(normal(*shape, dtype=F64) for shape in ((4, 3), (4, 5), (5,))), transA=1, beta=2.0
    ),
    Node("Einsum", normal(2, 1, 3, 4), normal(1, 5, 4, 2), equation="...ij, ...jk"),
    Node("Det", normal(2, 3, 3)),
    Node("BatchNormalization-9", IMAGE, *PER_CHANNEL),
    Node("BatchNormalization-7", normal(3, 2, 2), *normal(4, 2, 2) ** 2, spatial=0),
    Node("BatchNormalization-9", IMAGE, *PER_CHANNEL, outputs=5),
    Node("BatchNormalization", IMAGE, *PER_CHANNEL, outputs=3, training_mode=1, momentum=0.7),
    Node("BatchNormalization", normal(5), *normal(4, 1) ** 2),
    Node("InstanceNormalization", IMAGE, *PER_CHANNEL[:2]),
    Node("GroupNormalization", IMAGE, *PER_CHANNEL[:2], num_groups=2),
    Node("LayerNormalization", IMAGE, normal(7, 9), outputs=3, axis=2),
    Node("MeanVarianceNormalization", IMAGE),
    Node("LRN", IMAGE, size=3, alpha=0.5),
    *(
        Node(f"{name}-{v}", IMAGE)
        for name in ("Softmax", "LogSoftmax", "Hardmax")
        for v in (11, 13)
    ),
    Node("Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, **WINDOW),
    Node("Conv", normal(1, 2, 3, 4, 3, 4), normal(3, 2, 2, 2, 1, 3)),
    Node("ConvTranspose", IMAGE, normal(4, 3, 3, 2), group=2, output_padding=(1, 0), **WINDOW),
    Node("Col2Im", normal(2, 12, 16), ints(5, 6), ints(2, 3)),
    Node(
        "DeformConv",
        IMAGE,
        normal(2, 4, 2, 2),
        normal(2, 16, 6, 8) * 3,
        None,
        normal(2, 8, 6, 8),
        offset_group=2,
    ),
    Node("MaxPool", IMAGE, outputs=2, ceil_mode=1, **WINDOW),
    Node("MaxPool", normal(2, 2, 5, 6, dtype=F64), outputs=2, storage_order=1, **WINDOW),
    Node("AveragePool", IMAGE, ceil_mode=1, count_include_pad=1, **WINDOW),
    Node("LpPool", IMAGE, p=3, **WINDOW),
    Node(
        "MaxUnpool",
        normal(1, 1, 2, 2),
        ints(0, 3, 11, 18).reshape(1, 1, 2, 2),
        ints(1, 1, 5, 5),
        kernel_shape=(2, 2),
        strides=(2, 2),
    ),
    Node("Upsample-7", IMAGE, scales=(1.0, 1.0, 2.0, 1.5), mode="linear"),
    Node("Resize-10", BYTES, floats(1, 1, 0.6, 2)),
    Node("Resize", BYTES, None, floats(1, 1, 2, 2), mode="linear"),
    Node(
        "Resize", IMAGE, None, None, ints(2, 4, 3, 11), mode="cubic", antialias=1, exclude_outside=1
    ),
    Node(
        "Resize",
        IMAGE,
        floats(0, 0, -0.3, 0.2, 1, 1, 0.8, 1.4),
        None,
        ints(2, 4, 5, 5),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    ),
    *(
        Node(
            "GridSample",
            IMAGE,
            normal(2, 3, 5, 2),
            mode=mode,
            padding_mode=padding,
            align_corners=aligned,
        )
        for mode, padding, aligned in [
            ("linear", "zeros", 0),
            ("cubic", "reflection", 0),
            ("nearest", "reflection", 1),
            ("cubic", "border", 1),
        ]
    ),
    Node("GridSample", normal(1, 2, 3, 4, 5), normal(1, 2, 3, 2, 3)),
    *(
        Node(
            f"RoiAlign-{v}",
            IMAGE,
            BOXES,
            ints(1, 0, 0, 1),
            output_height=2,
            output_width=3,
            spatial_scale=0.5,
            mode=mode,
            sampling_ratio=ratio,
        )
        for v, mode, ratio in [(10, "avg", 2), (16, "avg", 0), (16, "max", 0)]
    ),
    Node(
        "MaxRoiPool",
        IMAGE,
        np.insert(BOXES, 0, [1, 0, 0, 1], 1),
        pooled_shape=(2, 3),
        spatial_scale=0.5,
    ),
    recurrent("RNN", 1, activations=["LeakyRelu"], activation_alpha=[0.3]),
    recurrent("GRU", 3, direction="reverse", clip=0.5),
    recurrent("GRU", 3, linear_before_reset=1),
    recurrent(
        "LSTM",
        4,
        normal(2, 3, 5),
        normal(2, 15),
        directions=2,
        outputs=3,
        direction="bidirectional",
    ),
    recurrent(
        "LSTM",
        4,
        input_forget=1,
        activations=["HardSigmoid", "Elu", "Softsign"],
        activation_alpha=[0.3, 0.7],
        activation_beta=[0.4],
    ),
    Node("QuantizeLinear", floats(np.inf, -3e38, 0.5, 1.5), np.float32(1), np.int8(3)),
    Node(
        "QuantizeLinear",
        normal(2, 5),
        normal(2, 3) ** 2 / 9,
        whole(0, 9, 2, 3, dtype=U8),
        block_size=2,
    ),
    Node("DequantizeLinear", BYTES, PER_CHANNEL[3], U8([1, 2, 3, 4])),
    Node("DynamicQuantizeLinear", IMAGE, outputs=3),
    Node("ConvInteger", BYTES, whole(0, 256, 2, 4, 3, 2, dtype=U8), ZERO, ZERO, **WINDOW),
    Node("MatMulInteger", BYTES, whole(0, 256, 7, 3, dtype=U8), ZERO, U8([1, 2, 3])),
    Node(
        "QLinearMatMul",
        BYTES,
        SCALE,
        ZERO,
        whole(0, 256, 7, 3, dtype=U8),
        SCALE,
        ZERO,
        SCALE * 8,
        ZERO,
    ),
    Node(
        "QLinearConv",
        BYTES,
        SCALE,
        ZERO,
        whole(0, 256, 2, 4, 1, 1, dtype=U8),
        SCALE,
        ZERO,
        SCALE * 8,
        ZERO,
        I32([900, -70]),
    ),
    Node("SplitToSequence", normal(2, 7), np.int64(3), axis=1),
    Node("SplitToSequence", normal(2, 3), keepdims=0),
    Node("DFT-17", normal(2, 6, 2), np.int64(8), inverse=1),
    Node("DFT-20", normal(2, 3, 7, 1), onesided=1),
    Node("STFT", normal(2, 20, 1), np.int64(3), normal(6)),
)
def test_against_onnxruntime(node):
    node.check()


def _standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


_GROUPS = _standardised(IMAGE.reshape(2, 2, -1)) * floats(2, 3)[:, None] + floats(0, 1)[:, None]
_FAR = np.linspace(-7, 7, 2001)
_FLOAT8, _INT4 = ml_dtypes.float8_e4m3fn, ml_dtypes.int4


@each(
    (Node("Pow", ints(3, -3), floats(39)), ints(3**39, -(3**39))),
    (Node("Div", np.uint64([2**64 - 1]), np.uint64(3)), np.uint64([(2**64 - 1) // 3])),
    (Node("ReduceSum", ints(2**62, 1, 2), keepdims=0), np.int64(2**62 + 3)),
    (Node("Gemm", ints(2**60 + 1)[None], ints(1)[None], alpha=2.0), ints(2**61 + 2)[None]),
    (
        Node(
            "ScatterND-29",
            ints(2**62, -4),
            ints(0, 0, 1)[:, None],
            ints(2**62, 2**62 + 3, 1),
            reduction="mean",
        ),
        ints(2**62 + 1, -2),
    ),
    (
        Node("MaxPool", floats(1, np.nan, 3, 2)[None, None], kernel_shape=[2]),
        floats(np.nan, np.nan, 3)[None, None],
    ),
    (
        Node(
            "Resize",
            floats(1, np.inf, 3),
            None,
            None,
            ints(5),
            mode="linear",
            coordinate_transformation_mode="align_corners",
        ),
        floats(1, np.inf, np.inf, np.inf, 3),
    ),
    (
        Node("GroupNormalization-18", IMAGE, floats(2, 3), floats(0, 1), num_groups=2),
        _GROUPS.reshape(IMAGE.shape),
    ),
    (Node("MeanVarianceNormalization", floats(29_999, 30_001), axes=[0]), floats(-1, 1)),
    (Node("Cast", floats(1e9, -np.inf, 17), to=T.FLOAT8E4M3FN), np.array([448, -448, 16], _FLOAT8)),
    (
        Node("QuantizeLinear", floats(99, -99, 2.5), np.float32(1), output_dtype=T.INT4),
        np.array([7, -8, 2], _INT4),
    ),
    (Node("Add", *np.array([[256], [1]], ml_dtypes.bfloat16)), np.array([256], ml_dtypes.bfloat16)),
    (Node("CenterCropPad", ints(1, 2, 3, 4), I32([1])), ints(2)),
    (Node("Pad", words("a"), ints(1, 0)), words("", "a")),
    names="node, expected",
)
def test_against_known_values(node, expected):
    node.check([np.asarray(expected)])


def test_erf_has_double_precision():
    assert_same(Node("Erf", _FAR).on_host(), [np.array(list(map(math.erf, _FAR)))], 1e-15)


def test_old_group_normalization_has_a_kernel():
    node = Node("GroupNormalization-18", IMAGE, floats(2, 3), floats(0, 1), num_groups=2)
    assert all(step.native for step in node.session().trace(node.feeds).steps)


@each(
    (Node("RandomNormal", shape=[20_000], mean=3.0, scale=2.0, seed=1.0), 3, 2),
    (Node("RandomUniformLike", normal(20_000), low=1.0, high=13.0, seed=1.0), 7, 12**0.5),
    (Node("Bernoulli", np.full(20_000, 0.1), seed=1.0), 0.1, 0.3),
    (
        Node("Multinomial", floats(0, -np.inf, math.log(9))[None], sample_size=20_000, seed=1.0),
        1.8,
        0.6,
    ),
    (Node("Dropout", np.ones(20_000), np.float32(0.2), np.True_, seed=1), 1, 0.5),
    names="node, mean, deviation",
)
def test_random_draws(node, mean, deviation):
    session = node.session()
    (first,), (second,) = session.run(None, node.feeds), session.run(None, node.feeds)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], rtol=0.05)
    assert (first != second).any()
    assert_same(node.in_session(), [first])

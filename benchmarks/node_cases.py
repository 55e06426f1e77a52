"""One node for each standard operator that vision models use, at any size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.graph.program import Program, floats, ints

SIZES = {"small": (8, 8), "large": (64, 112)}
"""The channels and the side of the image from which a case derives its shapes."""


class Case(Program):
    """A model of one node. Its data is fed; weights and what describes the node are constant."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__(opset=21)
        self.c, self.side, self.pixels = channels, side, side * side
        self.shape = (1, channels, side, side)

    def image(self) -> str:
        return self.input(*self.shape)

    def table(self) -> str:
        """A row per anchor, as a detector's head gives."""
        return self.input(self.pixels, self.c)

    def uniform(self, low: float, high: float, *shape: int) -> str:
        return self.feed(self.rng.uniform(low, high, shape or self.shape).astype(np.float32))

    def whole(self, low: int, high: int, *shape: int, dtype: Any = np.int64) -> str:
        return self.feed(self.rng.integers(low, high, shape or self.shape).astype(dtype))

    def mask(self, *shape: int, share: float = 0.5) -> str:
        return self.feed(self.rng.random(shape or self.shape) < share)

    def distinct(self, count: int) -> NDArray[np.int64]:
        return self.rng.permutation(self.pixels)[:count]

    def boxes(self, count: int) -> NDArray[np.float32]:
        corners = self.rng.uniform(0, 0.7 * self.side, (count, 2))
        sides = self.rng.uniform(0.05 * self.side, 0.3 * self.side, (count, 2))
        return np.concatenate([corners, corners + sides], 1).astype(np.float32)

    def per_channel(self, count: int) -> list[NDArray[np.float32]]:
        return [self.rng.uniform(0.5, 2, self.c).astype(np.float32) for _ in range(count)]


Inputs = Callable[[Case], list[Any]]
CASES: dict[str, Callable[[Case], list[str]]] = {}
"""By label: the operator, and after a comma what sets the case apart."""


def case(label: str, inputs: Inputs, outputs: int = 1, **attributes: Any) -> None:
    """An attribute that depends on the size is a function of the case."""

    def build(g: Case) -> list[str]:
        given = {name: value(g) if callable(value) else value for name, value in attributes.items()}
        return g.ops(label.partition(",")[0], outputs, *inputs(g), **given)

    CASES[label] = build


def cases(op_types: str, inputs: Inputs, variant: str = "", **attributes: Any) -> None:
    for op_type in op_types.split():
        case(f"{op_type}, {variant}" if variant else op_type, inputs, **attributes)


def _image(g: Case) -> list[Any]:
    return [g.image()]


def _images(g: Case) -> list[Any]:
    return [g.image(), g.image()]


_SCALE, _ZERO, _SIGNED_ZERO = np.array(0.05, np.float32), np.array(128, np.uint8), np.int8(0)
_BYTES = _SCALE, _ZERO
_WINDOW = {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1)}


def _bytes(g: Case, *shape: int) -> str:
    return g.whole(0, 256, *shape, dtype=np.uint8)


def _signed_bytes(g: Case, *shape: int) -> NDArray[np.int8]:
    return g.rng.integers(-8, 8, shape).astype(np.int8)


# Element-wise
cases("Abs Neg Floor Ceil Round Sign Exp Erf Tanh Sigmoid Relu LeakyRelu Elu Selu Celu", _image)
cases("Gelu Mish Softplus Softsign HardSigmoid HardSwish ThresholdedRelu IsNaN IsInf", _image)
cases("Sin Cos Tan Atan Identity Dropout", _image)
cases("Log Sqrt Reciprocal", lambda g: [g.uniform(0.1, 4)])
cases("Asin Acos", lambda g: [g.uniform(-1, 1)])
cases("Add Sub Mul Div Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual", _images)
cases("Add Mul PRelu", lambda g: [g.image(), g.random(g.c, 1, 1)], "per channel")
cases("Sub Mul", lambda g: [g.input(g.c * g.pixels // 4, 4), g.random(4)], "rows of 4")
cases("Add Mul Div Mod", lambda g: [g.whole(0, 9999), ints(80)], "int64 by a constant")
cases("Div Mod", lambda g: [g.whole(0, 9999), g.whole(1, 99)], "int64")
case("Mod, floats", lambda g: [g.image(), floats(0.3)], fmod=1)
case("Pow", lambda g: [g.uniform(0.1, 4), g.image()])
case("Pow, square", lambda g: [g.image(), floats(2)])
case("Pow, constant exponent", lambda g: [g.uniform(0.1, 4), floats(2.2)])
case("Pow, constant base", lambda g: [floats(2), g.image()])
cases("And Or Xor", lambda g: [g.mask(), g.mask()])
case("Not", lambda g: [g.mask()])
case("BitwiseAnd", lambda g: [g.whole(0, 99), g.whole(0, 99)])
case("Where", lambda g: [g.mask(), *_images(g)])
case("Clip", lambda g: [g.image(), np.array(0, np.float32), np.array(6, np.float32)])
case("Cast, bytes to floats", lambda g: [_bytes(g)], to=1)
case("Cast, floats to int64", _image, to=7)
case("Cast, floats to halves", _image, to=10)

# Layers
case("Conv", lambda g: [g.image(), g.weight(g.c, g.c, 3, 3)], pads=(1,) * 4)
case("Conv, pointwise", lambda g: [g.image(), g.weight(g.c, g.c, 1, 1)])
case("Conv, depthwise", lambda g: [g.image(), g.weight(g.c, 1, 3, 3)], group=lambda g: g.c)
case("ConvTranspose", lambda g: [g.image(), g.weight(g.c, g.c, 2, 2)], strides=(2, 2))
case(
    "DeformConv",
    lambda g: [g.image(), g.weight(g.c, g.c, 3, 3), g.input(1, 18, g.side, g.side)],
    pads=(1,) * 4,
)
cases("Gemm MatMul", lambda g: [g.table(), g.weight(g.c, g.c)])
case("MatMul, stacks", _images)
case("Einsum, masks", lambda g: [g.input(1, 100, g.c), g.image()], equation="bqc,bchw->bqhw")
case("Einsum, attention", _images, equation="bhid,bhjd->bhij")
case("Einsum, dot products", _images, equation="bchw,bchw->bhw")
for _kind, _gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    case(
        _kind,
        lambda g, gates=_gates: [
            g.input(g.side, 1, g.c),
            *(g.weight(1, gates * g.c, g.c) for _ in range(2)),
        ],
        hidden_size=lambda g: g.c,
    )
cases("MaxPool AveragePool LpPool", _image, **_WINDOW)
case("MaxPool, with indices", _image, 2, **_WINDOW)
case(
    "MaxUnpool",
    lambda g: [g.image(), g.feed(4 * np.arange(g.c * g.pixels).reshape(g.shape))],
    kernel_shape=(2, 2),
    strides=(2, 2),
)
cases("GlobalAveragePool GlobalMaxPool GlobalLpPool", _image)
case("BatchNormalization", lambda g: [g.image(), *g.per_channel(4)])
case("InstanceNormalization", lambda g: [g.image(), *g.per_channel(2)])
case("GroupNormalization", lambda g: [g.image(), *g.per_channel(2)], num_groups=4)
case("LayerNormalization", lambda g: [g.table(), *g.per_channel(2)])
case("LRN", _image, size=5)
case("MeanVarianceNormalization", _image)
cases("Softmax LogSoftmax Hardmax LpNormalization", lambda g: [g.table()])
cases("Softmax ArgMax", _image, "channels", axis=1)
cases("ArgMax ArgMin", lambda g: [g.table()], axis=1)
cases(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare "
    "ReduceLogSumExp",
    lambda g: [g.table(), ints(1)],
)
cases("ReduceSum ReduceMax", lambda g: [g.image(), ints(1)], "channels")
cases("ReduceSum ReduceMax", lambda g: [g.input(g.c * g.pixels // 4, 4), ints(1)], "rows of 4")
case("ReduceMax, everything", _image)
case("CumSum", lambda g: [g.image(), np.array(3)])
case("CumSum, rows", lambda g: [g.image(), np.array(2)])

# Quantised
case("QuantizeLinear", lambda g: [g.image(), *_BYTES])
case("DequantizeLinear", lambda g: [_bytes(g), *_BYTES])
case("DynamicQuantizeLinear", _image, 3)
case("ConvInteger", lambda g: [_bytes(g), _signed_bytes(g, g.c, g.c, 3, 3), _ZERO])
case("MatMulInteger", lambda g: [_bytes(g, g.pixels, g.c), _signed_bytes(g, g.c, g.c), _ZERO])
_UNIT = np.array(1 / 64, np.float32), np.array(_SIGNED_ZERO)
case(
    "QLinearConv", lambda g: [_bytes(g), *_BYTES, _signed_bytes(g, g.c, g.c, 3, 3), *_UNIT, *_BYTES]
)
case(
    "QLinearMatMul",
    lambda g: [_bytes(g, g.pixels, g.c), *_BYTES, _signed_bytes(g, g.c, g.c), *_UNIT, *_BYTES],
)

# Movement
case("Reshape", lambda g: [g.image(), ints(g.c, -1)])
case("Flatten", _image)
cases("Squeeze Unsqueeze", lambda g: [g.image(), ints(0)])
case("Transpose", _image, perm=(0, 2, 3, 1))
case("Concat", _images, axis=1)
case("Concat, columns", lambda g: [g.input(g.c * g.pixels // 4, 1) for _ in range(4)], axis=1)
case("Split", _image, 2, axis=1, num_outputs=2)
case("Slice", lambda g: [g.image(), ints(1, 1), ints(-1, -1), ints(2, 3)])
case("Slice, strided", lambda g: [g.image(), ints(0, 0), ints(999, 999), ints(2, 3), ints(2, 2)])
case("Expand", lambda g: [g.input(g.c, 1, 1), ints(*g.shape)])
case("Tile", lambda g: [g.image(), ints(1, 1, 2, 2)])
for _mode in ("constant", "reflect", "edge"):
    case(f"Pad, {_mode}", lambda g: [g.image(), ints(0, 0, 1, 1, 0, 0, 1, 1)], mode=_mode)
cases("DepthToSpace SpaceToDepth", _image, blocksize=2)
case("CenterCropPad", lambda g: [g.image(), ints(g.side - 2, g.side - 2)], axes=(2, 3))
case("Col2Im", lambda g: [g.input(1, g.c, g.pixels), ints(g.side + 1, g.side + 1), ints(2, 2)])
case("Trilu", _image)
for _mode in ("nearest", "linear", "cubic"):
    case(f"Resize, {_mode}", lambda g: [g.image(), "", floats(1, 1, 2, 2)], mode=_mode)
cases("Shape Size", _image)
case("ConstantOfShape", lambda g: [g.feed(ints(*g.shape))])
case("Range", lambda g: [np.array(0), g.feed(np.array(g.pixels)), np.array(1)])
case("OneHot", lambda g: [g.whole(0, g.c, g.pixels), np.array(g.c), floats(0, 1)])

# Indices and boxes
case("Gather", lambda g: [g.table(), g.whole(0, g.pixels, g.pixels)])
case("Gather, columns", lambda g: [g.table(), g.whole(0, g.c, g.c)], axis=1)
case("Gather, one column", lambda g: [g.table(), np.array(1)], axis=1)
case("GatherElements", lambda g: [g.table(), g.whole(0, g.c, g.pixels, g.c)], axis=1)
case("GatherND", lambda g: [g.input(g.side, g.side, g.c), g.whole(0, g.side, g.pixels, 2)])
case("GatherND, elements", lambda g: [g.table(), g.whole(0, g.c, g.c * g.pixels, 2)])
for _reduction in ("none", "add"):
    case(
        f"ScatterElements, {_reduction}",
        lambda g: [g.table(), g.feed(g.random(g.pixels, g.c).argsort(1)), g.table()],
        axis=1,
        reduction=_reduction,
    )
    case(
        f"ScatterND, {_reduction}",
        lambda g: [g.table(), g.feed(g.distinct(g.side * 4)[:, None]), g.input(g.side * 4, g.c)],
        reduction=_reduction,
    )
case("TopK", lambda g: [g.input(1, g.c * g.pixels), ints(min(300, g.pixels))], 2)
case("TopK, a sort", lambda g: [g.input(g.pixels), ints(g.pixels)], 2)
case("TopK, best of each row", lambda g: [g.table(), ints(1)], 2)
case("TopK, 5 of each row", lambda g: [g.table(), ints(5)], 2)
case("NonZero", lambda g: [g.mask()])
case("NonZero, few", lambda g: [g.mask(g.pixels, g.c, share=0.01)])
case("NonZero, a vector", lambda g: [g.mask(g.c * g.pixels)])
case("Compress", lambda g: [g.table(), g.mask(g.pixels)], axis=0)
case("Compress, elements", lambda g: [g.image(), g.mask(g.c * g.pixels)])
case("Unique", lambda g: [g.whole(0, 80, g.pixels)], 4)
case(
    "NonMaxSuppression",
    lambda g: [
        g.feed(g.boxes(g.pixels // 4)[None]),
        g.uniform(0, 1, 1, g.c // 8, g.pixels // 4),
        ints(100),
        floats(0.5),
        floats(0.25),
    ],
)
case(
    "RoiAlign",
    lambda g: [g.image(), g.feed(g.boxes(g.side)), g.whole(0, 1, g.side)],
    output_height=7,
    output_width=7,
    sampling_ratio=2,
)
case(
    "MaxRoiPool",
    lambda g: [g.image(), g.feed(np.pad(g.boxes(g.side), ((0, 0), (1, 0))))],
    pooled_shape=(7, 7),
)
for _mode in ("linear", "nearest", "cubic"):
    case(
        f"GridSample, {_mode}",
        lambda g: [g.image(), g.uniform(-1, 1, 1, g.side, g.side, 2)],
        mode=_mode,
    )
case("AffineGrid", lambda g: [g.input(1, 2, 3), ints(*g.shape)])

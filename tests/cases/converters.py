"""What converters write."""

import numpy as np
from onnx import TensorProto as T
from onnx import helper

from convolt.testing import floats, ints
from tests.cases.building import (
    F32,
    case,
    free,
    real,
    sample_linear,
    scalar,
    several,
    softmax64,
    whole,
)
from tests.support.graphs import Case, Graph


@case
def one_hot_depth_scalar() -> Case:
    g = Graph(13)
    y = g.op("OneHot", g.feed(ints(0, 3, -1)), scalar(5, np.int64), floats(0, 1))
    return g.done(y, expected=[np.eye(5)[[0, 3, 4]]])


@case
def bounds_in_vectors() -> Case:
    """Clip's bounds, Pad's value and Trilu's offset, each of shape [1]."""
    g = Graph(14)
    data = g.random(5, 6)
    x = g.feed(data)
    ys = (
        g.op("Clip", x, floats(-0.5), floats(0.5)),
        g.op("Pad", x, ints(1, 0, 0, 1), floats(7)),
        g.op("Trilu", x, ints(1)),
    )
    return g.done(
        *ys,
        expected=[
            data.clip(-0.5, 0.5),
            np.pad(data, ((1, 0), (0, 1)), constant_values=7),
            np.triu(data, 1),
        ],
    )


@case
def size_computed_in_floats() -> Case:
    """Keras and Paddle work out a Resize's sizes from Shape through float32, on NHWC."""
    g = Graph(13)
    data = g.random(1, 5, 7, 3)
    x = g.op("Transpose", free(g, data, 0, 1, 2), perm=(0, 3, 1, 2))
    shape = g.op("Shape", x)
    pixels = g.op(
        "Cast",
        g.op(
            "Floor", g.op("Mul", real(g, g.op("Slice", shape, ints(2), ints(4))), floats(1.5, 2.5))
        ),
        to=T.INT32,
    )
    sizes = g.op(
        "Concat", g.op("Slice", shape, ints(0), ints(2)), g.op("Cast", pixels, to=T.INT64), axis=0
    )
    y = g.op("Resize", x, floats(), floats(), sizes, mode="linear")
    exact = sample_linear(
        data.transpose(0, 3, 1, 2),
        (np.arange(7) + 0.5) * 5 / 7 - 0.5,
        (np.arange(17) + 0.5) * 7 / 17 - 0.5,
    )
    return g.done(y, expected=[exact])


@case
def dequantize_int4_blocks() -> Case:
    g = Graph(21)
    codes, scales, data = (
        g.rng.integers(-8, 8, (32, 5)),
        g.rng.uniform(0.01, 0.1, (2, 5)).astype(F32),
        g.random(3, 32),
    )
    w = g.op(
        "DequantizeLinear",
        codes.astype(helper.tensor_dtype_to_np_dtype(T.INT4)),
        scales,
        axis=0,
        block_size=16,
    )
    return g.done(
        g.op("MatMul", g.feed(data), w),
        expected=[data @ (codes * scales.repeat(16, 0).astype(float))],
    )


@case
def dynamic_quantize_of_no_rows() -> Case:
    """A dynamically quantised classifier behind a detector that found nothing."""
    g = Graph()
    q, scale, zero = several(g, 3, "DynamicQuantizeLinear", free(g, np.zeros((0, 24), F32), 0))
    y = g.op("Mul", real(g, g.op("MatMulInteger", q, whole(g, np.int8, 24, 5), zero)), scale)
    return g.done(y, expected=[np.zeros((0, 5))])


@case
def log_softmax_masked() -> Case:
    g = Graph()
    data = np.where(np.tri(19, dtype=bool), g.random(19, 19) * 5, -np.inf).astype(F32)
    with np.errstate(divide="ignore"):
        return g.done(
            g.op("LogSoftmax", g.feed(data)), expected=[np.log(softmax64(data.astype(float)))]
        )


@case
def integer_reductions_and_powers() -> Case:
    """The mean of integers truncates; sums of int32 and powers of int64 stay exact."""
    g = Graph(13)
    mean = g.op("ReduceMean", g.feed(np.array([[-7, 2], [7, 2]], np.int32)), axes=(1,), keepdims=0)
    power = g.op("Sub", g.op("Pow", g.feed(ints(3, -3)), ints(17)), ints(3**17, -(3**17)))
    return g.done(real(g, mean), real(g, power), expected=[ints(-2, 4), ints(0, 0)])

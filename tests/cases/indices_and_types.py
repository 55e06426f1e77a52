"""Indices, integers and float16."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto as T

from convolt.testing import floats, ints
from tests.cases.building import (
    I64,
    case,
    conv64,
    free,
    inside_if,
    real,
    sample_linear,
    scalar,
    several,
    whole,
    windows,
)
from tests.support.graphs import Case, Graph


@case
def slice_backwards() -> Case:
    """Sentinels and steps going backwards, on channels and on pixels of a convolution's result."""
    g = Graph()
    data, w = g.random(1, 24, 9, 11), g.weight(24, 24, 1, 1)
    x, exact = g.op("Conv", free(g, data, 2, 3), w), conv64(data, w)
    picks = [(-1, I64.min, 1, -1), (I64.max, 0, 3, -3), (7, -100, -2, -2), (0, 5, 3, -1)]
    ys = [g.op("Slice", x, *(ints(n) for n in pick)) for pick in picks]
    return g.done(
        *ys, expected=[exact[:, ::-1], exact[..., :0:-3], exact[:, :, 7::-2], exact[..., :0]]
    )


@case
def slice_backwards_from_before_the_start() -> Case:
    """The spec clamps the start to 0, where Python gives nothing. Once fed, once constant."""
    g = Graph()
    data, pick = g.random(9), (ints(-20), ints(I64.min), ints(0), ints(-1))
    return g.done(
        g.op("Slice", g.feed(data), *pick), g.op("Slice", data, *pick), expected=[data[:1]] * 2
    )


@case
def pad_crop_and_reflect() -> Case:
    g = Graph()
    data = g.random(1, 3, 9, 11)
    y = g.op("Pad", g.feed(data), ints(0, 0, -2, 3, 0, 0, 2, -1), mode="reflect")
    return g.done(
        y, expected=[np.pad(data[:, :, 2:, :-1], ((0, 0), (0, 0), (0, 2), (3, 0)), "reflect")]
    )


@case
def pad_crop_inside_if() -> Case:
    g = Graph()
    data = g.random(1, 3, 9, 11)
    x = g.feed(data)
    return g.done(
        inside_if(g, lambda: g.op("Pad", x, ints(0, 0, -2, 0, 0, 0, 0, -1))),
        expected=[data[:, :, 2:, :-1]],
    )


@case
def integer_div_and_mod() -> Case:
    """Div truncates; Mod follows the divisor's sign, or with fmod the dividend's."""
    g = Graph()
    a, b = g.feed(ints(7, -7, 7, -7, 2**53 + 3)), ints(2, 2, -2, -2, 2**53 + 2)
    ys = g.op("Div", a, b), g.op("Mod", a, b), g.op("Mod", a, b, fmod=1)
    return g.done(
        *(real(g, y) for y in ys),
        expected=[ints(3, -3, -3, 3, 1), ints(1, 1, -1, -1, 1), ints(1, -1, 1, -1, 1)],
    )


@case
def integer_ceil_div_of_a_size() -> Case:
    """-(-size / 4) on a free size: truncation, not the floor of symbolic arithmetic."""
    g = Graph()
    size = g.op("Shape", free(g, g.random(7), 0))
    ys = (
        g.op("Neg", g.op("Div", g.op("Neg", size), ints(4))),
        g.op("Div", g.op("Sub", size, ints(9)), ints(4)),
    )
    return g.done(*(real(g, y) for y in ys), expected=[ints(1), ints(0)])


@case
def integers_above_2_24_stay_exact() -> Case:
    g = Graph()
    big = 2**24 + np.arange(6, dtype=np.int64)
    x = g.feed(big)
    same = g.op("Equal", x, ints(2**24 + 1))
    kept = g.op(
        "Sub",
        g.op("Where", g.feed(np.ones(6, bool)), g.op("Max", x, ints(0)), ints(0)),
        ints(2**24),
    )
    return g.done(
        real(g, same),
        real(g, kept),
        real(g, g.op("ArgMax", x)),
        expected=[big == 2**24 + 1, np.arange(6), ints(5)],
    )


@case
def cast_through_float16() -> Case:
    """A Cast down and back must round, flush and overflow."""
    g = Graph()
    data = floats(1e-11, 70_000, 2049, 0.1, 3e-7)
    with np.errstate(over="ignore"):
        exact = data.astype(np.float16).astype(float) * 4096
    return g.done(
        g.op("Mul", real(g, g.op("Cast", g.feed(data), to=T.FLOAT16)), scalar(4096)),
        expected=[exact],
    )


@case
def cast_through_integers() -> Case:
    g = Graph()
    data = floats(2.7, 0.5, 100.99, 0)
    x = g.feed(data)
    ys = [
        g.op("Mul", real(g, g.op("Cast", g.op("Abs", x), to=t)), scalar(2))
        for t in (T.UINT8, T.INT32, T.INT64, T.BOOL)
    ]
    return g.done(*ys, expected=[np.trunc(data) * 2] * 3 + [(data != 0) * 2])


def half_variance(between: Callable[[Graph, str], str]) -> Case:
    """Squares pass 65,504 on the way. The docs say that float32 is kept between nodes."""
    g = Graph(17)
    data = np.tile(np.array([300, -300], np.float16), (3, 8))
    x = g.feed(data)
    squares = between(g, g.op("Mul", x, x))
    y = g.op("Div", x, g.op("Sqrt", g.op("ReduceMean", squares, axes=(-1,))))
    return g.done(real(g, y), expected=[data / 300])


@case
def float16_squares_overflow() -> Case:
    return half_variance(lambda g, x: x)


@case
def float16_squares_overflow_across_einsum() -> Case:
    return half_variance(
        lambda g, x: g.op("Einsum", x, np.eye(16, dtype=np.float16), equation="ij,jk->ik")
    )


def pool_indices(stride: int, pads: Sequence[int], **attrs: Any) -> Case:
    g = Graph()
    data = g.random(2, 3, 7, 7)
    values, where = several(
        g, 2, "MaxPool", g.feed(data), kernel_shape=(2, 2), strides=(stride,) * 2, **attrs
    )
    seen = windows(data, 2, pads, -np.inf, stride)
    seen, places = (
        v.reshape(*seen.shape[:4], 4)
        for v in (seen, windows(np.arange(data.size).reshape(data.shape), 2, pads, -1, stride))
    )
    return g.done(
        values,
        real(g, where),
        expected=[seen.max(-1), np.take_along_axis(places, seen.argmax(-1)[..., None], -1)[..., 0]],
    )


@case
def maxpool_indices_stride2() -> Case:
    """Indices count over the whole tensor, images and channels included."""
    return pool_indices(2, (0, 0))


@case
def maxpool_indices_stride1() -> Case:
    return pool_indices(1, (0, 0))


@case
def maxpool_uint8_stride1() -> Case:
    """The pooling of a quantised YOLO's SPP block."""
    g = Graph()
    data = whole(g, np.uint8, 1, 4, 9, 9)
    y = g.op("MaxPool", g.feed(data), kernel_shape=(5, 5), pads=(2,) * 4, strides=(1, 1))
    return g.done(real(g, y), expected=[windows(data, 5, (2, 2)).max((4, 5))])


@case
def maxpool_int8_stride1() -> Case:
    g = Graph()
    data = -1 - whole(g, np.int8, 1, 4, 9, 9) % 100
    y = g.op("MaxPool", g.feed(data), kernel_shape=(3, 3), pads=(1,) * 4)
    return g.done(real(g, y), expected=[windows(data, 3, (1, 1), -np.inf).max((4, 5))])


@case
def resize_uint8_linear() -> Case:
    """Multiples of 16 interpolate to integers, so no rounding rule is assumed."""
    g = Graph()
    data = whole(g, np.uint8, 1, 3, 5, 7) // 16 * 16
    y = g.resize(g.feed(data), "linear", "half_pixel", scales=(1, 1, 2, 2))
    return g.done(
        real(g, y),
        expected=[sample_linear(data, np.arange(10) / 2 - 0.25, np.arange(14) / 2 - 0.25)],
    )


def resize_old(kind: str, opset: int, mode: str) -> Case:
    g = Graph(opset)
    data = whole(g, np.uint8, 1, 3, 5, 7) // 16 * 16
    y = g.op(kind, g.feed(data), floats(1, 1, 2, 2), mode=mode)
    exact = (
        data.repeat(2, 2).repeat(2, 3)
        if mode == "nearest"
        else sample_linear(data, np.arange(10) / 2, np.arange(14) / 2)
    )
    return g.done(real(g, y), expected=[exact])


@case
def resize_uint8_opset10() -> Case:
    return resize_old("Resize", 10, "nearest")

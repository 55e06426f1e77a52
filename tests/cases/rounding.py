"""Ordinary models on which a fast algorithm's rounding would become a wrong answer."""

import numpy as np
from onnx import TensorProto as T

from convolt.testing import ints
from tests.cases.building import F32, case, conv64, real, scalar
from tests.support.graphs import Case, Graph


@case
def partial_convolution_keeps_its_hole() -> Case:
    """Inpainting counts a window's valid pixels with a filter of ones: exactly 0 in the hole."""
    g = Graph()
    mask, ones = np.ones((1, 256, 32, 32), F32), np.ones((256, 256, 3, 3), F32)
    mask[:, :, 9:22, 10:25] = 0
    count = g.op("Conv", g.feed(mask), ones, pads=(1,) * 4)
    return g.done(real(g, g.op("Greater", count, scalar(0))), expected=[conv64(mask, ones, 1) > 0])


@case
def descriptors_of_padding_stay_zero() -> Case:
    """Normalising would blow any leak from the neighbours up to length 1."""
    g = Graph()
    data, w = np.zeros((1, 64, 32, 32), F32), g.weight(64, 64, 3, 3)
    data[..., :9, :9] = g.random(64, 9, 9)
    y, exact = g.op("Conv", g.feed(data), w, pads=(1,) * 4), conv64(data, w, 1)
    unit = g.op("Div", y, g.op("Max", g.op("ReduceL2", y, ints(1)), scalar(1e-12)))
    return g.done(
        unit, expected=[exact / np.maximum(np.linalg.norm(exact, axis=1, keepdims=True), 1e-12)]
    )


def no_data(fill: float, channels: int, kernel: int, stride: int) -> Case:
    g, pad = Graph(), kernel // 2
    data, hole, w = (
        g.random(1, channels, 128, 128),
        np.zeros((1, 1, 128, 128)),
        g.weight(64, channels, kernel, kernel),
    )
    data[..., 51:90, 51:90], hole[..., 51:90, 51:90] = fill, 1
    is_clean = conv64(hole, np.ones((1, 1, kernel, kernel)), pad)[..., ::stride, ::stride] == 0
    y = g.op("Conv", g.feed(data), w, pads=(pad,) * 4, strides=(stride,) * 2)
    return g.done(
        g.op("Where", is_clean, y, scalar(0)),
        expected=[conv64(data, w, pad)[..., ::stride, ::stride] * is_clean],
    )


@case
def no_data_pixels_stay_local() -> Case:
    """A raster marks gaps with -32768. Outputs whose window has none are unaffected."""
    return no_data(-32768, 3, 7, 2)


@case
def zeros_give_zeros() -> Case:
    g = Graph()
    y = g.op("Conv", g.feed(np.zeros((1, 256, 32, 32), F32)), g.weight(64, 256, 1, 1))
    return g.done(
        real(g, g.op("Greater", y, scalar(0))),
        real(g, g.op("ArgMax", y, axis=1)),
        expected=[np.zeros((1, 64, 32, 32)), np.zeros((1, 1, 32, 32))],
    )


def loud_channel(size: float, kernel: int) -> Case:
    g = Graph()
    data, w = g.random(1, 256, 28, 28), g.weight(256, 256, kernel, kernel)
    data[:, 1] *= size
    w[1:, 1], w[0] = 0, 0
    w[0, 1] = 1 / size
    return g.done(g.op("Conv", g.feed(data), w), expected=[conv64(data, w)])


@case
def loud_channel_reaches_only_its_filter() -> Case:
    return loud_channel(1e6, 3)


@case
def gram_matrix_of_a_large_map() -> Case:
    """Half of a letterboxed picture is one value, so a running sum's errors all lean one way."""
    g = Graph()
    data = np.abs(g.random(1, 16, 2**18))
    data[..., 2**17 :] = np.abs(g.random(16, 1))
    x = g.feed(data)
    y = g.op("Mul", g.op("MatMul", x, g.op("Transpose", x, perm=(0, 2, 1))), scalar(2**-18))
    return g.done(y, expected=[data.astype(float) @ data.astype(float).swapaxes(1, 2) / 2**18])


@case
def whole_powers_are_exact() -> Case:
    g = Graph()
    exponents = np.arange(1, 21, dtype=F32)
    y = g.op("Cast", g.op("Pow", scalar(2), g.feed(exponents)), to=T.INT32)
    return g.done(
        real(g, g.op("Sub", y, (2**exponents).astype(np.int32))), expected=[0 * exponents]
    )

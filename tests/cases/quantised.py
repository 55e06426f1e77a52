"""Quantised models.

Scales are powers of two, so that the right integers are beyond dispute.
"""

from collections.abc import Callable

import numpy as np

from convolt.testing import floats
from tests.cases.building import (
    F32,
    case,
    column,
    conv64,
    inside_if,
    real,
    scalar,
    several,
    spread_stride2,
    whole,
)
from tests.support.graphs import Case, Graph


def qdq_conv(bias_zero: int) -> Case:
    g = Graph()
    x, w, b = (
        whole(g, np.uint8, 1, 8, 9, 11),
        whole(g, np.int8, 24, 8, 1, 1),
        g.rng.integers(-99, 99, 24).astype(np.int32),
    )
    scales = (2.0 ** g.rng.integers(-9, -6, 24)).astype(F32)
    image = g.op("DequantizeLinear", g.feed(x), scalar(1 / 32), scalar(121, np.uint8))
    filters = g.op("DequantizeLinear", w, scales, np.zeros(24, np.int8), axis=0)
    bias = g.op("DequantizeLinear", b, scalar(1 / 16), scalar(bias_zero, np.int32))
    y = g.op(
        "QuantizeLinear", g.op("Conv", image, filters, bias), scalar(1 / 8), scalar(128, np.uint8)
    )
    exact = conv64((x - 121.0) / 32, w * column(scales, 3)) + column(b - bias_zero) / 16
    return g.done(real(g, y), expected=[np.clip(np.rint(exact * 8) + 128, 0, 255)])


@case
def qdq_bias_has_own_scale() -> Case:
    """The bias scale is not the product of the other two."""
    return qdq_conv(0)


@case
def qdq_bias_has_zero_point() -> Case:
    return qdq_conv(17)


@case
def qdq_conv_transpose_per_channel() -> Case:
    """Here the output channels are axis 1 of the filter."""
    g = Graph()
    x, w, scales = (
        g.random(1, 24, 7, 9),
        whole(g, np.int8, 24, 24, 2, 2),
        (2.0 ** g.rng.integers(-11, -7, 24)).astype(F32),
    )
    y = g.op(
        "ConvTranspose", g.feed(x), g.op("DequantizeLinear", w, scales, axis=1), strides=(2, 2)
    )
    return g.done(y, expected=[spread_stride2(x, w * column(scales))])


@case
def qlinear_conv_one_scale_in_a_vector() -> Case:
    """Scales of shape [1], with a bias."""
    g = Graph()
    x, w, b = (
        whole(g, np.uint8, 1, 8, 9, 11),
        whole(g, np.int8, 24, 8, 1, 1),
        g.rng.integers(-999, 999, 24).astype(np.int32),
    )
    u8 = np.array([128], np.uint8)
    y = g.op(
        "QLinearConv",
        g.feed(x),
        floats(1 / 32),
        u8,
        w,
        floats(1 / 128),
        np.zeros(1, np.int8),
        floats(1 / 8),
        u8,
        b,
    )
    return g.done(
        real(g, y),
        expected=[np.clip(np.rint((conv64(x - 128.0, w) + column(b)) / 512) + 128, 0, 255)],
    )


@case
def matmul_integer_zero_point_per_column() -> Case:
    g = Graph()
    x, w, zeros = whole(g, np.uint8, 2, 24, 24), whole(g, np.int8, 24, 24), whole(g, np.int8, 24)
    y = g.op("MatMulInteger", g.feed(x), w, scalar(3, np.uint8), zeros)
    return g.done(real(g, y), expected=[(x - 3.0) @ (w.astype(float) - zeros)])


@case
def qdq_add_ties() -> Case:
    """Half of the sums land on a tie, which goes to even before an odd zero point is added."""
    g = Graph()
    a, b = whole(g, np.uint8, 1, 24, 9, 11), whole(g, np.uint8, 1, 24, 9, 11)
    parts = [
        g.op("DequantizeLinear", g.feed(v), scalar(0.25), scalar(128, np.uint8)) for v in (a, b)
    ]
    y = g.op("QuantizeLinear", g.op("Add", *parts), scalar(0.5), scalar(127, np.uint8))
    return g.done(real(g, y), expected=[np.clip(np.rint((a - 256.0 + b) / 2) + 127, 0, 255)])


def quantize_far(g: Graph, wrap: Callable[[Callable[[], str]], str]) -> Case:
    x = g.feed(floats(np.inf, -np.inf, 3e38, -3e38, 1e9, -1e9, 1.0))
    y = wrap(lambda: real(g, g.op("QuantizeLinear", x, scalar(0.125), scalar(3, np.int8))))
    return g.done(y, expected=[floats(127, -128, 127, -128, 127, -128, 11)])


@case
def quantize_saturates() -> Case:
    return quantize_far(Graph(), lambda build: build())


@case
def quantize_saturates_inside_if() -> Case:
    g = Graph()
    return quantize_far(g, lambda build: inside_if(g, build))


@case
def dynamic_quantize_of_zeros() -> Case:
    """Whatever scale is chosen, the values come back as zeros."""
    g = Graph()
    parts = several(g, 3, "DynamicQuantizeLinear", g.op("Relu", g.feed(-np.abs(g.random(3, 40)))))
    return g.done(g.op("DequantizeLinear", *parts), expected=[np.zeros((3, 40))])

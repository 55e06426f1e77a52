"""Resize, convolution, pooling and graph rewrites. These cases run wholly in kernels.

Expected values come from ``onnx.reference`` unless the case computes its own, which it does
where that evaluator is wrong or raises. All agree with a separate float64 computation.
"""

from typing import Any

import numpy as np

from convolt.testing import floats, ints
from tests.cases.building import case, sample_linear, spread_stride2
from tests.support.graphs import Case, Graph

# ---------------------------------------------------------------- Resize


@case
def resize_nearest_ties() -> Case:
    """20 -> 6 lands exactly on 4.5 and 14.5; the indices are written out."""
    g = Graph()
    data = g.random(1, 3, 20, 20)
    x = g.feed(data)
    picks = {
        "round_prefer_ceil": [1, 5, 8, 11, 15, 18],
        "round_prefer_floor": [1, 4, 8, 11, 14, 18],
    }
    ys = [g.resize(x, "nearest", "half_pixel", sizes=(1, 3, 6, 6), nearest_mode=m) for m in picks]
    return g.done(*ys, expected=[data[:, :, i][..., i] for i in picks.values()])


@case
def resize_nearest_2x_is_not_repeat() -> Case:
    """An integer scale repeats pixels only for some coordinate and rounding modes."""
    g = Graph()
    x = g.conv(g.input(1, 32, 15, 17), 32, 32, 1, 1)
    modes = [
        ("half_pixel", "floor"),
        ("half_pixel", "ceil"),
        ("asymmetric", "ceil"),
        ("asymmetric", "floor"),
    ]
    return g.done(
        *(g.resize(x, "nearest", c, scales=(1, 1, 2, 2), nearest_mode=n) for c, n in modes)
    )


@case
def resize_fractional_scale_is_kept() -> Case:
    """Coordinates use the given scale, not output size over input size."""
    g = Graph()
    x = g.input(1, 3, 17, 23)
    return g.done(
        *(g.resize(x, m, "half_pixel", scales=(1, 1, 0.6, 1.7)) for m in ("linear", "cubic"))
    )


@case
def resize_align_corners_with_scales() -> Case:
    """Expected follows the spec formula with the integer length: corners map to corners."""
    g = Graph()
    data = g.random(1, 3, 17, 23)
    y = g.resize(g.feed(data), "linear", "align_corners", scales=(1, 1, 0.6, 0.6))
    return g.done(y, expected=[sample_linear(data, np.linspace(0, 16, 10), np.linspace(0, 22, 13))])


@case
def resize_to_one_half_pixel() -> Case:
    """A size-1 output samples the centre of the axis."""
    g = Graph()
    x = g.input(1, 3, 16, 19)
    return g.done(*(g.resize(x, m, "half_pixel", sizes=(1, 3, 5, 1)) for m in ("linear", "cubic")))


@case
def resize_to_one_pytorch_half_pixel() -> Case:
    """The spec puts a size-1 output at coordinate 0, so it equals the first pixel."""
    g = Graph()
    data = g.random(1, 3, 16, 19)
    x = g.feed(data)
    ys = [g.resize(x, m, "pytorch_half_pixel", sizes=(1, 3, 1, 1)) for m in ("linear", "cubic")]
    return g.done(*ys, expected=[data[:, :, :1, :1]] * 2)


@case
def resize_antialias_borders() -> Case:
    """Edge replication (exclude_outside=0) and renormalising (1) give different borders."""
    g = Graph()
    x = g.input(1, 3, 29, 31)
    attrs: dict[str, Any] = {"sizes": (1, 3, 8, 11), "antialias": 1}
    return g.done(
        *(g.resize(x, "linear", "half_pixel", exclude_outside=e, **attrs) for e in (0, 1))
    )


@case
def resize_antialias_cubic_coefficient() -> Case:
    """One axis shrinks, one grows, and cubic_coeff_a is not the default."""
    g = Graph()
    attrs: dict[str, Any] = {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
    return g.done(
        g.resize(g.input(1, 3, 29, 15), "cubic", "half_pixel", sizes=(1, 3, 9, 26), **attrs)
    )


@case
def resize_opset11_empty_scales() -> Case:
    """Opset 11 marks the unused roi and scales with empty tensors."""
    g = Graph(opset=11)
    return g.done(
        g.op("Resize", g.input(1, 3, 15, 17), floats(), floats(), ints(1, 3, 22, 9), mode="cubic")
    )


def legacy_resize(kind: str, opset: int) -> Case:
    """Before opset 11 the convention is asymmetric coordinates, nearest by flooring."""
    g = Graph(opset)
    data = g.random(1, 3, 15, 17)
    x = g.feed(data)
    rows, cols = np.arange(30) / 2, np.arange(42) / 2.5
    ys = [g.op(kind, x, floats(1, 1, 2, 2.5), mode=m) for m in ("nearest", "linear")]
    nearest = data[:, :, rows.astype(int)][..., cols.astype(int)]
    return g.done(*ys, expected=[nearest, sample_linear(data, rows, cols)])


@case
def upsample_opset9() -> Case:
    """Computed here: the reference evaluator cannot run this."""
    return legacy_resize("Upsample", 9)


@case
def resize_opset10() -> Case:
    """The second input is scales, not roi. Computed here, as for opset 9."""
    return legacy_resize("Resize", 10)


@case
def resize_nan_inf_stay_local() -> Case:
    """Non-finite pixels stay in their windows. Computed here: the reference loses the infinity."""
    g = Graph()
    data = g.random(1, 3, 15, 19)
    data[0, 0, 7, 9], data[0, 1, 4, 15] = np.nan, np.inf
    y = g.resize(g.feed(data), "linear", "half_pixel", scales=(1, 1, 2, 2))
    return g.done(
        y, expected=[sample_linear(data, np.arange(30) / 2 - 0.25, np.arange(38) / 2 - 0.25)]
    )


@case
def resize_long_axis() -> Case:
    """Float32 coordinates pick wrong pixels on a long axis. Expected by integer arithmetic."""
    g = Graph()
    before, after = 30_011, 48_017
    data = np.arange(before, dtype=np.float32).reshape(1, 1, 1, before) % 251
    y = g.resize(
        g.feed(data), "nearest", "asymmetric", sizes=(1, 1, 1, after), nearest_mode="floor"
    )
    return g.done(y, expected=[data[..., np.arange(after) * before // after]])


# ---------------------------------------------------------------- Conv and ConvTranspose


@case
def conv_same_dilated() -> Case:
    """SAME padding is worked out from the dilated kernel."""
    g = Graph()
    x = g.input(1, 24, 18, 23)
    attrs: dict[str, Any] = {"dilations": (2, 3), "strides": (2, 1)}
    return g.done(
        *(g.conv(x, 40, 24, 3, 2, auto_pad=p, **attrs) for p in ("SAME_UPPER", "SAME_LOWER"))
    )


@case
def conv_same_stride_over_kernel() -> Case:
    """The SAME formula gives a negative total here, which means no padding."""
    g = Graph()
    x = g.input(1, 24, 20, 28)
    return g.done(
        *(g.conv(x, 40, 24, 1, 1, auto_pad=p, strides=(4, 4)) for p in ("SAME_UPPER", "SAME_LOWER"))
    )


@case
def conv_asymmetric_pads() -> Case:
    """Every side is padded differently, in one, two and three dimensions."""
    g = Graph()
    return g.done(
        g.conv(g.input(2, 27, 29), 35, 27, 4, pads=(3, 0)),
        g.conv(g.input(2, 27, 17, 22), 35, 27, 3, 3, pads=(0, 1, 2, 3), strides=(2, 1)),
        g.conv(
            g.input(1, 24, 5, 15, 17), 26, 24, 2, 3, 3, pads=(1, 0, 2, 0, 1, 0), strides=(1, 2, 2)
        ),
    )


@case
def conv_depthwise_dilated() -> Case:
    """The 3x3 depthwise fast path must honour dilation."""
    g = Graph()
    return g.done(
        g.conv(g.input(1, 36, 19, 21), 36, 1, 3, 3, group=36, dilations=(2, 2), pads=(2,) * 4)
    )


@case
def conv_transpose_same() -> Case:
    """SAME makes the output input * stride; the odd pixel is cropped from opposite ends."""
    g = Graph()
    x, w = g.input(1, 24, 15, 17), g.weight(24, 27, 3, 3)
    return g.done(
        *(
            g.op("ConvTranspose", x, w, auto_pad=p, strides=(2, 2))
            for p in ("SAME_UPPER", "SAME_LOWER")
        )
    )


@case
def conv_transpose_output_shape() -> Case:
    """Odd derived padding puts its larger half first. Computed here: the reference raises."""
    g = Graph()
    data, w = g.random(1, 24, 15, 17), g.weight(24, 27, 3, 3)
    y = g.op("ConvTranspose", g.feed(data), w, strides=(2, 2), output_shape=(30, 32))
    return g.done(y, expected=[spread_stride2(data, w)[:, :, 1:, 2:-1]])


@case
def conv_transpose_grouped() -> Case:
    """Each group has 9 output channels and its own biases. Computed here: the reference raises."""
    g = Graph()
    data, w, b = g.random(2, 24, 15, 17), g.weight(24, 9, 3, 3), g.random(27)
    attrs: dict[str, Any] = {"strides": (2, 2), "pads": (1, 0, 1, 2), "output_padding": (1, 0)}
    y = g.op("ConvTranspose", g.feed(data), w, b, group=3, **attrs)
    groups = [spread_stride2(data[:, c : c + 8], w[c : c + 8]) for c in (0, 8, 16)]
    return g.done(y, expected=[np.concatenate(groups, axis=1)[:, :, 1:, :-2] + b[:, None, None]])


# ---------------------------------------------------------------- Pooling


def average_pool_overhang(opset: int) -> Case:
    """Computed here: the reference divides the last, short window by the whole kernel."""
    g = Graph(opset)
    data = g.random(1, 32, 16, 18)
    attrs: dict[str, Any] = {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1,) * 4}
    y = g.op("AveragePool", g.feed(data), ceil_mode=1, count_include_pad=1, **attrs)
    padded = np.pad(data, ((0, 0), (0, 0), (1, 1), (1, 1)))
    expected = np.empty((1, 32, 9, 10))
    for i, j in np.ndindex(9, 10):
        expected[:, :, i, j] = padded[:, :, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3].mean(axis=(2, 3))
    return g.done(y, expected=[expected])


@case
def avgpool_ceil_include_pad_opset11() -> Case:
    """Padding counts in the divisor; the overhang that ceil_mode adds does not."""
    return average_pool_overhang(11)


@case
def avgpool_ceil_include_pad_opset19() -> Case:
    """As for opset 11; runtimes may use a different kernel from opset 19 on."""
    return average_pool_overhang(19)


@case
def pool_ceil_window_in_padding() -> Case:
    """A window that would start in the end padding is dropped."""
    g = Graph(opset=22)
    x = g.input(1, 32, 17, 20)
    attrs: dict[str, Any] = {
        "kernel_shape": (2, 2),
        "strides": (2, 2),
        "pads": (1,) * 4,
        "ceil_mode": 1,
    }
    return g.done(g.op("MaxPool", x, **attrs), g.op("AveragePool", x, **attrs))


# ---------------------------------------------------------------- Graph optimisations


@case
def fuse_zero_pad_maxpool() -> Case:
    """Zeros from Pad beat negative pixels; MaxPool's own padding never does."""
    g = Graph()
    x = g.op("Pad", g.feed(-1 - np.abs(g.random(1, 32, 17, 19))), ints(0, 0, 1, 1, 0, 0, 1, 1))
    return g.done(g.op("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2)))


@case
def fuse_bn_depthwise_bias() -> Case:
    """Folding BatchNormalization must scale the existing bias too."""
    g = Graph()
    return g.done(
        g.batch_norm(g.conv(g.input(1, 36, 17, 19), 36, 1, 3, 3, group=36, pads=(1,) * 4), 36)
    )


@case
def fuse_bn_shared_weights() -> Case:
    """Three convolutions share a filter and bias; two have their own normalisation."""
    g = Graph()
    w, b = g.const(g.weight(40, 24, 3, 3)), g.const(g.random(40))
    ys = [g.op("Conv", g.input(1, 24, 17, 19), w, b, kernel_shape=(3, 3)) for _ in range(3)]
    return g.done(g.batch_norm(ys[0], 40), g.batch_norm(ys[1], 40), ys[2])


@case
def fuse_intermediate_is_output() -> Case:
    """Every step of a fusable chain is also a graph output."""
    g = Graph()
    conv = g.conv(g.input(1, 24, 17, 19), 40, 24, 3, 3)
    norm = g.batch_norm(conv, 40)
    gate = g.op("Sigmoid", norm)
    return g.done(g.op("Mul", norm, gate), gate, norm, conv)


@case
def fuse_activation_with_second_reader() -> Case:
    """The value before Relu is read again, so Relu cannot move into the convolution."""
    g = Graph()
    conv = g.conv(g.input(1, 24, 17, 19), 40, 24, 3, 3)
    return g.done(g.op("Add", conv, g.op("Relu", conv)))


@case
def fuse_broadcast_is_not_bias() -> Case:
    """Channels, height and width are all 24, and these constants run along the latter two."""
    g = Graph()
    x = g.input(1, 27, 24, 24)
    pairs = [(kind, shape) for kind in ("Add", "Mul") for shape in ((24,), (24, 1))]
    return g.done(*(g.op(kind, g.conv(x, 24, 27, 1, 1), g.random(*shape)) for kind, shape in pairs))


@case
def shuffle_lookalikes() -> Case:
    """One true channel shuffle, then chains of the same operators that are not one."""
    g = Graph()
    shape = (2, 24, 16, 18)
    x = g.conv(g.input(*shape), 24, 24, 1, 1)
    chains = [
        ((2, 3, 8, 16, 18), (0, 2, 1, 3, 4), shape),
        ((2, 3, 8, 16, 18), (0, 2, 1, 4, 3), shape),  # also swaps height and width
        ((2, 3, 16, 8, 18), (0, 2, 1, 3, 4), shape),  # splits inside a channel
        ((1, 6, 8, 16, 18), (0, 2, 1, 3, 4), shape),  # mixes the batch
        ((2, 3, 8, 16, 18), (0, 2, 1, 3, 4), (2, 24, 18, 16)),  # ends in another shape
    ]
    return g.done(*(g.conv(g.regroup(x, *chain), 27, 24, 1, 1) for chain in chains))


@case
def shuffle_not_rank_4() -> Case:
    """The shuffle pattern on a rank-3 and on a rank-5 input."""
    g = Graph()
    return g.done(
        g.regroup(g.input(2, 24, 29), (2, 3, 8, 29), (0, 2, 1, 3), (2, 24, 29)),
        g.regroup(g.input(2, 24, 3, 5, 7), (2, 3, 8, 15, 7), (0, 2, 1, 3, 4), (2, 24, 3, 5, 7)),
    )


def overridable_filter(override: bool) -> Case:
    g = Graph()
    x, w = g.input(1, 24, 17, 19), g.const(g.weight(40, 24, 3, 3))
    g.feed(g.weight(40, 24, 3, 3), name=w)
    if not override:
        del g.feeds[w]
    return g.done(g.batch_norm(g.op("Conv", x, w, kernel_shape=(3, 3)), 40))


@case
def initializer_overridden() -> Case:
    """An initializer that is also an input is a default, and the feed replaces it."""
    return overridable_filter(override=True)


@case
def initializer_left_at_default() -> Case:
    """The same model must run when that input is not fed."""
    return overridable_filter(override=False)


@case
def strided_inputs() -> Case:
    """Channels-last, Fortran-order, reversed, stepped and broadcast (read-only) views."""
    g = Graph()
    views = [
        g.random(1, 17, 19, 24).transpose(0, 3, 1, 2),
        np.asfortranarray(g.random(1, 24, 17, 19)),
        g.random(1, 24, 17, 19)[:, ::-1],
        g.random(1, 24, 17, 38)[..., 1::2],
        np.broadcast_to(g.random(1, 1, 17, 19), (1, 24, 17, 19)),
    ]
    return g.done(*(g.conv(g.feed(view), 27, 24, 3, 3) for view in views))

"""Every attribute of the operators that slide windows or resample, against independent oracles."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from convolt.testing import floats, ints
from tests.support import oracles
from tests.support.graphs import Graph

CHANNELS = st.sampled_from([1, 3, 8, 20])


def per_axis(draw, rank, low, high):
    return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))


def draw_window(draw, *, smallest_input=None):
    """Return spatial sizes that hold at least one window, and the window's attributes."""
    rank = draw(st.integers(1, 3))
    kernel, dilations = per_axis(draw, rank, 1, 3), per_axis(draw, rank, 1, 2)
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]
    sizes = [(smallest_input or span) + draw(st.integers(0, 9)) for span in spans]
    pads = [draw(st.integers(0, k - 1)) for k in kernel * 2]
    return sizes, {
        "kernel_shape": kernel,
        "dilations": dilations,
        "strides": per_axis(draw, rank, 1, 3),
        "pads": pads,
    }


def perhaps_same(draw, options):
    """Swap explicit pads for auto_pad. ONNX Runtime needs no dilation and no gaps for that."""
    if auto_pad := draw(st.sampled_from([None, None, "VALID", "SAME_UPPER", "SAME_LOWER"])):
        del options["pads"], options["dilations"]
        options["strides"] = list(map(min, options["strides"], options["kernel_shape"]))
        options["auto_pad"] = auto_pad


@given(st.data())
def test_conv(data):
    g, draw = Graph(), data.draw
    sizes, options = draw_window(draw)
    perhaps_same(draw, options)
    groups, inputs, outputs = draw(st.sampled_from([1, 1, 2, 5])), draw(CHANNELS), draw(CHANNELS)
    x = g.input(draw(st.integers(1, 2)), groups * inputs, *sizes)
    bias = [g.random(groups * outputs)] if draw(st.booleans()) else []
    g.check(
        g.op(
            "Conv",
            x,
            g.weight(groups * outputs, inputs, *options["kernel_shape"]),
            *bias,
            group=groups,
            **options,
        )
    )


@given(st.data())
def test_conv_transpose(data):
    g, draw = Graph(), data.draw
    sizes, options = draw_window(draw, smallest_input=3)
    perhaps_same(draw, options)
    if "pads" in options:
        options["output_padding"] = [
            draw(st.integers(0, stride - 1)) for stride in options["strides"]
        ]
    groups, inputs, outputs = draw(st.sampled_from([1, 1, 3])), draw(CHANNELS), draw(CHANNELS)
    x, filters = (
        g.input(2, groups * inputs, *sizes),
        g.weight(groups * inputs, outputs, *options["kernel_shape"]),
    )
    g.check(
        g.op(
            "Relu",
            g.op("ConvTranspose", x, filters, g.random(groups * outputs), group=groups, **options),
        )
    )


@given(st.data(), st.sampled_from(["MaxPool", "AveragePool"]))
def test_pool(data, kind):
    g, draw = Graph(opset=22), data.draw
    sizes, options = draw_window(draw)
    perhaps_same(draw, options)
    options["ceil_mode"] = int("pads" in options and draw(st.booleans()))
    if kind == "AveragePool":
        options["count_include_pad"] = draw(st.integers(0, 1))
    g.check(g.op(kind, g.input(2, draw(CHANNELS), *sizes), **options))


@given(
    st.data(),
    st.sampled_from(["constant", "edge", "reflect", "wrap"]),
    st.sampled_from(["float32", "int64"]),
)
def test_pad(data, mode, dtype):
    g, shape = Graph(), per_axis(data.draw, 4, 2, 6)
    pads, x = per_axis(data.draw, 8, -1, 7), (100 * g.random(*shape)).astype(dtype)
    cropped = x[
        tuple(
            slice(max(0, -a), n + min(0, b)) for n, a, b in zip(shape, pads, pads[4:], strict=False)
        )
    ]
    assume(cropped.size)
    fill = {"constant_values": 7} if mode == "constant" else {}
    expected = np.pad(cropped, np.maximum(0, pads).reshape(2, 4).T, mode, **fill)
    source = g.last(g.feed(x)) if dtype == "float32" and data.draw(st.booleans()) else g.feed(x)
    g.check(g.op("Pad", source, ints(*pads), np.array(7, dtype), mode=mode), expected=[expected])


@given(st.data())
def test_resize(data):
    g, draw = Graph(), data.draw
    mode = draw(st.sampled_from(["nearest", "linear", "cubic"]))
    rank = 2 if mode == "cubic" else draw(st.integers(2, 3))
    coordinates = draw(
        st.sampled_from(
            [
                "half_pixel",
                "half_pixel_symmetric",
                "pytorch_half_pixel",
                "align_corners",
                "asymmetric",
            ]
        )
    )
    options = {
        "nearest_mode": draw(
            st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        )
    }
    if mode != "nearest":
        options["antialias"] = int(coordinates == "half_pixel" and draw(st.booleans()))
        options["cubic_coeff_a"] = draw(st.sampled_from([-0.75, -0.5]))
        options["exclude_outside"] = int(
            (mode == "cubic" or options["antialias"]) and draw(st.booleans())
        )
    shape = (2, draw(CHANNELS), *per_axis(draw, rank, 4, 20))
    # With sizes, ONNX Runtime's nearest pixel is sometimes not the exact one.
    if mode == "nearest" or draw(st.booleans()):
        options["scales"] = (
            1,
            1,
            *(draw(st.sampled_from([0.3, 0.5, 0.6, 1, 1.5, 1.7, 2, 4])) for _ in range(rank)),
        )
    else:
        options["sizes"] = (*shape[:2], *per_axis(draw, rank, 2, 30))
    x = g.last(g.input(*shape)) if draw(st.booleans()) else g.input(*shape)
    y = g.resize(x, mode, coordinates, **options)
    g.check(g.op("MaxPool", y, kernel_shape=[1] * rank) if draw(st.booleans()) else y)


@pytest.mark.parametrize("channels", [1, 24])
@pytest.mark.parametrize("kernel", [(3,), (2, 2), (2, 1, 4)])
@pytest.mark.parametrize("operand", ["scalar", "column", "row", "whole"])
def test_conv_transpose_whose_windows_tile_the_output(channels, kernel, operand):
    g, sizes = Graph(), (3, 4, 5)[: len(kernel)]
    y = g.op(
        "ConvTranspose",
        g.input(2, 8, *sizes),
        g.weight(8, channels, *kernel),
        g.random(channels),
        strides=kernel,
    )
    shape = (2, channels, *np.multiply(sizes, kernel))
    shapes = {"scalar": (), "column": (shape[-2], 1), "row": shape[-1:], "whole": shape}
    g.check(g.op("Mul", y, g.input(*shapes[operand])))


@pytest.mark.parametrize("pads", [(2, 3, 2, 3), (0, 5, 1, 0)])
def test_a_dilated_layer_on_a_large_map(pads):
    g = Graph()
    y = g.conv(g.input(2, 64, 37, 50), 64, 64, 3, 3, dilations=(2, 3), pads=pads)
    assert sum("winograd" in name for name in g.check(y)) == 6


def test_a_dilated_depthwise_layer_on_a_large_map():
    g = Graph()
    y = g.conv(
        g.last(g.input(1, 160, 37, 50)),
        160,
        1,
        5,
        3,
        dilations=(2, 3),
        pads=(4, 1, 0, 3),
        group=160,
    )
    assert g.check(y).count("depthwise") == 6


def test_wide_groups(target):
    g = Graph()
    assert any(
        "winograd" in name
        for name in g.check(g.conv(g.input(1, 64, 20, 20), 96, 32, 3, 3, group=2))
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_pixel_in_a_wide_pointwise_layer(poison):
    g = Graph()
    y = g.conv(g.input(1, 128, 9, 9), 128, 128, 1, 1)
    g.feeds["x0"][0, 5, 4, 4] = poison
    g.check(y)


def test_resize_crops_and_extrapolates():
    g = Graph()
    roi, options = (
        (0, 0, 0.1, -0.2, 1, 1, 1.3, 0.7),
        {"sizes": (1, 20, 9, 8), "extrapolation_value": 5.0},
    )
    g.check(
        g.resize(g.last(g.input(1, 20, 7, 11)), "linear", "tf_crop_and_resize", roi=roi, **options)
    )


def test_a_decimal_scale_lands_on_whole_pixels():
    g = Graph()
    g.check(
        g.resize(
            g.input(1, 1, 50, 30),
            "nearest",
            "asymmetric",
            scales=(1, 1, 0.6, 1 / 3),
            nearest_mode="floor",
        )
    )


def test_a_constant_is_resized_by_the_kernel():
    g = Graph(opset=10)
    g.check(
        g.op(
            "Add",
            g.input(1, 4, 6, 6),
            g.op("Resize", g.random(1, 4, 3, 3), floats(1, 1, 2, 2), mode="linear"),
        )
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_bad_pixel_reaches_only_its_windows(target, poison):
    g = Graph()
    data, filters = g.random(1, 32, 24, 24), g.weight(32, 32, 3, 3)
    y = g.op("Conv", g.feed(data), filters, pads=(1,) * 4)
    assert any("winograd" in algorithm for algorithm in g.check(y))
    data[0, 5, 9, 14] = poison
    with np.errstate(invalid="ignore"):
        expected = oracles.conv(np.moveaxis(data, 1, -1), filters, (1, 1), (1, 1), (1,) * 4)
    g.check(y, expected=[np.moveaxis(expected, -1, 1).astype(np.float32)])

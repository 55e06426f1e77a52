"""Layers on bytes equal int64 arithmetic exactly, whichever kernel takes them."""

import numpy as np
import pytest

import convolt
from convolt.codegen import runnable_targets
from convolt.kernels.conv.winograd.form import Form
from convolt.plan.conv import dense
from tests.support import oracles
from tests.support.graphs import Graph

every_target = pytest.mark.parametrize("target", runnable_targets(), ids=str, indirect=True)


def extreme(rng, dtype, *shape):
    """Return random integers, of which half are at the ends of their range."""
    limits = np.iinfo(dtype)
    ends = rng.choice([limits.min, limits.max], shape)
    anywhere = rng.integers(limits.min, limits.max + 1, shape)
    return np.where(rng.random(shape) < 0.5, ends, anywhere).astype(dtype)


def convolved(x, filters, x_zero, filter_zero, strides, dilations, pads, group):
    """Float64 holds these sums exactly."""
    column = np.reshape(filter_zero, (-1, *[1] * (filters.ndim - 1)))
    image = np.moveaxis(x.astype(np.int64) - x_zero, 1, -1)
    sums = oracles.conv(image, filters.astype(np.int64) - column, strides, dilations, pads, group)
    return np.moveaxis(sums, -1, 1).astype(np.int64)


def check_conv(
    x, filters, x_zero, filter_zero=None, *, fed=(), stride=1, dilation=1, pad=1, group=1
):
    """Return the algorithms. Fed names what comes with the run instead of the model."""
    g, rank = Graph(), x.ndim - 2
    x_zero, filter_zero = (
        np.array(x_zero, x.dtype),
        np.array(0 if filter_zero is None else filter_zero, filters.dtype),
    )
    given = {"filters": filters, "x_zero": x_zero, "filter_zero": filter_zero}
    window = {"strides": [stride] * rank, "dilations": [dilation] * rank, "pads": [pad] * 2 * rank}
    inputs = [g.feed(array) if name in fed else array for name, array in given.items()]
    bias = g.rng.integers(-1000, 1000, (len(filters), *[1] * rank), np.int32)
    g.op("Add", g.op("ConvInteger", g.feed(x), *inputs, group=group, **window), bias)
    session = g.session(threads=2)
    expected = convolved(x, filters, x_zero, filter_zero, **window, group=group) + bias
    (actual,) = session.run(None, g.feeds)
    assert actual.dtype == np.int32
    np.testing.assert_array_equal(actual, expected)
    steps = session.trace(g.feeds).steps
    assert all(step.native for step in steps)
    return " ".join(step.algorithm for step in steps if step.precision == "int8")


@every_target
@pytest.mark.parametrize(
    ("shape", "filter_shape", "options", "algorithm"),
    [
        ((2, 37, 5, 7), (70, 37, 1, 1), {"pad": 0}, "pointwise"),
        ((1, 64, 3, 9), (3, 64, 1, 1), {"pad": 0, "stride": 2}, "pointwise"),
        ((1, 10, 6, 5), (19, 10, 3, 3), {"stride": 2, "pad": 2}, "direct"),
        ((1, 36, 4, 5), (15, 12, 2, 2), {"group": 3}, "grouped"),
        ((1, 3, 9, 70), (20, 3, 5, 5), {"stride": 2, "pad": 2}, "first layer"),
        ((1, 19, 7, 17), (19, 1, 3, 3), {"group": 19}, "depthwise"),
        ((2, 32, 9, 6), (32, 1, 5, 5), {"group": 32, "stride": 2, "pad": 3}, "depthwise"),
        ((1, 8, 3, 9, 9), (8, 1, 3, 9, 9), {"group": 8, "pad": 4}, "depthwise"),
        ((1, 8, 21), (8, 1, 3), {"group": 8, "dilation": 2}, "depthwise"),
        ((1, 18, 5, 9), (18, 2, 3, 3), {"group": 9}, "small groups"),
        ((1, 6, 5, 9), (12, 1, 3, 3), {"group": 6}, "depthwise"),
        ((1, 22, 5, 9), (11, 2, 3, 3), {"group": 11}, "small groups"),
        ((1, 7, 5, 9), (21, 1, 3, 3), {"group": 7}, "depthwise"),
        ((1, 18, 5, 9), (6, 9, 3, 3), {"group": 2}, ""),
    ],
)
def test_each_kind_of_layer(target, rng, shape, filter_shape, options, algorithm):
    x, filters = extreme(rng, np.uint8, *shape), extreme(rng, np.int8, *filter_shape)
    assert check_conv(x, filters, 201, **options).startswith(algorithm)


@every_target
@pytest.mark.parametrize("group", [1, 16])
def test_signs_and_zero_points(target, rng, group):
    shape, filter_shape = (1, 16, 5, 6), (16, 16 // group, 3, 3)
    for x_type, filter_type in ((np.int8, np.int8), (np.uint8, np.uint8)):
        x, filters = extreme(rng, x_type, *shape), extreme(rng, filter_type, *filter_shape)
        zeros = extreme(rng, filter_type, 16)
        assert check_conv(x, filters, 127, zeros, group=group)
    assert check_conv(x, filters, 0, 128, group=group)
    assert check_conv(x, filters, 77, 128, group=group, fed=["x_zero"])
    assert not check_conv(x, filters, 77, zeros, group=group, fed=["filters", "filter_zero"])


def test_a_dilated_layer_is_divided(rng):
    x, filters = extreme(rng, np.uint8, 1, 256, 12, 12), extreme(rng, np.int8, 256, 256, 3, 3)
    assert check_conv(x, filters, 9, dilation=10, pad=10).count("pointwise") == 9


@every_target
@pytest.mark.parametrize(
    ("sizes", "stride", "channels"),
    [((4, 4), 1, 44), ((2, 4), 1, 8), ((2, 1), 1, 32), ((2, 2), 2, 36)],
)
def test_winograd(target, rng, monkeypatch, spare_adders, sizes, stride, channels):
    form = Form(sizes, (3, 3), (stride, stride), is_whole=True)
    monkeypatch.setattr(dense, "faster_forms", lambda b, layer: [form])
    x, filters = (
        extreme(rng, np.uint8, 2, channels, 11, 14),
        extreme(rng, np.int8, 45, channels, 3, 3),
    )
    # These signs meet the largest gains of the transforms.
    x[0, :, :6, :6] = np.where(np.outer(*[[1, 1, 1, -1, -1, 1]] * 2) > 0, 255, 0)
    filters[0], filters[1] = -128, 127
    algorithm = check_conv(x, filters, 255, stride=stride, pad=0 if stride == 1 else 1)
    assert algorithm.startswith(str(form))
    assert ("paired" in algorithm) == (channels * form.summed_taps >= 24)


@pytest.mark.parametrize(("channels", "algorithm"), [(224, "winograd 4x4"), (228, "winograd 2x2")])
def test_winograd_steps_aside_before_a_sum_overflows(monkeypatch, channels, algorithm):
    forms = [Form((size, size), (3, 3), is_whole=True) for size in (4, 2)]
    monkeypatch.setattr(dense, "faster_forms", lambda b, layer: forms)
    x, filters = (
        np.zeros((1, channels, 6, 6), np.uint8),
        np.full((16, channels, 3, 3), -128, np.int8),
    )
    assert check_conv(x, filters, 255).startswith(algorithm)


@every_target
@pytest.mark.parametrize("is_fed", [False, True])
def test_matrix_products_are_exact_above_two_to_the_24(target, rng, is_fed):
    g, x, y = Graph(), extreme(rng, np.uint8, 2, 7, 2051), extreme(rng, np.int8, 2051, 35)
    x[0], y[:, 0] = 255, 127
    g.op("MatMulInteger", g.feed(x), g.feed(y) if is_fed else y, g.feed(np.array(2, np.uint8)))
    expected = (x.astype(np.int64) - 2) @ y.astype(np.int64)
    assert expected[0, 0, 0] != int(np.float32(expected[0, 0, 0]))
    np.testing.assert_array_equal(g.session().run(None, g.feeds)[0], expected)


def test_a_zero_point_for_each_row(rng):
    g, x, y = Graph(), extreme(rng, np.int8, 5, 9), extreme(rng, np.uint8, 9, 4)
    rows, columns = extreme(rng, np.int8, 5), extreme(rng, np.uint8, 4)
    g.op("MatMulInteger", g.feed(x), y, rows, columns)
    expected = (x - rows[:, None].astype(np.int64)) @ (y - columns.astype(np.int64))
    np.testing.assert_array_equal(g.session().run(None, g.feeds)[0], expected)


def test_a_zero_point_of_another_length_is_refused(rng):
    g = Graph()
    x, y = extreme(rng, np.uint8, 5, 9), extreme(rng, np.int8, 9, 4)
    g.op("MatMulInteger", g.feed(x), y, "", np.zeros(3, np.int8))
    with pytest.raises(convolt.ConvoltError, match=r"MatMulInteger node .* shape \[3\]"):
        g.session().run(None, g.feeds)


@every_target
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_rounding_is_to_even_and_saturates(target, dtype):
    g, limits = Graph(), np.iinfo(dtype)
    special = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**24, -(2.0**23), -1.5 * 2**23, 1e-40]
    x = np.concatenate([np.arange(-1200, 1200) / 8, special]).astype(np.float32)
    g.op("QuantizeLinear", g.feed(x), np.array(0.25, np.float32), np.array(7, dtype))
    expected = np.fmin(np.fmax(np.rint(x.astype(np.float64) * 4) + 7, limits.min), limits.max)
    np.testing.assert_array_equal(g.session().run(None, g.feeds)[0], expected.astype(dtype))

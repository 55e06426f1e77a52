"""Layers whose channels would leave lanes idle, or whose sums are too long for a fast form."""

import numpy as np
import pytest

from tests.support.graphs import Graph
from tests.support.guarded import fenced


def image(g, *shape):
    return g.feed(fenced(g.random(*shape)))


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "groups", "algorithm"),
    [
        (255, 1, 1, 1, "planar pointwise"),
        (3, 19, 1, 1, "planar pointwise"),
        (15, 9, 1, 3, "planar pointwise"),
        (9, 9, 3, 9, "planar depthwise"),
        (5, 2, 3, 1, "planar direct"),
    ],
)
def test_light_layers_leave_a_planar_image_planar(
    target, inputs, outputs, kernel, groups, algorithm
):
    g = Graph()
    batch = 1 if 1 < groups < inputs else 2
    x, residual = image(g, batch, inputs, 5, 47), image(g, batch, outputs, 5, 47)
    y = g.conv(x, outputs, inputs // groups, kernel, kernel, group=groups, pads=(kernel // 2,) * 4)
    assert g.check(g.op("Relu", g.op("Add", y, residual))) == [algorithm]


def test_a_planar_layer_takes_weights_that_come_with_the_run():
    g = Graph()
    assert g.check(g.op("Conv", image(g, 1, 33, 70), image(g, 2, 33, 1))) == ["planar pointwise"]


def test_a_layer_follows_the_layout_of_its_residual():
    g = Graph()
    residual = g.last(g.input(1, 32, 4, 48))
    y = g.conv(g.input(1, 32, 4, 48), 32, 1, 3, 3, group=32, pads=(1,) * 4)
    assert "depthwise" in g.check(g.op("Add", y, residual))


def test_layers_that_read_one_image_share_its_copy():
    g = Graph()
    x = g.input(1, 64, 5, 5)
    y = g.op("Mul", g.conv(x, 64, 64, 3, 3), g.conv(x, 64, 64, 3, 3))
    assert g.check(g.op("GlobalMaxPool", y)).count("copy") == 1


@pytest.mark.parametrize(
    ("sizes", "kernel", "stride"), [((9, 11), 4, 2), ((9, 11), 2, 2), ((37,), 7, 3)], ids=str
)
def test_thin_transposed_layers_sum_their_windows(target, sizes, kernel, stride):
    g, rank = Graph(), len(sizes)
    x = image(g, 2, 21, *sizes)
    options = {"strides": [stride] * rank, "pads": [1] * rank + [0] * rank}
    weights, bias = g.weight(21, 1, *[kernel] * rank), g.random(1)
    y = g.op("Tanh", g.op("ConvTranspose", x, weights, bias, **options))
    assert "columns" in g.check(y)


@pytest.mark.parametrize("pads", [(0, 0), (200, 30)])
def test_long_windows_on_one_channel_are_pixels(target, pads):
    g = Graph()
    y = g.conv(image(g, 2, 1, 1500), 20, 1, 100, strides=(70,), pads=pads)
    assert any(name.startswith("pointwise") for name in g.check(y))


@pytest.mark.parametrize("is_constant", [False, True])
def test_nan_stays_local_when_rows_of_taps_are_joined(is_constant):
    g = Graph()
    x, weights = g.input(1, 6, 9, 20), g.weight(4, 6, 2, 7)
    given = weights if is_constant else g.feed(weights)
    y = g.op("Conv", g.last(x), given, pads=(1, 3, 0, 2), strides=(1, 2))
    g.check(y)
    g.feeds[x][0, 2, 4, 0] = np.nan
    assert np.isnan(g.session(y).run(None, g.feeds)[0]).sum() == 4 * 2 * 2


def test_a_planar_image_of_several_channels_is_read_in_place(target):
    g = Graph()
    y = g.conv(image(g, 2, 7, 9, 23), 24, 7, 2, 3, strides=(2, 2), pads=(1,) * 4)
    assert (g.check(y)[0] == "first layer") == (target.vector_bytes >= 32)


def test_an_odd_depth_to_one_channel_is_divided_for_a_fold():
    g = Graph()
    y = g.conv(g.last(g.input(2, 67, 5, 6)), 1, 67, 1, 1)
    assert g.check(g.op("Relu", y)).count("pointwise") == 2


def test_deep_layers_are_paired_in_chunks(target, spare_adders):
    g = Graph()
    y = g.conv(g.last(g.input(1, 800, 20)), 144, 800, 7)
    residual = g.input(1, 144, 14)
    assert g.check(g.op("Relu", g.op("Add", y, residual))).count("direct (paired)") == 3


@pytest.mark.parametrize(("sizes", "residual"), [((301,), 301), ((9, 6, 7), (9, 1, 1))], ids=str)
def test_taps_along_a_signal_or_a_depth_use_winograd(sizes, residual):
    g, flat = Graph(), len(sizes) - 1
    x = g.input(2, 64, *sizes)
    y = g.conv(x, 64, 64, 3, *[1] * flat, pads=[2, *[0] * flat, 0, *[0] * flat])
    y = g.op("Add", y, g.input(*np.ravel(residual)))
    assert any(name.startswith("winograd") for name in g.check(y))
    g.feeds[x][(1, 7, 4, *[2] * flat)] = np.nan
    assert np.isnan(g.session(y).run(None, g.feeds)[0]).sum() == 64 * 3


def test_slices_that_an_operand_does_not_let_merge_stay_direct():
    g = Graph()
    y = g.conv(g.input(2, 64, 9, 6, 7), 64, 64, 3, 1, 1)
    assert any(name.startswith("direct") for name in g.check(g.op("Add", y, g.input(6, 1))))


@pytest.mark.parametrize("batch", [1, 2])
def test_talking_heads_are_mixed_where_they_lie(batch):
    g = Graph()
    heads = g.op("Transpose", image(g, batch, 3, 5, 7), perm=[0, 2, 3, 1])
    mixed = g.op("Add", g.op("MatMul", heads, g.input(3, 2)), g.random(2))
    steps = g.session(y := g.op("Transpose", mixed, perm=[0, 3, 1, 2])).trace(g.feeds).steps
    assert g.check(y)[-1] == "matmul"
    assert all(np.prod(step.shape) <= 6 * batch for step in steps[:-1])

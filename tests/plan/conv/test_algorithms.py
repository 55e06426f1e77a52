"""Layers that the planner divides or rearranges to save arithmetic."""

import numpy as np
import pytest

from convolt.codegen import current_target
from tests.support.graphs import Graph


def uses(algorithms, name):
    return sum(algorithm.startswith(name) for algorithm in algorithms)


@pytest.mark.parametrize(
    ("kernel", "pads", "algorithm"),
    [
        ((7, 7), (3, 3, 3, 3), "winograd"),
        ((7, 7), (2, 3, 0, 1), "winograd"),
        ((6, 6), (2,) * 4, "winograd"),
        ((5, 5), (2,) * 4, "winograd"),
        ((3, 7, 7), (1, 3, 3) * 2, "winograd"),
        # Its phases would have whole taps of zeros, through which rounding would leak.
        ((5, 7), (0,) * 4, "first layer"),
    ],
)
def test_large_first_layers_with_stride_2_go_by_phases(target, kernel, pads, algorithm):
    g, depth = Graph(), len(kernel) - 2
    x = g.input(2, 3, *[3] * depth, 61, 70)
    y = g.conv(x, 64, 3, *kernel, strides=(*[1] * depth, 2, 2), pads=pads)
    assert uses(g.check(g.op("Relu", y)), algorithm) == 1


@pytest.mark.parametrize("row", [8, 9, 10, 11])
def test_nan_stays_local_with_stride_2(row):
    g = Graph()
    x = g.input(1, 128, 48, 48)
    y = g.conv(x, 128, 128, 3, 3, strides=(2, 2), pads=(1,) * 4)
    g.feeds[x][0, 5, row, row] = np.nan
    assert np.isnan(g.session(y).run(None, g.feeds)[0]).sum() == 128 * (1 + row % 2) ** 2


def test_nan_stays_local_in_a_first_layer():
    g = Graph()
    x = g.input(1, 3, 96, 96)
    y = g.conv(x, 64, 3, 7, 7, strides=(2, 2), pads=(3,) * 4)
    g.feeds[x][0, 1, 40, 41] = np.nan
    assert np.isnan(g.session(y).run(None, g.feeds)[0]).sum() == 64 * 3 * 4


def test_5x5_layers_use_winograd(target):
    g = Graph()
    y = g.conv(g.input(1, 48, 31, 30), 64, 48, 5, 5, pads=(2,) * 4)
    assert uses(g.check(y), "winograd") == 1


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(9, 16, 16), (3, 24, 20), (10, 32, 72)])
def test_grouped_layers_use_winograd(target, groups, inputs, outputs):
    g = Graph()
    x = g.input(2, groups * inputs, 27, 30)
    y = g.conv(x, groups * outputs, inputs, 3, 3, pads=(1,) * 4, group=groups)
    assert uses(g.check(g.op("Relu", y)), "winograd")


@pytest.mark.parametrize("strides", [(2, 2), (2, 1), (3, 2), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("pad", [0, 1])
def test_layers_with_stride_2_use_winograd(strides, pad):
    g, rank = Graph(), len(strides)
    x = g.last(g.input(2, 128, *[4] * (rank - 2), 45, 54))
    y = g.conv(x, 160, 128, *[3] * rank, pads=(pad,) * 2 * rank, strides=strides)
    assert uses(g.check(g.op("Relu", y)), "winograd") == 1


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("channels", "side"), [(512, 7), (256, 14), (384, 30)])
def test_deep_layers_give_the_same_bits_however_they_are_divided(channels, side, threads):
    g = Graph()
    y = g.conv(g.last(g.input(1, channels, side, side)), 200, channels, 3, 3, pads=(1,) * 4)
    assert uses(g.check(y), "winograd") == 1
    results = [g.session(y, threads=count).run(None, g.feeds)[0] for count in (2, threads)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("pads", [(0, 0, 0, 0), (4, 7, 4, 3)])
def test_small_subgrids_are_stacked_for_winograd(pads):
    g, size = Graph(), (32 - pads[0] - pads[2] + 1, 46 - pads[1] - pads[3] + 3)
    y = g.conv(g.input(2, 128, *size), 96, 128, 3, 3, dilations=(4, 6), pads=pads)
    assert 4 <= uses(g.check(g.op("Relu", y)), "winograd") <= 12


@pytest.mark.parametrize(("dilation", "stride", "layers"), [(12, 1, 9), (13, 2, 9), (24, 1, 1)])
def test_wide_dilations_go_tap_by_tap(dilation, stride, layers):
    g = Graph()
    x = g.last(g.input(2, 256, 17, 18))
    options = {"dilations": (dilation,) * 2, "pads": (dilation,) * 4, "strides": (stride,) * 2}
    y = g.op("Relu", g.conv(x, 200, 256, 3, 3, **options))
    assert uses(g.check(y), "pointwise") == layers


@pytest.mark.parametrize("groups", [1, 2, 32])
@pytest.mark.parametrize(
    ("sizes", "pads"),
    [((1, 1), (1,) * 4), ((1, 9), (2, 1, 0, 1)), ((2, 1), (0, 2, 1, 0)), ((1, 8, 8), (1,) * 6)],
)
def test_taps_that_only_meet_padding(groups, sizes, pads):
    g = Graph()
    x = g.input(2, 32, *sizes)
    g.check(g.conv(x, 32, 32 // groups, *[3] * len(sizes), pads=pads, group=groups))


def gated(g, batch, channels, side):
    x = g.last(g.input(batch, channels, side, side))
    return g.op("Mul", x, g.op("Sigmoid", g.op("GlobalAveragePool", x)))


@pytest.mark.parametrize(("channels", "filters"), [(200, 96), (72, 24), (35, 5), (32, 8)])
def test_a_gate_folds_into_a_pointwise_layer(target, channels, filters):
    g = Graph()
    y = g.conv(gated(g, 1, channels, 41), filters, channels, 1, 1)
    assert "elementwise" not in g.check(y)


PAIRED = {
    "pointwise": lambda g: g.conv(g.last(g.input(2, 100, 13, 11)), 200, 100, 1, 1),
    "direct": lambda g: g.conv(g.last(g.input(1, 50, 14, 13)), 170, 50, 2, 2, pads=(1, 0, 0, 1)),
    "matmul": lambda g: g.op("MatMul", g.input(3, 15, 101), g.weight(101, 203)),
    "winograd": lambda g: g.conv(g.last(g.input(1, 128, 22, 19)), 136, 128, 3, 3, pads=(1,) * 4),
}


@pytest.mark.parametrize("name", PAIRED)
def test_products_are_paired_where_adders_are_spare(target, spare_adders, name):
    g = Graph()
    algorithms = g.check(g.op("Relu", PAIRED[name](g)))
    assert uses([found for found in algorithms if found.endswith("(paired)")], name) == 1


def test_a_gate_folds_into_paired_products(target, spare_adders):
    g = Graph()
    algorithms = g.check(g.conv(gated(g, 1, 100, 9), 200, 100, 1, 1))
    assert "pointwise (paired)" in algorithms
    assert "elementwise" not in algorithms


@pytest.mark.parametrize("miss", ["batch", "window", "groups", "reader", "strided", "few"])
def test_other_gates(miss):
    g, channels = Graph(), 4 if miss == "few" else 64
    x = gated(g, 2 if miss == "batch" else 1, channels, 30)
    side, groups = 3 if miss == "window" else 1, 2 if miss == "groups" else 1
    options = {"strides": (2, 2), "pads": (1,) * 4} if miss == "strided" else {}
    y = g.conv(x, 48, channels // groups, side, side, group=groups, **options)
    g.check(y, *[x] * (miss == "reader"))


def test_nan_in_a_gate_stays_out_of_the_padding():
    g = Graph()
    gate = g.input(1, 32, 1, 1)
    y = g.conv(g.op("Mul", g.last(g.input(1, 32, 30, 30)), gate), 8, 32, 1, 1, pads=(1,) * 4)
    g.feeds[gate][0, 3] = np.nan
    assert np.isnan(g.session(y).run(None, g.feeds)[0]).sum() == 8 * 30 * 30


def test_a_thin_layer_leaves_its_activation_to_a_dense_step():
    g = Graph()
    y = g.op("Sigmoid", g.conv(g.last(g.input(1, 24, 80, 80)), 1, 24, 1, 1))
    assert g.check(y)[-2:] == ["pointwise", "elementwise"]


@pytest.mark.parametrize(("kernel", "pads"), [((14, 14), (0, 0, 0, 0)), ((3, 16), (1, 0, 2, 0))])
def test_patch_embeddings_are_products(target, kernel, pads):
    g = Graph()
    y = g.conv(g.input(2, 3, 45, 50), 70, 3, *kernel, strides=kernel, pads=pads)
    assert g.check(y)[0].startswith("direct")


@pytest.mark.parametrize(("channels", "stride"), [(1, 1), (3, 2)])
def test_blurs_of_a_few_channels(channels, stride):
    g = Graph()
    options = {"group": channels, "pads": (5, 4, 3, 5), "strides": (stride, stride)}
    y = g.conv(g.input(2, channels, 13, 37), channels, 1, 9, 11, **options)
    assert "depthwise" in g.check(g.op("Relu", y))


@pytest.mark.parametrize("is_read_later", [False, True])
@pytest.mark.parametrize("pixels", [1, 23, 301, 404])
def test_a_residual_is_overwritten_only_when_it_is_dead(spare_adders, pixels, is_read_later):
    g = Graph()
    x = g.input(1, 40, 1, pixels)
    skip = g.op("Relu", g.op("Conv", x, g.weight(70, 40, 1, 1)))
    for _ in range(2):
        middle = g.op("Relu", g.op("Conv", skip, g.weight(20, 70, 1, 1)))
        total = g.op("Add", g.op("Conv", middle, g.weight(70, 20, 1, 1)), skip)
        skip = g.op("Concat", total, skip, axis=3) if is_read_later else total
    g.op("Conv", skip, g.weight(8, 70, 1, 1))
    g.check()


@pytest.mark.parametrize("shape", [(1, 7, 7), (1, 8, 7), (2, 4, 8), (1, 4, 13), (3, 4, 4)])
@pytest.mark.parametrize(("channels", "filters"), [(160, 192), (129, 203)])
def test_filters_of_a_small_map_are_transformed_late(shape, channels, filters):
    g = Graph()
    x = g.input(shape[0], channels, *shape[1:])
    g.op("Relu", g.conv(x, filters, channels, 3, 3, pads=[1] * 4))
    is_late = "winograd 4x4 (late)" in g.check()
    assert is_late == (current_target().vector_bytes == 64)

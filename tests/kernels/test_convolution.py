import itertools

import numpy as np
import pytest

from convolt.geometry import Window
from convolt.kernels.direct import direct
from convolt.kernels.mapped import Formula
from convolt.kernels.sliding import fits_in_lanes, pack_sliding, sliding
from convolt.kernels.stem import stem
from convolt.kernels.tile import Panels, tile_rows
from convolt.kernels.winograd import pack_winograd, winograd
from tests.support import oracles
from tests.support.guarded import Output, around, given, small_integers

# kernel, strides, dilations, pads
WINDOWS = [
    ((3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
    ((3, 3), (2, 2), (1, 1), (0, 1, 2, 1)),
    ((2, 5), (1, 1), (3, 2), (4, 4, 0, 5)),
    ((4,), (3,), (1,), (3, 1)),
    ((2, 3, 3), (2, 1, 2), (1, 1, 1), (1, 1, 1, 0, 1, 1)),
]


def image(rng, rank, width, channels):
    return small_integers(rng, 2, *(3, 5)[3 - rank :], width, channels)


def bias_residual_relu(rng, exact):
    """Return the usual epilogue, and what it makes of the exact convolution."""
    bias, residual = small_integers(rng, exact.shape[-1]), small_integers(rng, *exact.shape)
    formula = Formula().then("Add", given(bias)).then("Add", given(residual)).then("Relu")
    return formula, np.maximum(exact + bias + residual, 0)


@pytest.mark.parametrize("is_packed", [True, False])
def test_matrix_product_at_tile_edges(target, rng, is_packed):
    widest = Panels.derive(target, 1024)
    heights = around(tile_rows(target, widest, 10_000))
    for rows, columns in itertools.product(
        [*heights, 301], [*around(widest.width), target.lanes() + 1]
    ):
        depth = int(rng.integers(1, 10))
        x, y = small_integers(rng, 2, rows, depth), small_integers(rng, 2, depth, columns)
        formula, expected = bias_residual_relu(rng, x @ y)
        panels, out = Panels.derive(target, columns), Output(2, rows, columns)
        weights = panels.pack(y) if is_packed else panels.view(given(y))
        call = direct(target, [given(x)], weights, panels, out.mapped(formula), is_packed=is_packed)
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{rows=} {columns=}")


@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS)
def test_direct_over_two_sources(target, rng, kernel, strides, dilations, pads):
    window = Window(kernel, strides, dilations)
    for width, count in itertools.product((1, 6, 13), (target.lanes() - 1, 4 * target.lanes() + 1)):
        x, filters = image(rng, len(kernel), width, 7), small_integers(rng, count, 7, *kernel)
        formula, expected = bias_residual_relu(
            rng, oracles.conv(x, filters, strides, dilations, pads)
        )
        by_source = [
            np.moveaxis(part, (0, 1), (-1, -2)).reshape(-1, count)
            for part in np.split(filters, [2], 1)
        ]
        panels, out = Panels.derive(target, count), Output(*expected.shape)
        sources = [given(part[None]) for part in np.split(x, [2], -1)]
        result = out.mapped(formula).viewed(lambda t: t.with_axis(0))
        weights = panels.pack(np.concatenate(by_source)[None])
        call = direct(target, sources, weights, panels, result, window, pads[: len(kernel)])
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {count=}")


@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS)
def test_first_layer(target, rng, kernel, strides, dilations, pads):
    window = Window(kernel, strides, dilations)
    for width, count in itertools.product((1, 17, 333), (target.lanes(), 4 * target.lanes() + 1)):
        x, filters = image(rng, len(kernel), width, 3), small_integers(rng, count, 3, *kernel)
        formula, expected = bias_residual_relu(
            rng, oracles.conv(x, filters, strides, dilations, pads)
        )
        panels, out = Panels.derive(target, count), Output(*expected.shape)
        planar = given(np.moveaxis(x, -1, 1)).move_axis(1, -1)
        weights = panels.pack(filters.reshape(count, -1).T[None])
        call = stem(
            target, planar, weights, panels, out.mapped(formula), window, pads[: len(kernel)]
        )
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {count=}")


@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "pads"),
    [*WINDOWS, ((2, 51), (1, 1), (1, 1), (0, 25, 1, 25))],
)
def test_depthwise_and_small_groups(target, rng, group_size, kernel, strides, dilations, pads):
    assert fits_in_lanes(target, group_size, group_size)
    window = Window(kernel, strides, dilations)
    for width, channels in itertools.product(around(8), (2, 2 * target.lanes() + 2)):
        x, filters = (
            image(rng, len(kernel), width, channels),
            small_integers(rng, channels, group_size, *kernel),
        )
        exact = oracles.conv(x, filters, strides, dilations, pads, channels // group_size)
        formula, expected = bias_residual_relu(rng, exact)
        out, weights = Output(*expected.shape), pack_sliding(target, filters)
        call = sliding(
            target, "convolve", given(x), out.mapped(formula), window, pads[: len(kernel)], weights
        )
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {channels=}")


@pytest.mark.parametrize(
    ("operation", "combine", "fill"), [("max", np.max, -np.inf), ("sum", np.sum, 0)]
)
@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS)
def test_pooling(target, rng, operation, combine, fill, kernel, strides, dilations, pads):
    window = Window(kernel, strides, dilations)
    for width, channels in itertools.product(around(8), (1, target.lanes() + 1)):
        x = image(rng, len(kernel), width, channels)
        x.flat[x.size // 2] = np.nan
        expected = combine([seen for _, seen in oracles.taps(x, *window, pads, fill)], axis=0)
        out = Output(*expected.shape)
        call = sliding(target, operation, given(x), out.mapped(), window, pads[: len(kernel)])
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {channels=}")


def winograd_call(target, size, x, filters, pads, out):
    window, panels = Window.checked(filters.shape[2:]), Panels.derive(target, len(filters))
    sources = [given(part) for part in np.split(x, [3], -1)]
    weights = pack_winograd(filters, size, panels)
    return winograd(target, sources, weights, panels, out, window, pads[: x.ndim - 2])


@pytest.mark.parametrize("size", [2, 4, 6])
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 2, 1, 0), (1, 1, 1, 1, 1, 1)])
def test_winograd_at_tile_edges(target, rng, size, pads):
    rank = len(pads) // 2
    for width, count in itertools.product([*around(size), 70], (4 * target.lanes() + 1,)):
        x, filters = (
            image(rng, rank, width, target.lanes() + 4),
            small_integers(rng, count, target.lanes() + 4, *[3] * rank),
        )
        exact = oracles.conv(x, filters, (1,) * rank, (1,) * rank, pads)
        formula, expected = bias_residual_relu(rng, exact)
        out = Output(*expected.shape)
        actual = out.after(winograd_call(target, size, x, filters, pads, out.mapped(formula)))
        np.testing.assert_allclose(
            actual, expected, atol=2e-5 * np.abs(exact).max(), err_msg=f"{width=}"
        )


@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_winograd_doubts_wherever_a_bad_value_stands(target, rng, poison):
    filters = np.full((4, 4, 3, 3), 100, np.float32)
    for y, x in np.ndindex(6, 6):
        pixels, out = small_integers(rng, 1, 6, 6, 4), Output(1, 4, 4, 4)
        pixels[0, y, x, 3] = poison
        call = winograd_call(target, 4, pixels, filters, (0, 0), out.mapped(Formula().then("Relu")))
        out.after(call, is_sound=False)

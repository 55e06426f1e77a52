import itertools

import numpy as np
import pytest

from convolt.geometry import Window
from convolt.kernels.conv.direct import direct, matrix_product
from convolt.kernels.conv.groups import Groups
from convolt.kernels.conv.phases import split_phases
from convolt.kernels.conv.planar_depthwise import planar_depthwise
from convolt.kernels.conv.sliding import (
    SlidingFilters,
    SlidingSchedule,
    pack_sliding,
    sliding,
)
from convolt.kernels.conv.stem import stem
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.conv.winograd.kernel import winograd
from convolt.kernels.conv.winograd.weights import pack_winograd
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.products import PRODUCTS, Fma, Problem
from convolt.kernels.products.packing import UnfitWeightsError, pack_panels
from convolt.kernels.products.paired import Paired
from convolt.kernels.products.tile import Panels, tile_rows
from convolt.plan.products import pack_matrices
from convolt.runtime import Status
from tests.support import oracles
from tests.support.guarded import Output, around, given, small_integers

# kernel, strides, dilations, pads
FLOAT_PRODUCTS = [kind for kind in PRODUCTS if not (kind.dot or kind.precision)]
WINDOWS = [
    ((3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
    ((3, 3), (2, 2), (1, 1), (0, 1, 2, 1)),
    ((2, 5), (1, 1), (3, 2), (4, 4, 0, 5)),
    ((4,), (3,), (1,), (3, 1)),
    ((2, 3, 3), (2, 1, 2), (1, 1, 1), (1, 1, 1, 0, 1, 1)),
]


def image(rng, rank, width, channels):
    return small_integers(rng, 2, *(3, 5)[3 - rank :], width, channels)


def packed(setup, panels, matrices):
    return pack_panels(setup, panels, [given(matrices)])


def fitted(kind, setup, depth, channels):
    return kind.fitted(setup, Problem(depth, channels, pixels=1000, is_fixed=True))


def product_call(setup, product, sources, matrices, out, *window):
    weights = pack_matrices(setup, product, given(matrices))
    return direct(setup, product, sources, weights, out, *window)


def in_two_sources(x, filters):
    """Return an image split after its second channel, and the filters as a matrix in that order."""
    parts = [
        np.moveaxis(part, (0, 1), (-1, -2)).reshape(-1, len(filters))
        for part in np.split(filters, [2], 1)
    ]
    return [given(part[None]) for part in np.split(x, [2], -1)], np.concatenate(parts)[None]


def bias_residual_relu(rng, exact):
    """Return the usual epilogue, and what it makes of the exact convolution."""
    bias, residual = small_integers(rng, exact.shape[-1]), small_integers(rng, *exact.shape)
    formula = Formula().then("Add", given(bias)).then("Add", given(residual)).then("Relu")
    return formula, np.maximum(exact + bias + residual, 0)


@pytest.mark.parametrize("is_packed", [True, False])
def test_matrix_product_at_tile_edges(setup, rng, is_packed):
    widest = Panels.derive(setup, 1024)
    heights = around(tile_rows(setup, widest, 10_000))
    for rows, columns in itertools.product(
        [*heights, 301], [*around(widest.width), setup.lanes() + 1]
    ):
        depth = int(rng.integers(1, 10))
        x, y = small_integers(rng, 2, rows, depth), small_integers(rng, 2, depth, columns)
        formula, expected = bias_residual_relu(rng, x @ y)
        product, out = Fma(Panels.derive(setup, columns)), Output(2, rows, columns)
        if is_packed:
            call = product_call(setup, product, [given(x)], y, out.mapped(formula))
        else:
            call = matrix_product(setup, given(x), given(y), out.mapped(formula))
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{rows=} {columns=}")


@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS)
def test_direct_over_two_sources(setup, rng, kernel, strides, dilations, pads):
    window = Window(kernel, strides, dilations)
    for width, count in itertools.product((1, 6, 13), (setup.lanes() - 1, 4 * setup.lanes() + 1)):
        x, filters = image(rng, len(kernel), width, 7), small_integers(rng, count, 7, *kernel)
        formula, expected = bias_residual_relu(
            rng, oracles.conv(x, filters, strides, dilations, pads)
        )
        panels, out = Panels.derive(setup, count), Output(*expected.shape)
        sources, matrix = in_two_sources(x, filters)
        result = out.mapped(formula).viewed(lambda t: t.with_axis(0))
        call = product_call(
            setup, Fma(panels), sources, matrix, result, window, pads[: len(kernel)]
        )
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {count=}")


@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS)
def test_first_layer(setup, rng, kernel, strides, dilations, pads):
    window = Window(kernel, strides, dilations)
    for width, count in itertools.product((1, 17, 333), (setup.lanes(), 4 * setup.lanes() + 1)):
        x, filters = image(rng, len(kernel), width, 3), small_integers(rng, count, 3, *kernel)
        formula, expected = bias_residual_relu(
            rng, oracles.conv(x, filters, strides, dilations, pads)
        )
        panels, out = Panels.derive(setup, count), Output(*expected.shape)
        planar = given(np.moveaxis(x, -1, 1)).move_axis(1, -1)
        weights = packed(setup, panels, filters.reshape(count, -1).T[None])
        call = stem(
            setup, planar, weights, panels, out.mapped(formula), window, pads[: len(kernel)]
        )
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {count=}")


@pytest.mark.parametrize("groups", [Groups(1, 1), Groups(2, 2)], ids=str)
@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "pads"),
    [*WINDOWS, ((2, 67), (1, 1), (1, 1), (0, 33, 1, 33))],
)
def test_depthwise_and_small_groups(setup, rng, groups, kernel, strides, dilations, pads):
    window, group_size = Window(kernel, strides, dilations), groups.inputs
    for width, channels in itertools.product(around(8), (2, 2 * setup.lanes() + 2)):
        x, filters = (
            image(rng, len(kernel), width, channels),
            small_integers(rng, channels, group_size, *kernel),
        )
        exact = oracles.conv(x, filters, strides, dilations, pads, channels // group_size)
        formula, expected = bias_residual_relu(rng, exact)
        out, weights = Output(*expected.shape), pack_sliding(setup, given(filters), groups)
        source, before = given(x), pads[: len(kernel)]
        schedule = SlidingSchedule.derive(setup, source, expected.shape, window, before, groups)
        weights = SlidingFilters(weights, groups, schedule)
        call = sliding(setup, "convolve", source, out.mapped(formula), window, before, weights)
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {channels=}")


@pytest.mark.parametrize("sizes", [(1, 2), (1, 3), (2, 1), (3, 3), (2, 32)], ids=str)
def test_multipliers_and_groups_that_leave_lanes_idle(setup, rng, sizes):
    groups, window = Groups(*sizes), Window((3, 2), (1, 1), (1, 1))
    for count in around(groups.per_vector(setup.lanes())):
        x = image(rng, 2, 9, count * groups.inputs)
        x[0, 1, 1, -1] = np.nan
        filters = small_integers(rng, count * groups.outputs, groups.inputs, *window.kernel)
        formula, expected = bias_residual_relu(
            rng, oracles.conv(x, filters, *window[1:], (1,) * 4, count)
        )
        out, source = Output(*expected.shape), given(x)
        schedule = SlidingSchedule.derive(setup, source, expected.shape, window, (1, 1), groups)
        weights = SlidingFilters(pack_sliding(setup, given(filters), groups), groups, schedule)
        call = sliding(setup, "convolve", source, out.mapped(formula), window, (1, 1), weights)
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{count=}")


@pytest.mark.parametrize(
    ("operation", "combine", "fill"), [("max", np.max, -np.inf), ("sum", np.sum, 0)]
)
@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS)
def test_pooling(setup, rng, operation, combine, fill, kernel, strides, dilations, pads):
    window = Window(kernel, strides, dilations)
    for width, channels in itertools.product(around(8), (1, setup.lanes() + 1)):
        x = image(rng, len(kernel), width, channels)
        x.flat[x.size // 2] = np.nan
        expected = combine([seen for _, seen in oracles.taps(x, *window, pads, fill)], axis=0)
        out = Output(*expected.shape)
        call = sliding(setup, operation, given(x), out.mapped(), window, pads[: len(kernel)])
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{width=} {channels=}")


@pytest.mark.parametrize("depth", [8, 24, 30])
def test_few_channels_fold_the_depth_into_lanes(setup, rng, depth):
    lanes, folds = setup.lanes(), set()
    for rows, columns in itertools.product((1, 23), (1, 2, lanes // 2, lanes - 1, lanes * 3 // 2)):
        x, y = small_integers(rng, 1, rows, depth), small_integers(rng, 1, depth, columns)
        formula, expected = bias_residual_relu(rng, x @ y)
        panels, out = (
            Panels.derive(setup, columns).folded(setup, columns, depth),
            Output(1, rows, columns),
        )
        call = product_call(setup, Fma(panels), [given(x)], y, out.mapped(formula))
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{rows=} {columns=}")
        folds.add(panels.fold)
    assert max(folds) > 1


def paired_product(setup, x, y, status=Status.OK):
    product, out = fitted(Paired, setup, *y.shape), Output(1, len(x), y.shape[-1])
    return out.after(product_call(setup, product, [given(x[None])], y[None], out.mapped()), status)[
        0
    ]


def test_paired_product_at_tile_edges(setup, rng):
    lanes = setup.lanes()
    for depth, columns in itertools.product(
        [2, 4, 5, *around(3 * lanes)[1:]], (2 * lanes, 3 * lanes, 4 * lanes + 1)
    ):
        for rows in (9, 10, 11, 203):
            x, y = (
                rng.standard_normal((rows, depth), np.float32),
                rng.standard_normal((depth, columns), np.float32),
            )
            y += np.sign(y) / 8  # of so few channels, a filter may ignore none
            np.testing.assert_allclose(
                paired_product(setup, x, y),
                x.astype(np.float64) @ y,
                atol=4e-5,
                err_msg=f"{rows=} {depth=} {columns=}",
            )


def test_paired_product_is_accurate_whatever_the_scales(setup, rng):
    pixels, inputs, filters = (10 ** rng.uniform(-4, 4, size) for size in ((40, 1), (1000,), (64,)))
    x = np.float32(np.abs(rng.standard_normal((40, 1000))) * pixels * inputs)
    y = np.float32(rng.standard_normal((1000, 64)) / inputs[:, None] * filters)
    x[3], y[:, 5], y[7] = 0, 0, 0
    errors = (paired_product(setup, x, y) - x.astype(np.float64) @ y) / pixels / filters
    assert np.abs(errors).max() < 1e-5 * np.sqrt(1000)


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_paired_product_reports_what_it_cannot_scale(setup, rng, poison):
    x, y = (rng.standard_normal(shape, np.float32) for shape in ((25, 50), (50, 32)))
    x[24, 49] = poison
    paired_product(setup, x, y, Status.OUT_OF_RANGE)


@pytest.mark.parametrize("weights", [np.eye(64) * 0.3, np.full((64, 64), np.inf)])
def test_sparse_or_infinite_weights_are_not_paired(setup, weights):
    with pytest.raises(UnfitWeightsError):
        paired_product(setup, np.ones((10, 64), np.float32), weights.astype(np.float32))


@pytest.mark.parametrize("kind", FLOAT_PRODUCTS)
@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS)
def test_every_product_convolves_two_sources(setup, rng, kind, kernel, strides, dilations, pads):
    x, filters = image(rng, len(kernel), 13, 21), rng.standard_normal((33, 21, *kernel), np.float32)
    formula, expected = bias_residual_relu(rng, oracles.conv(x, filters, strides, dilations, pads))
    product, out = fitted(kind, setup, filters[0].size, 33), Output(*expected.shape)
    sources, matrix = in_two_sources(x, filters)
    result, window = (
        out.mapped(formula).viewed(lambda t: t.with_axis(0)),
        Window(kernel, strides, dilations),
    )
    call = product_call(setup, product, sources, matrix, result, window, pads[: len(kernel)])
    np.testing.assert_allclose(out.after(call), expected, atol=2e-4)


@pytest.mark.parametrize(("kernel", "strides", "dilations", "pads"), WINDOWS[:3])
def test_planar_depthwise(setup, rng, kernel, strides, dilations, pads):
    for height, width in itertools.product((3, 4, 9), [*around(setup.lanes()), 70]):
        x, filters = small_integers(rng, 2, height, width, 3), small_integers(rng, 3, 1, *kernel)
        formula, expected = bias_residual_relu(
            rng, np.moveaxis(oracles.conv(x, filters, strides, dilations, pads, 3), -1, 1)
        )
        out, window = Output(*expected.shape), Window(kernel, strides, dilations)
        call = planar_depthwise(
            setup,
            given(np.moveaxis(x, -1, 1)),
            given(filters[:, 0]),
            out.mapped(formula),
            window,
            pads[:2],
        )
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{height=} {width=}")


def winograd_call(setup, sizes, x, filters, pads, out, kind=Fma, split=2):
    window, sources = Window.checked(filters.shape[2:]), list(map(given, np.split(x, [split], -1)))
    form, product = Form(sizes, window.kernel), fitted(kind, setup, *filters.shape[1::-1])
    weights = pack_winograd(setup, given(filters[None]), form, product)
    return winograd(setup, form, product, sources, weights, out, window, pads[: x.ndim - 2])


@pytest.mark.parametrize("size", [(2, 2), (4, 4), (2, 4), (1, 2), (4, 1)], ids=str)
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 2, 1, 0), (1, 1, 1, 1, 1, 1)])
def test_winograd_at_tile_edges(setup, rng, size, pads):
    rank = len(pads) // 2
    for width, count in itertools.product([*around(max(size)), 70], (4 * setup.lanes() + 1,)):
        x, filters = (
            image(rng, rank, width, setup.lanes() + 4),
            rng.standard_normal((count, setup.lanes() + 4, *[3] * rank), np.float32),
        )
        exact = oracles.conv(x, filters, (1,) * rank, (1,) * rank, pads)
        formula, expected = bias_residual_relu(rng, exact)
        out = Output(*expected.shape)
        actual = out.after(winograd_call(setup, size, x, filters, pads, out.mapped(formula)))
        np.testing.assert_allclose(
            actual, expected, atol=2e-5 * np.abs(exact).max(), err_msg=f"{width=}"
        )


@pytest.mark.parametrize(
    ("size", "taps"), [((3, 3), (4, 4)), ((2, 2), (5, 5)), ((1, 4), (2, 3))], ids=str
)
def test_winograd_with_larger_kernels(setup, rng, size, taps):
    for width in (*around(size[1]), 40):
        x, filters = image(rng, 2, width, 9), rng.standard_normal((21, 9, *taps), np.float32)
        exact = oracles.conv(x, filters, (1, 1), (1, 1), (2, 1, 1, 3))
        out = Output(*exact.shape)
        actual = out.after(winograd_call(setup, size, x, filters, (2, 1), out.mapped()))
        np.testing.assert_allclose(actual, exact, atol=2e-5 * np.abs(exact).max())


@pytest.mark.parametrize("size", [(1, 2), (4, 4)], ids=str)
@pytest.mark.parametrize("rank", [2, 3])
def test_paired_winograd_at_strip_edges(setup, rng, size, rank):
    lanes = setup.lanes()
    filters = rng.standard_normal((2 * lanes + 3, 2 * lanes, *[3] * rank), np.float32)
    for width in (1, 5, 9, 70):
        x = image(rng, rank, width, 2 * lanes)
        exact = oracles.conv(x, filters, (1,) * rank, (1,) * rank, (1,) * 2 * rank)
        formula, expected = bias_residual_relu(rng, exact)
        out = Output(*expected.shape)
        call = winograd_call(
            setup, size, x, filters, (1,) * rank, out.mapped(formula), Paired, lanes
        )
        np.testing.assert_allclose(out.after(call), expected, atol=2e-5 * np.abs(exact).max())


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_phases_become_channels(setup, rng, channels):
    pitch = -(-4 * channels // setup.lanes()) * setup.lanes()
    for height, width in itertools.product((1, 4, 5), around(2 * setup.lanes())):
        x = small_integers(rng, 2, channels, height, width)
        even = np.pad(x, ((0, 0), (0, 0), (0, height % 2), (0, width % 2)))
        squares = even.reshape(2, channels, -1, 2, (width + 1) // 2, 2).transpose(0, 2, 4, 1, 3, 5)
        out = Output(*squares.shape[:3], pitch)
        result = out.mapped().tensor.slice(3, 0, 4 * channels)
        actual = out.after(split_phases(setup, given(x).move_axis(1, -1), result))
        np.testing.assert_array_equal(actual[..., : 4 * channels].reshape(squares.shape), squares)


@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_winograd_reports_wherever_a_bad_value_stands(setup, rng, poison):
    filters = rng.uniform(50, 100, (4, 4, 3, 3)).astype(np.float32)
    for y, x in np.ndindex(6, 6):
        pixels, out = small_integers(rng, 1, 6, 6, 4), Output(1, 4, 4, 4)
        pixels[0, y, x, 3] = poison
        call = winograd_call(
            setup, (4, 4), pixels, filters, (0, 0), out.mapped(Formula().then("Relu"))
        )
        out.after(call, Status.OUT_OF_RANGE)

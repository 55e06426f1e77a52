"""im2col and col2im on arrays, plain and fractal."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convolt
from tests.support import oracles
from tests.support.arrays import RNG, are_adjoint, normal
from tests.support.guarded import fenced, small_integers


def channels_last(x):
    return np.moveaxis(fenced(np.moveaxis(x, 1, -1).copy()), -1, 1)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_im2col_and_col2im(rank, channels_last):
    x, kernel = normal(2, *(5, 6, 7)[:rank], 3), (2, 3, 2)[:rank]
    seen = np.stack(
        [
            tap
            for _, tap in oracles.taps(x, kernel, (2,) * rank, (1,) * rank, [0] * rank + [2] * rank)
        ],
        -2,
    )
    seen = seen.reshape(2, -1, *seen.shape[-2:])
    expected = (
        seen.reshape(2, seen.shape[1], -1)
        if channels_last
        else seen.transpose(0, 3, 2, 1).reshape(2, -1, seen.shape[1])
    )
    options, size = (
        {"stride": 2, "padding": (0, 2) * rank, "channels_last": channels_last},
        x.shape[1:-1],
    )
    x = x if channels_last else np.moveaxis(x, -1, 1)
    np.testing.assert_array_equal(convolt.im2col(x, kernel, **options), expected)
    dy = normal(*expected.shape)
    assert are_adjoint(expected, dy, x, convolt.col2im(dy, size, kernel, **options))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_fractal_layout_by_its_definition(dtype):
    x = RNG.integers(0, 256, (2, 2, 7, 9, 16 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    padded = np.pad(x, ((0, 0), (0, 0), (2, 0), (1, 3), (0, 0)))
    expected = np.zeros((2, 3, 12, 16, 16), dtype)
    for c1, i, j, ho, wo in np.ndindex(2, 3, 2, 7, 6):
        block, row = divmod(ho * 6 + wo, 16)
        expected[:, block, (c1 * 3 + i) * 2 + j, row] = padded[:, c1, ho + i, wo * 2 + j]
    assert (
        convolt.im2col_fractal(x, (3, 2), stride=(1, 2), padding=(2, 0, 1, 3)).tobytes()
        == expected.tobytes()
    )


def test_fractal_columns_times_blocked_weights_are_the_convolution():
    x, w, options = (
        normal(2, 20, 7, 9),
        normal(5, 20, 3, 2),
        {"stride": (1, 2), "padding": (2, 0, 1, 3)},
    )
    blocked = convolt.to_blocked(x)
    np.testing.assert_array_equal(convolt.from_blocked(blocked, 20), x)
    columns = convolt.im2col_fractal(blocked, (3, 2), **options)
    products = np.einsum("nbkrc,okc->nobr", columns, convolt.to_blocked(w).reshape(5, -1, 16))
    np.testing.assert_allclose(
        products.reshape(2, 5, -1)[..., :42].reshape(2, 5, 7, 6), convolt.conv(x, w, **options)
    )
    dy = normal(*columns.shape)
    assert are_adjoint(columns, dy, blocked, convolt.col2im_fractal(dy, (7, 9), (3, 2), **options))


@pytest.mark.parametrize(
    ("size", "kernel", "options"),
    [
        ((7, 6), (3, 3), {"padding": 1}),
        ((19, 35), (3, 2), {"stride": 2, "padding": (2, 3), "dilation": (1, 3)}),
        ((20, 33), (2, 5), {"stride": (3, 1), "padding": (0, 2), "dilation": 2}),
        ((90, 101), (3, 3), {"stride": 3, "padding": 1}),  # too large for one table
        ((150, 130), (3, 3), {"padding": 1}),  # several bands
        ((21, 70), (5, 2), {"stride": (4, 2), "padding": (9, 20), "dilation": (6, 1)}),
        ((4, 5), (3, 3), {}),  # a plane is shorter than a vector
    ],
)
def test_planar_windows_are_exact_and_stay_inside(target, rng, size, kernel, options):
    x = fenced(small_integers(rng, 2, 3, *size))
    x[0, 1, 2, 3] = np.nan
    columns = F.unfold(torch.from_numpy(x), kernel, **options)
    for image in (x, channels_last(x)):
        np.testing.assert_array_equal(convolt.im2col(image, kernel, **options), columns)
    folded = convolt.col2im(fenced(columns.numpy()), size, kernel, **options)
    np.testing.assert_array_equal(folded, F.fold(columns, size, kernel, **options))


@pytest.mark.parametrize(
    ("side", "width", "dtype"),
    [(4, 4 * 19, np.float32), (5, 5 * 3 + 2, np.float64), (3, 3 * 1030, np.float32)],
)
def test_patches_are_exact_and_stay_inside(target, rng, side, width, dtype):
    x = fenced(rng.standard_normal((2, 3, 2 * side, width)).astype(dtype))
    columns = F.unfold(torch.from_numpy(x), side, stride=side)
    for image in (x, channels_last(x)):
        out = fenced(np.zeros(columns.shape, dtype))
        np.testing.assert_array_equal(convolt.im2col(image, side, stride=side, out=out), columns)
    out = fenced(np.full_like(x, np.nan))
    convolt.col2im(fenced(columns.numpy()), x.shape[2:], side, stride=side, out=out)
    np.testing.assert_array_equal(out, F.fold(columns, x.shape[2:], side, stride=side))

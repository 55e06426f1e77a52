"""Convolution on arrays, and its gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import convolt
from convolt.geometry import conv_shape
from tests.support import oracles
from tests.support.arrays import are_adjoint, normal


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (24, 1), (24, 24), (24, 2)])
def test_conv_in_every_type(target, dtype, channels, groups):
    x, w = (
        normal(2, 18, 17, channels, dtype=dtype),
        normal(24, channels // groups, 3, 3, dtype=dtype),
    )
    expected = oracles.conv(x, w, (1, 1), (1, 1), (0, 2, 1, 3), groups)
    options = {"padding": (0, 1, 2, 3), "groups": groups}
    tolerance = {np.float16: 1e-3, np.float32: 1e-5, np.float64: 1e-13}[dtype] * np.abs(
        expected
    ).max()
    planar = convolt.conv(np.ascontiguousarray(np.moveaxis(x, -1, 1)), w, **options)
    for y in (
        convolt.conv(x, w, channels_last=True, **options),
        convolt.Conv(w, channels_last=True, **options)(x),
        np.moveaxis(planar, 1, -1),
    ):
        assert y.dtype == dtype
        np.testing.assert_allclose(y, expected, atol=tolerance)


@given(st.data(), st.booleans())
def test_conv_transpose_and_its_gradients(data, channels_last):
    draw, rank = data.draw, data.draw(st.integers(1, 3))
    stride, dilation, kernel, groups = (draw(st.integers(1, 3)) for _ in range(4))
    options = {
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "padding": draw(st.integers(0, kernel - 1)),
    }
    extra = draw(st.integers(0, max(stride, dilation) - 1))
    x, w, bias = (
        normal(2, 2 * groups, *[4] * rank),
        normal(2 * groups, 3, *[kernel] * rank),
        normal(3 * groups),
    )
    expected = getattr(F, f"conv_transpose{rank}d")(
        *map(torch.tensor, (x, w, bias)), output_padding=extra, **options
    ).numpy()
    x, expected = (np.moveaxis(a, 1, -1).copy() if channels_last else a for a in (x, expected))
    options["channels_last"] = channels_last
    np.testing.assert_allclose(
        convolt.conv_transpose(x, w, bias, output_padding=extra, **options), expected, atol=1e-12
    )
    y, dy = convolt.conv_transpose(x, w, output_padding=extra, **options), normal(*expected.shape)
    assert are_adjoint(y, dy, x, convolt.conv_transpose_grad_input(dy, w, x.shape, **options))
    assert are_adjoint(y, dy, w, convolt.conv_transpose_grad_weights(dy, x, w.shape, **options))
    assert are_adjoint(
        expected - y, dy, bias, convolt.conv_grad_bias(dy, channels_last=channels_last)
    )


@pytest.mark.parametrize("padding", ["same", "SAME_LOWER", "valid", ((0, 3), (2, 1))])
def test_conv_gradients_are_adjoints(padding):
    x, w, options = (
        normal(2, 9, 8, 4),
        normal(6, 2, 2, 3),
        {"stride": (2, 3), "padding": padding, "groups": 2, "channels_last": True},
    )
    y = convolt.conv(x, w, **options)
    dy = normal(*conv_shape(x.shape, w.shape, **options).output)
    assert are_adjoint(y, dy, x, convolt.conv_grad_input(dy, w, x.shape, **options))
    assert are_adjoint(y, dy, w, convolt.conv_grad_weights(dy, x, w.shape, **options))


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("count", [24, 96, 112])
def test_schedules_and_threads_never_change_the_bits(target, kernel, count):
    x, w = (
        normal(1, 20, 20, 96, dtype=np.float32),
        normal(count, 96, kernel, kernel, dtype=np.float32),
    )
    layer = convolt.Conv(w, channels_last=True)
    schedules = [
        None,
        convolt.Schedule(tile_rows=3, tile_vectors=1),
        convolt.Schedule(tile_vectors=4, claims=50),
    ]
    assert (
        len(
            {
                layer(x, schedule=schedule, threads=threads).tobytes()
                for threads, schedule in enumerate(schedules, 1)
            }
        )
        == 1
    )


def test_a_layer_keeps_its_own_weights_and_bad_pixels_local():
    x, w = normal(1, 32, 20, 20, dtype=np.float32), normal(32, 32, 3, 3, dtype=np.float32)
    layer, expected = convolt.Conv(w), convolt.conv(x, w)
    w[...] = 0
    x[0, 0, 9, 9] = np.nan
    expected[:, :, 7:10, 7:10] = np.nan
    np.testing.assert_allclose(layer(x), expected, atol=1e-3)

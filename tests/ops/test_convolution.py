"""Convolution on arrays, and its gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import convolt
from convolt.geometry import conv_shape
from convolt.ops.launch import recording
from tests.support import oracles
from tests.support.arrays import are_adjoint, normal
from tests.support.guarded import fenced, small_integers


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


# The image, the weights and the options, for each plan that an operator's own weights can get.
LAYERS = {
    "pointwise on planes": ((2, 150, 9, 7), (21, 150, 1, 1), {}),
    "pointwise with stride": ((2, 20, 16, 15), (70, 20, 1, 1), {"stride": 2}),
    "patches": ((2, 3, 17, 22), (18, 3, 4, 5), {"stride": (4, 5)}),
    "many patches": ((2, 3, 37, 33), (18, 3, 4, 4), {"stride": 4}),
    "few strided filters": ((2, 50, 6, 9), (7, 50, 1, 1), {"stride": 2}),
    "few filters": ((2, 40, 9, 11), (7, 40, 3, 2), {"padding": (1, 0)}),
    "few dilated filters": ((2, 100, 9, 8), (6, 50, 2, 3), {"groups": 2, "dilation": 2}),
    "much padding": ((3, 33, 7, 9), (40, 33, 3, 3), {"dilation": (7, 4), "padding": (7, 4)}),
    "mostly padding": ((1, 20, 7, 7), (18, 20, 3, 3), {"dilation": 6, "padding": 6}),
    "colours in parts": ((1, 3, 150, 131), (40, 3, 3, 3), {"stride": 2, "padding": (1, 2)}),
    "large first layer": ((1, 3, 61, 70), (64, 3, 7, 6), {"stride": 2, "padding": (3, 2)}),
    "deep pointwise": ((2, 256, 20, 21), (200, 256, 1, 1), {}),
    "few pixels": ((2, 50, 3, 4), (70, 50, 3, 3), {"padding": 1}),
    "first layer": ((3, 1, 37, 57), (18, 1, 3, 5), {"stride": 2, "padding": (1, 3)}),
    "wide groups": ((2, 34, 6, 5), (6, 17, 3, 2), {"groups": 2, "dilation": 2, "padding": 2}),
    "narrow groups": ((2, 20, 13, 11), (20, 2, 3, 3), {"groups": 10, "stride": 2, "padding": 1}),
    "depthwise": ((1, 3, 37, 300), (3, 1, 3, 2), {"groups": 3, "dilation": (2, 3), "padding": 4}),
    "long depthwise": ((2, 18, 5, 35), (18, 1, 2, 29), {"groups": 18, "padding": (1, 9)}),
    "filters in parts": ((1, 300, 7, 6), (70, 300, 3, 3), {"stride": 2, "padding": 1}),
    "rows in parts": ((1, 18, 101, 70), (20, 18, 3, 3), {"stride": 2, "padding": 1}),
    "groups in parts": ((3, 85, 17, 19), (90, 17, 3, 3), {"groups": 5, "padding": 1}),
    "depthwise in bands": ((9, 70, 15, 18), (70, 1, 3, 3), {"groups": 70, "padding": 1}),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_each_plan_and_its_gradients_in_both_layouts(layer, rng):
    shape, weight_shape, options = LAYERS[layer]
    x, w = small_integers(rng, *shape), small_integers(rng, *weight_shape)
    bias = small_integers(rng, len(w))
    leaves = [torch.from_numpy(a).double().requires_grad_() for a in (x, w, bias)]
    y = F.conv2d(*leaves, **options)
    dy = small_integers(rng, *y.shape)
    dx, dw, _ = torch.autograd.grad(y, leaves, torch.from_numpy(dy).double())
    for axis in (1, -1):
        x, w, dy = (np.moveaxis(fenced(np.moveaxis(a, 1, axis)), axis, 1) for a in (x, w, dy))
        np.testing.assert_array_equal(convolt.conv(x, w, bias, **options), y.detach())
        np.testing.assert_array_equal(convolt.conv_grad_input(dy, w, shape, **options), dx)
        np.testing.assert_array_equal(convolt.conv_grad_weights(dy, x, w.shape, **options), dw)


@pytest.mark.parametrize("layer", [name for name in LAYERS if name.endswith("in parts")])
def test_parts_take_fast_forms_with_the_same_bits_on_any_threads(layer):
    shape, weight_shape, options = LAYERS[layer]
    x, w, bias = (normal(*s, dtype=np.float32) for s in (shape, weight_shape, weight_shape[:1]))
    options = options | {"stride": 1}
    one, *others = (convolt.conv(x, w, bias, **options, threads=n) for n in (1, 2, 5))
    assert all(np.array_equal(one, other) for other in others)
    expected = F.conv2d(*(torch.from_numpy(a).double() for a in (x, w, bias)), **options)
    for y in (one, convolt.Conv(w, bias, **options)(x)):
        np.testing.assert_allclose(y, expected, atol=2e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("groups", [1, 12, 24])
def test_threads_never_change_a_weight_gradients_bits(target, groups):
    x, dy = normal(3, 24, 31, 33, dtype=np.float32), normal(3, 24, 29, 31, dtype=np.float32)
    shape = (24, 24 // groups, 3, 3)
    one, three = (convolt.conv_grad_weights(dy, x, shape, groups=groups, threads=n) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
    images, grads = torch.from_numpy(x).double(), torch.from_numpy(dy).double()
    expected = torch.nn.grad.conv2d_weight(images, shape, grads, groups=groups)
    np.testing.assert_allclose(one, expected, atol=2e-4)


@pytest.mark.parametrize(("channels", "is_rounded"), [(4, False), (384, True)])
def test_a_fast_planar_pointwise_layer_rounds_only_where_that_pays(channels, is_rounded):
    x, w = normal(1, channels, 16, 16, dtype=np.float32), normal(64, channels, dtype=np.float32)
    with recording() as plans:
        y = convolt.Conv(w[..., None, None], precision="fast")(x)
    assert any(step.precision == "int16" for step in plans[0].plan.steps) == is_rounded
    expected = np.einsum("nchw,oc->nohw", x, w)
    np.testing.assert_allclose(y, expected, atol=1e-3 * abs(expected).max())

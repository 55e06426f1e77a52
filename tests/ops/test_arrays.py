"""The array interface."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import convolt
from convolt.geometry import conv_shape, resized_sizes
from tests.support import oracles
from tests.support.graphs import Graph

RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float64):
    return RNG.standard_normal(shape).astype(dtype)


def are_adjoint(y, dy, x, dx):
    return np.vdot(y, dy) == pytest.approx(np.vdot(x, dx), rel=1e-9, abs=1e-9)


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


@given(st.data(), st.booleans())
def test_resize_is_onnxs_and_its_gradient_the_adjoint(data, channels_last):
    draw, g = data.draw, Graph()
    mode = draw(st.sampled_from(["nearest", "linear", "cubic"]))
    coordinates = draw(
        st.sampled_from(["half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"])
    )
    scale = tuple(draw(st.sampled_from([0.3, 0.75, 1.5, 3.0])) for _ in range(2))
    x = g.input(2, draw(st.sampled_from([1, 3, 17])), 9, 14)
    (expected,) = g.by_onnxruntime(g.resize(x, mode, coordinates, scales=(1, 1, *scale)))
    x, expected = (
        np.moveaxis(a, 1, -1).copy() if channels_last else a for a in (g.feeds[x], expected)
    )
    options = {
        "scale": scale,
        "mode": mode,
        "coordinates": coordinates,
        "channels_last": channels_last,
    }
    np.testing.assert_allclose(convolt.resize(x, **options), expected, atol=1e-4)
    x, dy = x.astype(np.float64), normal(*expected.shape)
    assert are_adjoint(
        convolt.resize(x, **options), dy, x, convolt.resize_grad(dy, x.shape, **options)
    )


def test_a_crop_has_a_gradient():
    x, options = (
        normal(1, 2, 7, 9),
        {"coordinates": "tf_crop_and_resize", "roi": (0.2, -0.3, 1.4, 0.5)},
    )
    y, dy = convolt.resize(x, (6, 8), **options), normal(1, 2, 6, 8)
    assert (y == 0).any()
    assert are_adjoint(y, dy, x, convolt.resize_grad(dy, x.shape, **options))


@pytest.mark.parametrize(
    ("mode", "resampling"), [("linear", Image.BILINEAR), ("cubic", Image.BICUBIC)]
)
@pytest.mark.parametrize("size", [(20, 33), (150, 90), (7, 200)])
@pytest.mark.parametrize("shape", [(61, 83, 3), (61, 83)])
def test_bytes_are_within_one_level_of_pillow(target, mode, resampling, size, shape):
    photo = RNG.choice(np.uint8([0, 3, 128, 255]), shape)
    actual = convolt.resize(photo, size, mode=mode, antialias=True, channels_last=len(shape) == 3)
    assert actual.dtype == np.uint8
    assert (
        np.abs(
            actual - np.asarray(Image.fromarray(photo).resize(size[::-1], resampling), int)
        ).max()
        <= 1
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": 5}, (5, 5)),
        ({"scale": (0.7, 2)}, (7, 18)),
        ({"like": np.empty((1, 1, 3, 4))}, (3, 4)),
        ({"scale": 2, "keep_odd": True}, (20, 17)),
        ({"round_to": "even_up"}, (10, 10)),
        ({"round_to": "odd_down"}, (9, 9)),
    ],
)
def test_ways_to_give_a_size(options, expected):
    assert convolt.resize(normal(2, 3, 10, 9), **options).shape == (2, 3, *expected)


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


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "int64", "float64"])
def test_channel_shuffle_and_back(target, dtype):
    x = RNG.integers(0, 256, (2, 3, 4, 60 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    y = convolt.channel_shuffle(x, 3, channels_last=True)
    assert y.tobytes() == x.reshape(2, 3, 4, 3, 20).swapaxes(3, 4).tobytes()
    assert convolt.channel_shuffle_grad(y, 3, channels_last=True).tobytes() == x.tobytes()


def test_views_dlpack_and_out():
    x = normal(2, 6, 8, 8, dtype=np.float32)
    for view in (
        x[:, ::-1, ::2],
        np.asfortranarray(x),
        np.broadcast_to(x[:1, :1], x.shape),
        x.astype(">f4"),
        torch.tensor(x),
    ):
        np.testing.assert_allclose(
            convolt.resize(view, [5, 11]),
            convolt.resize(np.array(np.asarray(view), "f", order="C"), (5, 11)),
            atol=1e-6,
        )
    expected = convolt.channel_shuffle(x, 2)
    for out in (np.empty_like(x), np.empty_like(x, order="F"), torch.empty(x.shape), x):
        convolt.channel_shuffle(x, 2, out=out)
        np.testing.assert_array_equal(out, expected)


def test_a_large_result_is_reused_only_once_nothing_sees_it():
    x = np.ones((1, 2, 2048, 2048), np.float32)
    first = convolt.channel_shuffle(x, 2)
    address, corner = first.ctypes.data, torch.from_numpy(first[0, 0, :1])
    del first
    assert convolt.channel_shuffle(2 * x, 2).ctypes.data != address
    assert (corner == 1).all()
    del corner
    assert address in [
        result.ctypes.data for result in [convolt.channel_shuffle(x, 2) for _ in range(2)]
    ]


def test_extra_memory_does_not_grow_with_the_image():
    x, w = np.zeros((1, 32, 700, 700), np.float32), normal(32, 32, 3, 3, dtype=np.float32)
    out = convolt.conv(x[:, :, :40], w, padding=1).repeat(18, 2)[:, :, :700].copy()
    tracemalloc.start()
    convolt.conv(x, w, padding=1, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 8


def test_unknown_sizes_pass_through():
    found = conv_shape((None, -1, 10, None), (8, 3, 3, 3), stride=2, padding="same")
    assert found == ((None, 8, 5, None), ((0, 1), None), True)
    assert conv_shape((-1, 5, -1, 4), (8, 1, 1, 4), channels_last=True, filters_last=True) == (
        (-1, 5, -1, 8),
        ((0, 0),) * 2,
        False,
    )
    assert resized_sizes((None, 10, -1), scale=(2, 0.7, 2)) == (None, 7, -1)


@pytest.mark.parametrize(
    ("shape", "filters", "options", "message"),
    [
        ((1, 3, 8, 8), (4, 3, 3, 3), {"stride": (1, 0)}, r"strides must be at least 1.*\[1, 0\]"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"dilation": -1}, r"dilations.*\[-1, -1\]"),
        ((3, 8), (4, 3), {}, r"rank 3 to 5.*\[3, 8\]"),
        ((1, 3, 8, 8), (4, 3, 3), {}, r"\[4, 3, 3\] must have the rank"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"stride": (1, 1, 1)}, r"stride must be one number or 2"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": (1, 1, 1)}, r"2 or 4 values"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {}, r"8 channels.*need 3.*axis"),
        ((1, 3, 8, 8), (0, 3, 3, 3), {}, r"0 filters"),
        ((1, 6, 8, 8), (5, 3, 3, 3), {"groups": 2}, r"5 filters.*2 groups"),
        ((1, 3, 2, 2), (4, 3, 3, 3), {"stride": 2}, r"spans 3 pixels.*has 2"),
        ((2**30, 3, 2**20, 2**20), (4, 3, 3, 3), {}, r"overflows"),
    ],
)
def test_shape_errors_give_the_values(shape, filters, options, message):
    with pytest.raises(convolt.ShapeError, match=message):
        conv_shape(shape, filters, **options)


X = np.ones((1, 4, 5, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: convolt.resize(X), ValueError, "give one of size"),
        (lambda: convolt.resize(X, 0), ValueError, "at least 1"),
        (lambda: convolt.resize(X, 2.5), TypeError, "size must be whole"),
        (lambda: convolt.resize(X, scale=-1), ValueError, "scale must be positive"),
        (lambda: convolt.resize(X, 3, mode="lanczos"), ValueError, "mode must be one of"),
        (lambda: convolt.resize(X[0], scale=2), ValueError, "one size or scale per axis"),
        (lambda: convolt.resize(X.astype(int), 3), TypeError, "x must be float16"),
        (lambda: convolt.resize(X.tolist(), 3), TypeError, "NumPy or DLPack"),
        (lambda: convolt.resize(X, 3, out=X), ValueError, r"out must be float32\[1, 4, 3, 3\]"),
        (lambda: convolt.conv(X, np.ones((2, 4, 1, 1))), TypeError, "weights must be float32"),
        (lambda: convolt.conv(X, X, X[0, 0, 0]), ValueError, r"bias must have shape \[1\]"),
        (lambda: convolt.conv_grad_input(X, X, X.shape), ValueError, "but the gradient is"),
        (lambda: convolt.col2im(X[0], (9, 9), 2), ValueError, "64 windows"),
        (lambda: convolt.channel_shuffle(X, 3), ValueError, "groups must divide"),
        (lambda: convolt.Schedule(tile_rows=0), ValueError, "tile_rows"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("stride", lambda n: convolt.conv(X, X[:, :, :2, :2], stride=n)),
        ("padding", lambda n: convolt.conv(X, X, padding=[(n, 0), (0, 0)])),
        ("groups", lambda n: convolt.channel_shuffle(X, n)),
        ("threads", lambda n: convolt.channel_shuffle(X, 1, threads=n)),
        ("size", lambda n: convolt.resize(X, (n, 3))),
        ("input_shape", lambda n: convolt.resize_grad(X, (1, 4, n, 3))),
        ("kernel", lambda n: convolt.im2col(X, n)),
        ("block", lambda n: convolt.to_blocked(X, n)),
        ("shape", lambda n: convolt.conv_grad_weights(X[:, :1, 1:, 1:], X, (1, 4, n, 2))),
        ("shape", lambda n: convolt.conv_transpose_grad_weights(X, X[..., 1:, 1:], (4, 4, n, 2))),
    ],
)
def test_earlier_calls_do_not_decide_what_is_valid(name, call):
    expected = call(2)
    for same in (np.int64(2), np.uint8(2)):
        np.testing.assert_array_equal(call(same), expected)
    for bad in (2.0, np.float32(2), {2}, {2: 2}, object()):
        with pytest.raises((TypeError, ValueError), match=name):
            call(bad)


@pytest.mark.parametrize("option", [{"threads": [2]}, {"schedule": {}}, {"mode": {"linear"}}])
def test_an_unhashable_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        convolt.resize(X, 3, **option)


def test_options_that_are_equal_but_not_the_same():
    crop = {"coordinates": "tf_crop_and_resize", "roi": (2, 2, 3, 3)}
    results = [convolt.resize(X, 2, extrapolation_value=zero, **crop) for zero in (0.0, -0.0)]
    assert [np.signbit(y).all() for y in results] == [False, True]


def test_a_layer_keeps_its_own_options():
    stride = [1, 1]
    layer = convolt.Conv(X[:, :, :1, :1], stride=stride)
    stride[0] = 2
    assert layer(X).shape == (1, 1, 5, 5)

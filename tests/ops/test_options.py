"""Bad arguments, and options as the key of a plan."""

import numpy as np
import pytest

import convolt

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

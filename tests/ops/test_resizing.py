"""Resize on arrays, and its gradient."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import convolt
from tests.support.arrays import RNG, are_adjoint, normal
from tests.support.graphs import Graph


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

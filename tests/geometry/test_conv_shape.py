"""Shapes of results, found without running an operator."""

import pytest

import convolt
from convolt.geometry import conv_shape, resized_sizes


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

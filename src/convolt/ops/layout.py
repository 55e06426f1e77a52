"""Layouts. In `ops`, an image is [batch, channels, *spatial], with any strides."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.codegen import DType
from convolt.runtime import Shape, Tensor


def as_image(x: Tensor, channels_last: bool) -> Tensor:
    return x.move_axis(-1, 1) if channels_last and x.rank > 1 else x


def as_given(image: Tensor, channels_last: bool) -> Tensor:
    return image.move_axis(1, -1) if channels_last else image


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether results made from an image have their channels last, on every device."""
    return strides[1] == 1 and shape[1] > 1 and math.prod(shape[2:]) > 1


def new_image(shape: Shape, dtype: DType, channels_last: bool) -> Tensor:
    return Tensor.empty(shape, dtype, [0, *range(2, len(shape)), 1] if channels_last else None)


def new_image_like(
    x: Tensor, shape: Shape, channels_last: bool, dtype: DType | None = None
) -> Tensor:
    """Return a dense image with its channels last in memory if they are in x, or if asked."""
    is_last = channels_last or is_channels_last(x.shape, x.strides)
    return new_image(shape, x.dtype if dtype is None else dtype, is_last)

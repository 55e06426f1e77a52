"""Layouts and bands. In `ops`, an image is [batch, channels, *spatial], with any strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convolt.codegen import DType, ceil_div
from convolt.geometry import Window
from convolt.runtime import Shape, Tensor

_ROW_MULTIPLE = 4  # of Winograd's tiles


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


class Band(NamedTuple):
    """Some whole images, or some rows of one: what is converted and worked on while in cache."""

    images: range
    rows: range

    def of(self, image: Tensor, axis: int = 2) -> Tensor:
        """Return this band of a tensor whose rows lie along an axis."""
        return image.slice(0, self.images.start, len(self.images)).slice(
            axis, self.rows.start, len(self.rows)
        )

    def under(
        self, x: Tensor, window: Window, pads: Sequence[int], axis: int = 2
    ) -> tuple[Tensor, Shape]:
        """Return the part of x under this band's windows, and the padding before that part."""
        first = self.rows.start * window.strides[0] - pads[0]
        rows = clamped(
            first,
            (self.rows.stop - 1) * window.strides[0] - pads[0] + window.spans[0],
            x.shape[axis],
        )
        return Band(self.images, rows).of(x, axis), (rows.start - first, *pads[1:])


def clamped(start: int, stop: int, size: int) -> range:
    """Return the rows of a range that exist, or if none does, the nearest."""
    first = min(max(start, 0), size - 1)
    return range(first, min(max(stop, first + 1), size))


def bands(batch: int, rows: int, row_bytes: int, budget: int) -> Iterator[Band]:
    """Divide a batch into equal bands of about budget bytes."""
    fitting = max(1, budget // max(1, row_bytes))
    if fitting >= rows:
        images, height = ceil_div(batch, max(1, ceil_div(batch, fitting // max(1, rows)))), rows
    else:
        images, height = 1, ceil_div(rows, ceil_div(rows, fitting) * _ROW_MULTIPLE) * _ROW_MULTIPLE
    for image, row in itertools.product(
        range(0, batch, max(1, images)), range(0, rows, max(1, height))
    ):
        yield Band(range(image, min(batch, image + images)), range(row, min(rows, row + height)))

"""Divide images into bands, for work that chains cannot follow: conversions, and long sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.runtime import Shape, Tensor

_ROW_MULTIPLE = 4  # of Winograd's tiles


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

    def reaching(self, x: Tensor, window: Window, crops: Sequence[int]) -> tuple[Tensor, Shape]:
        """As `under`, for a band of a transposed convolution's result."""
        stride, top = window.strides[0], self.rows.start + crops[0]
        rows = clamped(
            ceil_div(top - window.spans[0] + 1, stride),
            (self.rows.stop - 1 + crops[0]) // stride + 1,
            x.shape[2],
        )
        return Band(self.images, rows).of(x), (top - rows.start * stride, *crops[1:])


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

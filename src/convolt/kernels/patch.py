"""Pointers to a rectangle of pixels that may overhang the image."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from convolt.codegen import Array, Bool, DType, Int, Pointer, Target
from convolt.kernels.mapped import MappedArray, Place
from convolt.runtime import Tensor, aligned_empty


def filler(target: Target, value: float, channels: int) -> Tensor:
    """Return a pixel that stands in for padding."""
    return _filler(value, target.dtype, max(1024, 1 << channels.bit_length()))


@functools.cache
def _filler(value: float, dtype: DType, size: int) -> Tensor:
    pixel = aligned_empty((size,), dtype)
    pixel.fill(value)
    return Tensor.wrap(pixel)


def input_patch(
    image: Array, plane: Sequence[Int], rows: Sequence[Int], columns: Sequence[Int], fill: Pointer
) -> list[list[Pointer]]:
    """Return the pixels at some rows and columns of [batch, depth, height, width, channels].

    Those outside the image are fill.
    """
    _, depth, height, width, _ = image.shape
    is_present: Bool = plane[1].within(depth)
    across = [(column.within(width), column * image.strides[3]) for column in columns]
    patch = []
    for row in rows:
        start, is_inside = image.at(*plane, row), is_present & row.within(height)
        patch.append([(is_inside & fits).select(start + offset, fill) for fits, offset in across])
    return patch


def output_patch(
    out: MappedArray, plane: Sequence[Int], top: Int, left: Int, rows: int, columns: int
) -> list[Place]:
    """Return a tile's places in row-major order.

    Those outside the image are clamped onto its edge. Writing the tile backwards then leaves the
    right value there, with no branch.
    """
    _, _, height, width, _ = out.shape
    across = [(left + offset).at_most(width - 1) for offset in range(columns)]
    starts = [out.at(*plane, (top + offset).at_most(height - 1)) for offset in range(rows)]
    return [out.moved(start, 3, column) for start in starts for column in across]


def as_volume(image: Tensor) -> Tensor:
    """View [batch, *spatial, channels] with three spatial axes."""
    missing = 5 - image.rank
    batch, *rest = image.shape
    return image.view(
        (batch, *[1] * missing, *rest), (image.strides[0], *[0] * missing, *image.strides[1:])
    )


def volume_pads(pads: Sequence[int]) -> tuple[int, ...]:
    return (0,) * (3 - len(pads)) + tuple(pads)

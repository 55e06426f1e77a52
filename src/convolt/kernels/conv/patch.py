"""Pointers to a rectangle of pixels that may overhang the image."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.codegen import Array, Builder, Int, Pointer, Variable
from convolt.kernels.epilogue.mapped import MappedArray, Place
from convolt.runtime import Tensor


def input_patch(
    k: Builder, image: Array, corner: Sequence[Int], sides: Sequence[int], fill: Pointer
) -> list[list[Pointer]]:
    """Return a rectangle of pixels of [batch, depth, height, width, channels].

    Those outside the image are fill.
    """
    (_, z, top, left), (_, depth, height, width, _) = corner, image.shape
    rows = [z.within(depth) & (top + offset).within(height) for offset in range(sides[0])]
    columns = [(left + offset).within(width) for offset in range(sides[1])]
    patch = [[Variable(fill) for _ in columns] for _ in rows]
    for is_inside in k.either(rows[0] & rows[-1] & columns[0] & columns[-1]):
        start = image.at(*corner)
        for has_row, pixels in zip(rows, patch, strict=True):
            pixel, start = start, (start + image.strides[2]).opaque()
            for has_column, place in zip(columns, pixels, strict=True):
                place.set(pixel if is_inside else (has_row & has_column).select(pixel, fill))
                pixel = (pixel + image.strides[3]).opaque()
    return [[place.get() for place in pixels] for pixels in patch]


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

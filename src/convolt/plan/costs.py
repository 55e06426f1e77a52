"""The estimates by which algorithms are chosen, from layer, shape and target alone."""

from __future__ import annotations

import math

from convolt.codegen import Target, ceil_div
from convolt.runtime import Shape

_WEIGHT_BYTES_PER_CYCLE = 10  # what one core streams from memory
_WORTH_A_VARIANT = 50_000  # cycles that another kernel must save to be worth compiling
_SIZES = (2, 4)


def winograd_size(target: Target, filter_shape: Shape, out_shape: Shape) -> int | None:
    """Return the best side of Winograd's output tile, or None if direct convolution is faster."""
    filters, channels, *depth_taps, _, _ = filter_shape
    batch, _, *slices, height, width = out_shape
    depth, images = channels * math.prod(depth_taps), batch * math.prod(slices)
    inputs, outputs = ceil_div(depth, target.lanes()), ceil_div(filters, target.lanes())

    def cycles(size: int | None) -> float:
        planes = 9 if size is None else (size + 2) ** 2
        tiles = images * ceil_div(height, size or 1) * ceil_div(width, size or 1)
        transforms = 0 if size is None else tiles * planes * (inputs + outputs) * (1.5 + size / 4)
        products = tiles * planes * depth * outputs / 2
        streaming = planes * depth * outputs * target.vector_bytes / _WEIGHT_BYTES_PER_CYCLE
        return (
            (0 if size == 4 else _WORTH_A_VARIANT)
            + transforms
            + max(products, streaming)
            + min(products, streaming) / 4
        )

    return min((None, *_SIZES), key=cycles)

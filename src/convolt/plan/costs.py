"""The estimates by which algorithms are chosen, from layer, shape and target alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.codegen import Target, ceil_div
from convolt.geometry import Window
from convolt.runtime import Shape

_WEIGHT_BYTES_PER_CYCLE = 10  # what one core streams from memory
_WORTH_A_VARIANT = 50_000  # cycles that another kernel must save to be worth compiling
_FEWEST_TO_PAIR = 8  # with fewer pixels, reading the weights takes the time
_SIZES = (2, 4)


def winograd_size(
    target: Target, filter_shape: Shape, out_shape: Shape, *, is_packed_once: bool
) -> int | None:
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
        transforms += (
            0 if size is None or is_packed_once else streaming + 4 * planes * depth * outputs
        )
        return (
            (0 if size == 4 else _WORTH_A_VARIANT)
            + transforms
            + max(products, streaming)
            + min(products, streaming) / 4
        )

    return min((None, *_SIZES), key=cycles)


def pairing_pays(
    target: Target,
    grid: Sequence[int],
    depth: int,
    channels: int,
    window: Window | None,
    sources: int,
) -> bool:
    """Return whether paired tiles beat plain ones, for pixels in a grid of [batch, *spatial]."""
    pixels, vectors = math.prod(grid), ceil_div(channels, target.lanes())
    if (
        not target.has_spare_adders
        or target.itemsize != 4
        or pixels < _FEWEST_TO_PAIR
        or vectors < 2
        or depth < 4
    ):
        return False
    # Per pixel. Plain tiles skip the taps in the padding, which a wide dilation makes many.
    axes = zip(*window, grid[1:], strict=True) if window else ()
    inside = math.prod(
        max(1 / taps, 1 - (taps - 1) * dilation / (3 * stride * size))
        for taps, stride, dilation, size in axes
    )
    # Plain tiles fold a few channels, and so waste no lanes on them.
    plain = inside * depth * (channels / target.lanes() if vectors <= 3 else vectors) / 2
    scaling = 8 + depth / target.lanes() * (3 if window is None and sources == 1 else 5)
    return scaling + vectors * (depth / 3 + 1.5) < 0.95 * plain

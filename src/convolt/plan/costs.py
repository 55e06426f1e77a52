"""The estimates by which algorithms are chosen, from layer, shape and target alone."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.kernels.conv.winograd.form import Form, tile_sizes
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN
from convolt.runtime import Setup, Shape

_WEIGHT_BYTES_PER_CYCLE = 7  # what a core streams from memory, while others do too
_WORTH_A_VARIANT = 50_000.0  # cycles that another kernel must save to be worth compiling
_TRANSFORM_CYCLES = 4.0  # per plane and vector, mostly for the trip through L2
_WORTH_PAIRING_PLANES = 1.13  # their strips come from further away, and packing them is slow
_WORTH_A_STEP = 5_000
_SUM_DEPTH = 32  # adding up partial results costs as much as this many more input channels
_FEWEST_TO_PAIR = 8  # with fewer pixels, reading the weights takes the time


@functools.lru_cache(maxsize=1024)
def winograd_form(
    setup: Setup,
    filter_shape: Shape,
    strides: Shape,
    out_shape: Shape,
    *,
    is_packed_once: bool,
    may_pair: bool,
) -> Form | None:
    """Return the best form of Winograd's algorithm, or None if direct convolution is faster."""
    groups, filters, channels, *kernel = filter_shape
    grid, outputs = (out_shape[0], *out_shape[2:]), ceil_div(filters, setup.lanes())

    def cycles(form: Form) -> float:
        depth = channels * form.summed_taps
        if depth > LONGEST_PLAIN_RUN and form.planes > 1:
            return math.inf
        inputs = ceil_div(channels, setup.lanes()) * form.summed_taps
        count = form.tiles(grid) * form.planes
        per_tile = _plain_cycles(setup, depth, filters)
        if form.is_paired:
            per_tile = _paired_cycles(depth, inputs, outputs) * _WORTH_PAIRING_PLANES
        streaming = (
            form.planes * depth * outputs * setup.target.vector_bytes / _WEIGHT_BYTES_PER_CYCLE
        )
        extra = 0.0 if form.sides == [6, 6] else _WORTH_A_VARIANT / groups
        if form.planes > 1:
            extra += count * (inputs + outputs) * _TRANSFORM_CYCLES
            extra += 0 if is_packed_once else streaming + 4 * form.planes * depth * outputs
        return extra + max(count * per_tile, streaming) + min(count * per_tile, streaming) / 4

    pairings = (False, True) if may_pair and is_packed_once and _can_pair(setup) else (False,)
    downs, acrosses = map(tile_sizes, kernel[-2:], strides)
    choices = itertools.product(downs, acrosses, pairings)
    forms = [
        Form((down, across), tuple(kernel), strides, paired) for down, across, paired in choices
    ]
    best = min(forms, key=cycles)
    return best if best.planes > 1 else None


def splitting_taps_pays(setup: Setup, depth: int, out_shape: Shape, taps: int, inside: int) -> bool:
    """Return whether a layer is faster tap by tap. Inside counts an image's unpadded taps."""
    batch, channels, *sizes = out_shape
    per_pixel = ceil_div(channels, setup.lanes()) * batch / 2
    whole = math.prod(sizes) * taps * depth * per_pixel
    split = inside * (depth + _SUM_DEPTH) * per_pixel + taps * _WORTH_A_STEP
    return split < 0.75 * whole  # plain tiles also skip some of the padding


def gate_folds(setup: Setup, in_shape: Shape, filters: int) -> bool:
    """Return whether a factor per input channel is cheaper in a pointwise layer than before it."""
    _, depth, *sizes = in_shape
    is_paired = pairing_pays(setup, (1, *sizes), depth, filters, None, 1)
    return is_paired or math.prod(sizes) > setup.lanes() * filters


def _can_pair(setup: Setup) -> bool:
    return setup.target.has_spare_adders and setup.itemsize == 4


def _plain_cycles(setup: Setup, depth: int, channels: int) -> float:
    """Estimate one pixel's time. Plain tiles fold a few channels, and so waste no lanes on them."""
    vectors = ceil_div(channels, setup.lanes())
    return depth * (max(1, channels / setup.lanes()) if vectors <= 3 else vectors) / 2


def _paired_cycles(depth: int, inputs: float, outputs: int) -> float:
    """Estimate one pixel's time, given its vectors of inputs and of outputs."""
    return 8 + 3.6 * inputs + outputs * (depth / 3 + 1.5)


def pairing_pays(
    setup: Setup,
    grid: Sequence[int],
    depth: int,
    channels: int,
    window: Window | None,
    sources: int,
) -> bool:
    """Return whether paired tiles beat plain ones, for pixels in a grid of [batch, *spatial]."""
    pixels, vectors = math.prod(grid), ceil_div(channels, setup.lanes())
    if not _can_pair(setup) or pixels < _FEWEST_TO_PAIR or vectors < 2:
        return False
    if not 2 <= depth <= LONGEST_PLAIN_RUN:
        return False
    # Per pixel. Plain tiles skip the taps in the padding, which a wide dilation makes many.
    axes = zip(*window, grid[1:], strict=True) if window else ()
    inside = math.prod(
        max(1 / taps, 1 - (taps - 1) * dilation / (3 * stride * size))
        for taps, stride, dilation, size in axes
    )
    plain = inside * _plain_cycles(setup, depth, channels)
    inputs = depth / setup.lanes() * (1 if window is None and sources == 1 else 1.4)  # to gather
    return _paired_cycles(depth, inputs, vectors) < 0.95 * plain

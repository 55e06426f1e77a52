"""The estimates by which algorithms are chosen, from layer, shape and target alone."""

from __future__ import annotations

import functools
import itertools
import math

from convolt.codegen import ceil_div
from convolt.kernels.conv.winograd.form import Form, tile_sizes
from convolt.kernels.products import Problem, ranked
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN
from convolt.runtime import Setup, Shape

_WEIGHT_BYTES_PER_CYCLE = 7  # what a core streams from memory, while others do too
_WORTH_A_VARIANT = 50_000.0  # cycles that another kernel must save to be worth compiling
_TRANSFORM_CYCLES = 4.0  # per plane and vector, mostly for the trip through L2
_PACKING_CYCLES = 4.0  # per vector of weights that come with the call
_WORTH_A_STEP = 5_000
_SUM_DEPTH = 32  # adding up partial results costs as much as this many more input channels


def plane_problem(form: Form, filter_shape: Shape, is_constant: bool, is_ragged: bool) -> Problem:
    """Return the product that each of a form's planes is."""
    groups, filters, channels, *_ = filter_shape
    is_fixed, depth = is_constant and groups == 1, channels * form.summed_taps
    return Problem(depth, filters, 0, is_fixed, channels, is_plane=True, is_ragged=is_ragged)


@functools.lru_cache(maxsize=1024)
def winograd_form(
    setup: Setup,
    filter_shape: Shape,
    strides: Shape,
    out_shape: Shape,
    disabled: frozenset[str],
    *,
    is_constant: bool,
    is_ragged: bool,
) -> Form | None:
    """Return the best form of Winograd's algorithm, or None if direct convolution is faster."""
    groups, filters, channels, *kernel = filter_shape
    grid, outputs = (out_shape[0], *out_shape[2:]), ceil_div(filters, setup.lanes())

    def cycles(form: Form) -> float:
        problem = plane_problem(form, filter_shape, is_constant, is_ragged)
        if problem.depth > LONGEST_PLAIN_RUN and form.planes > 1:
            return math.inf
        inputs = ceil_div(channels, setup.lanes()) * form.summed_taps
        count, vectors = form.tiles(grid) * form.planes, form.planes * problem.depth * outputs
        products = count * ranked(setup, problem, disabled)[0][0]
        streaming = vectors * setup.target.vector_bytes / _WEIGHT_BYTES_PER_CYCLE
        extra = 0.0 if form.sides == [6, 6] else _WORTH_A_VARIANT / groups
        if form.planes > 1:
            extra += count * (inputs + outputs) * _TRANSFORM_CYCLES
            extra += 0 if is_constant else streaming + _PACKING_CYCLES * vectors
        return extra + max(products, streaming) + min(products, streaming) / 4

    sizes = itertools.product(*map(tile_sizes, kernel[-2:], strides))
    best = min((Form((down, across), tuple(kernel), strides) for down, across in sizes), key=cycles)
    return best if best.planes > 1 else None


def splitting_taps_pays(setup: Setup, depth: int, out_shape: Shape, taps: int, inside: int) -> bool:
    """Return whether a layer is faster tap by tap. Inside counts an image's unpadded taps."""
    batch, channels, *sizes = out_shape
    per_pixel = ceil_div(channels, setup.lanes()) * batch / 2
    whole = math.prod(sizes) * taps * depth * per_pixel
    split = inside * (depth + _SUM_DEPTH) * per_pixel + taps * _WORTH_A_STEP
    return split < 0.75 * whole  # plain tiles also skip some of the padding


def gate_folds(setup: Setup, in_shape: Shape, filters: int, disabled: frozenset[str]) -> bool:
    """Return whether a factor per input channel is cheaper in a pointwise layer than before it."""
    _, depth, *sizes = in_shape
    (_, best), *_ = ranked(
        setup, Problem(depth, filters, math.prod(sizes), is_fixed=True), disabled
    )
    return best.copies_inputs or math.prod(sizes) > setup.lanes() * filters

"""The estimates by which algorithms are chosen, from layer, shape and target alone."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from convolt.codegen import INT16, DType, ceil_div
from convolt.kernels.conv.winograd import late
from convolt.kernels.conv.winograd.form import Form, tile_sizes
from convolt.kernels.conv.winograd.whole import fits_planes
from convolt.kernels.products import Problem, ranked
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN
from convolt.runtime import Setup, Shape
from convolt.symbols import cached, least, most

_WEIGHT_BYTES_PER_CYCLE = 7  # what a core streams from memory, while others do too
_WORTH_A_VARIANT = 50_000.0  # cycles that another kernel must save to be worth compiling
_TRANSFORM_CYCLES = 4.0  # per plane and vector, mostly for the trip through L2
_PIXEL_CYCLES = 20  # to find a pixel's taps, which few products of bytes do not hide
_PACKING_CYCLES = 16.0  # per vector of weights that come with the call
_WORTH_A_STEP = 5_000
_SUM_DEPTH = 32  # adding up partial results costs as much as this many more input channels


class Outline(NamedTuple):
    """What the choice among Winograd's forms depends on."""

    filter_shape: Shape
    strides: Shape
    out_shape: Shape
    is_constant: bool
    is_ragged: bool
    """Whether some part of the input is not whole vectors."""
    is_ragged_inside: bool
    """Whether one before the last is not."""
    integers: DType | None

    def problem(self, form: Form) -> Problem:
        """Return the product that each of a form's planes is."""
        groups, filters, channels, *_ = self.filter_shape
        is_fixed, depth = self.is_constant and groups == 1, channels * form.summed_taps
        problem = Problem(
            depth, filters, 0, is_fixed, channels, is_plane=True, is_ragged=self.is_ragged
        )
        if form.planes == 1 and not self.is_constant:
            pixels = math.prod(self.out_shape) // max(1, self.out_shape[1])
            return problem._replace(pixels=pixels, uses=pixels, is_plane=False, is_gathered=True)
        if self.integers is None:
            return problem
        if form.planes == 1:
            return problem._replace(is_plane=False, is_ragged=False, integers=self.integers)
        is_ragged = self.is_ragged if form.summed_taps > 1 else self.is_ragged_inside
        return problem._replace(is_ragged=is_ragged, integers=INT16)


@cached(1024)
def winograd_forms(setup: Setup, layer: Outline, disabled: frozenset[str]) -> list[Form]:
    """Return the forms of Winograd's algorithm that beat direct convolution, best first.

    Floats take no second choice, and get none.
    """
    (groups, filters, channels, *kernel), integers = layer.filter_shape, layer.integers
    grid, outputs = (layer.out_shape[0], *layer.out_shape[2:]), ceil_div(filters, setup.lanes())

    def cycles(form: Form) -> float:
        problem = layer.problem(form)
        fits = fits_planes(form, integers) if integers else problem.depth <= LONGEST_PLAIN_RUN
        options = ranked(setup, problem, disabled)
        if form.planes > 1 and not (fits and options):
            return math.inf
        (pixel_cycles, product), count = options[0], form.tiles(grid) * form.planes
        per_word = product.dot.value if product.dot else 1
        inputs = ceil_div(channels, setup.lanes() * per_word) * form.summed_taps
        products, vectors = (
            count * pixel_cycles,
            form.planes * problem.depth * outputs / per_word / product.depth_per_row,
        )
        if form.is_late:
            products, vectors = (channels * outputs * n for n in (late.CYCLES, math.prod(kernel)))
        streaming = vectors * setup.target.vector_bytes / _WEIGHT_BYTES_PER_CYCLE
        packing, extra = _PACKING_CYCLES * vectors, _WORTH_A_VARIANT / groups
        is_cached = vectors * setup.target.vector_bytes <= setup.target.l2_bytes * 0.8
        if is_cached and not layer.is_constant and layer.strides == (1, 1):  # often a small part
            streaming, packing, extra = streaming / 4, packing / 3, extra / 16
        extra = 0.0 if form.sides == [6, 6] and not form.is_late else extra
        if form.planes > 1:
            extra += count * (inputs + outputs) * _TRANSFORM_CYCLES
            extra += 0 if layer.is_constant else streaming + packing
        elif integers:
            extra += count * _PIXEL_CYCLES
        return extra + most(products, streaming) + least(products, streaming) / 4

    sizes = itertools.product(*map(tile_sizes, kernel[-2:], layer.strides))
    forms = [
        Form((down, across), tuple(kernel), layer.strides, is_whole=integers is not None)
        for down, across in sizes
    ]
    is_float = layer.is_constant and not integers
    if is_float and late.suits(setup, tuple(kernel), layer.strides, grid):
        forms.append(late.FORM)
    costs, faster = list(map(cycles, forms)), list[Form]()
    while integers or not faster:
        # Sorting would make a recorded plan depend on the order of the losers too.
        best = costs.index(functools.reduce(least, costs))
        if forms[best].planes == 1:
            break
        faster.append(forms.pop(best))
        del costs[best]
    return faster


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

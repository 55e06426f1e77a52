"""What weights must be like for a fast form, Winograd or pairing, to keep its rounding local.

A fast form's error follows all the inputs that it mixes, and not just those that an output reads.
That is harmless if the output reads some inputs that are about as large as any. So the weights are
surveyed for the most channels that a filter ignores, and a kernel counts the channels that matter
in a pixel. If these exceed those by a margin, every filter reads that many which matter. Where they
do not, the kernel uses direct arithmetic.
"""

from __future__ import annotations

import math
import operator

from convolt.codegen import Array, Variable, Vec, ceil_div, product_of
from convolt.runtime import Kernel, KernelBuilder, Setup, Tensor, Work, filled_by

IGNORED = 2.0**-10
"""A filter ignores what it weighs by less than this, times its root mean square."""
SMALLEST_SQUARE = 2.0**-80
"""Values whose squares are smaller may be rounded as if they had this size."""

_LARGEST_SQUARE = 2.0**60  # with larger weights, a transform might overflow
_COARSE_BITS = 11


def margin(channels: int) -> float:
    """Return how many channels that matter a filter must read."""
    return min(2, channels / 4) + channels / 64


def most_ignored(channels: int) -> float:
    """Return the limit for a survey's counts. Past it, most pixels would need direct arithmetic."""
    return channels / 4


def survey(setup: Setup, weights: Tensor, fold: int = 1, least: float = SMALLEST_SQUARE) -> Tensor:
    """Count the most channels that each filter ignores at any tap.

    The weights are [panels, matrices, *taps, channels / fold, filters * fold], and the counts
    [panels, matrices, filters * fold]. A filter whose mean square is below least counts 0. One that
    must not take a fast form counts infinity: it is huge, or not finite, or holds small integers
    times a power of two, whose sums direct arithmetic gives exactly.
    """
    panels, matrices, *taps, steps, width = weights.shape
    counts = Tensor.empty((panels, matrices, width), weights.dtype)
    tasks = panels * matrices * ceil_div(width, setup.lanes())
    work = Work(tasks, 4 * tasks * math.prod(taps) * steps)
    return filled_by(counts, _survey.call(setup, work, fold, least, weights=weights, out=counts))


@Kernel
def _survey(k: KernelBuilder, fold: int, least: float, /, *, weights: Array, out: Array) -> None:
    panels, matrices, *taps, steps, width = weights.shape

    def per_filter(lanes: Variable[Vec]) -> Vec:
        return lanes.get().across_lanes(operator.add, fold)

    for panel, matrix, vector in k.tasks(panels, matrices, ceil_div(width, k.lanes)):
        offset = vector * k.lanes
        mask = k.lanes_below(width - offset)
        squares, largest, fractions, most = (Variable(k.constant(0)) for _ in range(4))
        for *tap, step in k.grid([*taps, steps]):
            weight = abs((weights.at(panel, matrix, *tap, step) + offset).load(mask))
            squares.set(squares.get() + weight * weight)
            largest.set(largest.get().at_least(weight))
        size = per_filter(squares) / k.to_float(product_of([*taps, steps]) * fold)
        twos = largest.get().across_lanes(Vec.at_least, fold).exponent()
        to_whole = (_COARSE_BITS - twos).power_of_two()
        for tap in k.grid(taps):
            ignored = Variable(k.constant(0))
            for step in k.range(steps):
                weight = (weights.at(panel, matrix, *tap, step) + offset).load(mask)
                is_ignored = weight * weight < size * IGNORED**2
                ignored.set(ignored.get() + is_ignored.select(1.0, 0.0))
                units = weight * to_whole
                fractions.set(fractions.get() + (units - units.intrinsic("floor")))
            most.set(most.get().at_least(per_filter(ignored)))
        is_fit = (per_filter(fractions) > 0) & (size < _LARGEST_SQUARE)
        count = (size < least).select(0.0, is_fit.select(most.get(), math.inf))
        (out.at(panel, matrix) + offset).store(count, mask)

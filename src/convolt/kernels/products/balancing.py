"""Bring weights to one size, by a gain for each input channel and a scale for each filter.

Both are powers of two, so nothing is rounded. Products that mix or round inputs together need this.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.products.packing import UnfitWeightsError
from convolt.kernels.products.product import Packed
from convolt.kernels.products.survey import IGNORED, SMALLEST_SQUARE, most_ignored, survey
from convolt.runtime import Setup, Tensor, filled_by

Floats = NDArray[np.float32]

LARGEST_SQUARE = 2.0**80
_LEAST_BALANCED = 2.0**-8  # the mean square of a filter that was not too small to be scaled up


def balanced(weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Factor [depth, channels] into weights of one size, the inputs' gains and the scales.

    Channels and filters of zeros get a factor of 0, so that they carry no rounding error.
    """
    depth, channels = weights.shape
    with np.errstate(over="ignore"):
        squares = np.square(weights, dtype=np.float32)
    sizes = squares.mean(axis=0)
    if not (sizes < LARGEST_SQUARE).all():
        raise UnfitWeightsError
    gain_squares = np.einsum("dc,c->d", squares, 1 / np.maximum(sizes, SMALLEST_SQUARE)) / channels
    gains = _root_as_power_of_two(gain_squares)
    sizes = np.einsum("dc,d->c", squares, gains**-2) / depth
    scales = _root_as_power_of_two(sizes)
    gains[::4] *= -1  # inputs after a ReLU then give products that cancel
    scaled = np.multiply(weights, 1 / gains[:, None], out=squares)
    scaled *= 1 / scales
    for factors, squared, vectors in ((gains, gain_squares, weights), (scales, sizes, weights.T)):
        faint = np.flatnonzero(squared < SMALLEST_SQUARE)
        factors[faint[~vectors[faint].any(axis=1)]] = 0
    return scaled, gains, scales


def faint_channels(scaled: Floats, gains: Floats) -> int:
    """Count the input channels that are too faint to matter, and which all filters ignore."""
    faint = scaled[np.square(gains) <= SMALLEST_SQUARE]
    return int(np.count_nonzero((abs(faint) < IGNORED / 2).all(axis=1)))


def ignored_channels(setup: Setup, rows: Tensor, depth: int, faint: Iterable[int]) -> float:
    """Return the most channels that a filter ignores, unless that rules out a fast form.

    Rows are balanced weights as `survey` takes them. Those past the depth stand for no channel.
    """
    counts = survey(setup, rows, least=_LEAST_BALANCED).contents().max(axis=(0, 2))
    ignored = max(0, float((counts - list(faint)).max()) - (rows.shape[2] - depth))
    if ignored > most_ignored(depth):
        raise UnfitWeightsError
    return ignored


def gated_gains(setup: Setup, weights: Packed, gate: Tensor) -> Packed:
    """Multiply the gains, which are the first of the extras, by a gate."""
    gains, *others = weights.extras
    scaled = Tensor.empty(gains.shape)
    filled_by(scaled, elementwise(setup, gains, Formula().then("Mul", gate).over(scaled)))
    return Packed(weights.panels, (scaled, *others))


def _root_as_power_of_two(squares: Floats) -> Floats:
    exponents = np.frexp(np.maximum(squares, SMALLEST_SQUARE))[1]
    return np.asarray(np.ldexp(np.float32(1), exponents // 2))

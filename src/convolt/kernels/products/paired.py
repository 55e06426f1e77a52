"""A register tile that gives a third of its multiplications to the CPU's adders.

Winograd's inner product turns two multiplications into one and two additions:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

Summed over the depth, the last two terms are one number per pixel and one per filter. Where adders
are separate from the multipliers, one such pair and one plain product keep all four units busy.

Adding inputs to weights is accurate only if they are of one size. So filters, input channels and
pixels are each scaled by a power of two, which is exact, and the results are scaled back.
A pixel in which too few channels matter, as `survey` explains, is multiplied plainly instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import FLOAT32, Index, Int, Pointer, Variable, ceil_div, run_sums
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.products.packing import UnfitWeightsError
from convolt.kernels.products.product import Packed, Problem, Product, Segment, Strip
from convolt.kernels.products.strips import (
    InterleavedStrip,
    deal_to_steps,
    pairing_cycles,
    pairing_panels,
    pairing_rows,
)
from convolt.kernels.products.survey import IGNORED, SMALLEST_SQUARE, margin, most_ignored, survey
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN, Panels, Prefetcher, Tile
from convolt.runtime import (
    KernelBuilder,
    Setup,
    Status,
    Tensor,
    aligned_empty,
    filled_by,
)

_FEWEST_PIXELS = 8  # with fewer, reading the weights takes the time
_WORTH_PAIRING = 1 / 0.95
_WORTH_PAIRING_PLANES = 1.13  # their strips come from further away, and packing them is slow
_LARGEST_SQUARE = 2.0**80
_LEAST_BALANCED = 2.0**-8  # the mean square of a filter that was not too small to be scaled up
_MATTERS = 2.0**-3  # the size from which a scaled input counts fully
_PANELS_AT_ONCE = 32  # which bounds the memory that packing takes

_Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Paired(Product):
    """A panel has three rows for each step, then the filters' offsets, and then their scales.

    The extras are each input channel's gain, and how many channels must matter in a pixel.
    """

    form = "pairing"
    label = " (paired)"
    copies_inputs = True
    rounds = 3

    @classmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        depth, vectors = problem.depth, ceil_div(problem.channels, setup.lanes())
        is_possible = setup.target.has_spare_adders and setup.dtype == FLOAT32 and problem.is_fixed
        is_worth = vectors > 1 and (problem.is_plane or problem.pixels >= _FEWEST_PIXELS)
        if not (is_possible and is_worth and 2 <= depth <= LONGEST_PLAIN_RUN) or problem.is_ragged:
            return math.inf
        inputs = depth / setup.lanes() * (1.4 if problem.is_gathered else 1)
        cycles = 8 + 3.6 * inputs + vectors * (depth / 3 + 1.5)
        return cycles * (_WORTH_PAIRING_PLANES if problem.is_plane else _WORTH_PAIRING)

    @classmethod
    def fitted(cls, setup: Setup, problem: Problem) -> Self:
        return cls(pairing_panels(setup, problem.channels))

    def rows(self, setup: Setup, pixels: int, *, is_plane: bool = False) -> int:
        return pairing_rows(setup, self.panels, pixels)

    def channel_cycles(self, rows: int) -> float:
        return pairing_cycles(self.panels, rows)

    def staging(self, channels: int) -> Panels:
        return Panels.single(channels)

    def pack(self, setup: Setup, staged: Tensor) -> Packed:
        *_, count, depth, channels = staged.shape
        rows, width = 3 * ceil_div(depth, 3) + 2, self.panels.width
        made = functools.cache(lambda: _paired(setup, staged.contents()[0, 0], self.panels))
        shapes = (1, self.panels.count(channels), count, rows, width), (count, depth), (count,)
        panels, *extras = (
            Tensor.deferred(shape, FLOAT32, lambda number=number: made()[number])  # type: ignore[misc]
            for number, shape in enumerate(shapes)
        )
        return Packed(panels, tuple(extras))

    def gated(self, setup: Setup, weights: Packed, gate: Tensor) -> Packed:
        gains, needed = weights.extras
        scaled = Tensor.empty(gains.shape)
        filled_by(scaled, elementwise(setup, gains, Formula().then("Mul", gate).over(scaled)))
        return Packed(weights.panels, (scaled, needed))

    def strip_size(self, depth: int, rows: int) -> int:
        return InterleavedStrip.size(depth, rows, self.panels.lanes)

    def strip(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> Strip:
        return _Strip(k, start, rows, depth, self.panels.width)


def _paired(setup: Setup, matrices: _Floats, panels: Panels) -> tuple[_Floats, _Floats, _Floats]:
    """Return the panels and the extras of [matrices, depth, channels]."""
    count, depth, channels = matrices.shape
    steps, width = ceil_div(depth, 3), panels.width
    packed = aligned_empty((panels.count(channels), count, 3 * steps + 2, width))
    all_gains, idle = aligned_empty((count, depth)), np.full(count, 3 * steps - depth)
    for number, weights in enumerate(matrices):
        scaled, all_gains[number], scales = _balanced(weights)
        faint = scaled[np.square(all_gains[number]) <= SMALLEST_SQUARE]
        idle[number] += np.count_nonzero((abs(faint) < IGNORED / 2).all(axis=1))
        for first in range(0, len(packed), _PANELS_AT_ONCE):
            some = packed[first : first + _PANELS_AT_ONCE, number]
            columns = slice(first * width, (first + len(some)) * width)
            rows = _arranged(scaled[:, columns], scales[columns], len(some) * width)
            some[...] = rows.reshape(len(rows), -1, width).swapaxes(0, 1)
    weight_rows = Tensor.wrap(packed).slice(2, 0, 3 * steps)
    counts = survey(setup, weight_rows, least=_LEAST_BALANCED).contents()
    # Idle rows stand for no channel, or for one too faint to matter, which all filters ignore.
    ignored = max(0, (counts.max(axis=(0, 2)) - idle).max())
    if ignored > most_ignored(depth):
        raise UnfitWeightsError
    return packed, all_gains, np.full(count, ignored + margin(depth), np.float32)


def _arranged(scaled: _Floats, scales: _Floats, width: int) -> _Floats:
    """Return the rows of the panels for some filters, padded to a width."""
    depth, channels = scaled.shape
    steps = ceil_div(depth, 3)
    padded = np.zeros((3 * steps + 2, width), np.float32)
    rows = padded[:, :channels]
    firsts, seconds = scaled[0 : 2 * steps : 2], scaled[1 : 2 * steps : 2]
    deal_to_steps(scaled, rows[:-2])
    rows[-2], rows[-1] = -np.einsum("sc,sc->c", firsts, seconds), scales
    return padded


def _balanced(weights: _Floats) -> tuple[_Floats, _Floats, _Floats]:
    """Factor [depth, channels] into weights of one size, the inputs' gains and the scales.

    Channels and filters of zeros get a factor of 0, so that they carry no rounding error.
    """
    depth, channels = weights.shape
    with np.errstate(over="ignore"):
        squares = np.square(weights, dtype=np.float32)
    sizes = squares.mean(axis=0)
    if not (sizes < _LARGEST_SQUARE).all():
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


class _Strip(InterleavedStrip):
    """The inputs are scaled. Before them come a vector of offsets and one of scales.

    A negative scale marks a row that is multiplied plainly throughout.
    """

    @property
    def _scales(self) -> Pointer:
        return self.start + self.k.lanes

    def prepare(self, inputs: Iterable[Segment], extras: Sequence[Pointer]) -> None:
        k, rows, (gains, needed) = self.k, range(self.rows), extras
        squares, products = ([Variable(k.constant(0)) for _ in rows] for _ in range(2))
        filled, neighbours = Variable(k.integer(0)), [lane ^ 1 for lane in range(k.lanes)]
        for sources, channels, spread, _ in inputs:
            count = k.integer(channels)
            for vector in k.range(ceil_div(count, k.lanes)):
                channel = filled.get() + vector * k.lanes
                is_real = k.lanes_below(count - vector * k.lanes)
                is_paired = k.lanes_below(2 * self.steps - channel)
                gain, target = (gains + channel).load(is_real), self.at(channel)
                # Backwards, since in place a surplus row reads one that comes before it.
                for row in reversed(rows):
                    source, square, product = sources[row], squares[row], products[row]
                    x = (source + vector * spread).load(is_real) * gain
                    (target + row * k.lanes).store(x)
                    square.set(x.fma(x, square.get()))
                    more = x.fma(x.shuffle(neighbours), product.get())
                    product.set(is_paired.select(more, product.get()))
            filled.set(filled.get() + count)

        # From here on, lane i belongs to row i.
        (all_squares,), (twice_products,) = (
            run_sums([v.get() for v in sums], k.lanes) for sums in (squares, products)
        )
        size = all_squares.fma(1 / k.to_float(self.depth), SMALLEST_SQUARE)
        k.report(Status.OUT_OF_RANGE, (size.is_nan() | (size > _LARGEST_SQUARE)).any())
        twos = (size.exponent() * 0.5).intrinsic("ceil")
        inverse = (-twos).power_of_two()
        self.start.store(0 - twice_products * 0.5 * inverse)
        shrinks = [inverse.shuffle([row] * k.lanes) for row in rows]
        mattering = [Variable(k.constant(0)) for _ in rows]
        for vector in k.range(ceil_div(self.depth, k.lanes)):
            for row, shrink, total in zip(rows, shrinks, mattering, strict=True):
                place = self.at(vector * k.lanes, row)
                place.store(x := place.load() * shrink)
                total.set(total.get() + (x * x).at_most(_MATTERS**2))
        (counted,), scale = run_sums([v.get() for v in mattering], k.lanes), twos.power_of_two()
        signed = (counted < needed.broadcast() * _MATTERS**2).select(-scale, scale)
        self._scales.store((counted > 0).select(signed, 0.0))

    def multiply(
        self,
        tile: Tile,
        inputs: Iterable[Segment],
        weights: Pointer,
        row_stride: Int,
        prefetchers: Sequence[Prefetcher],
    ) -> None:
        k, steps = self.k, self.steps
        offsets = self.filter_row(tile, weights, 3 * steps)
        for sums in tile.sums:
            for total, offset in zip(sums, offsets, strict=True):
                total.set(offset)
        scales = self._scales.load()
        needed = (scales > 0).any().select(steps, k.integer(0))
        for total, (x0, x1, x2), (w0, w1, w2) in self.pairs(tile, weights, needed, prefetchers):
            total.set((x0 + w1).fma(x1 + w0, x2.fma(w2, total.get())).pinned())
        for row, sums in enumerate(tile.sums):
            scale, offset = (self._scales + row).broadcast(), (self.start + row).broadcast()
            for total in sums:
                total.set(total.get().fma(scale, offset).pinned())
        with k.when((scales < 0).any()):
            self._redo(tile, weights)
        tile.scales = self.filter_row(tile, weights, 3 * steps + 1)

    def _redo(self, tile: Tile, weights: Pointer) -> None:
        """Multiply plainly, and take the marked rows from that: no row depends on its tile."""
        k, steps, width = self.k, self.steps, self.width
        kept = k.local(self.rows * width).opaque()  # or they would compete for the registers
        tile.spill(kept, width)
        for total in tile.totals:
            total.set(k.constant(0))
        for step, part in k.grid([steps, 3]):
            first = self.at((part < 2).select(2 * step + part, self.depth - steps + step))
            inputs = [first + row * k.lanes for row in range(self.rows)]
            tile.step(inputs, weights + (3 * step + part) * width)
        for row, sums in enumerate(tile.sums):
            scale = (self._scales + row).broadcast()
            for index, total in enumerate(sums):
                paired = (kept + row * width + index * k.lanes).load()
                total.set((scale < 0).select(total.get() * -scale, paired))


def _root_as_power_of_two(squares: _Floats) -> _Floats:
    exponents = np.frexp(np.maximum(squares, SMALLEST_SQUARE))[1]
    return np.asarray(np.ldexp(np.float32(1), exponents // 2))

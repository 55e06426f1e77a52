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

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import (
    Index,
    Int,
    Mask,
    Pointer,
    Variable,
    ceil_div,
    run_sums,
)
from convolt.kernels.products.packing import pack_panels
from convolt.kernels.products.survey import IGNORED, SMALLEST_SQUARE, margin, most_ignored, survey
from convolt.kernels.products.tile import Panels, Prefetcher, Tile, best_rows
from convolt.runtime import KernelBuilder, Setup, Tensor, aligned_empty, aligned_zeros

_LARGEST_SQUARE = 2.0**80
_LEAST_BALANCED = 2.0**-8  # the mean square of a filter that was not too small to be scaled up
_MATTERS = 2.0**-3  # the size from which a scaled input counts fully
_PANELS_AT_ONCE = 32  # which bounds the memory that packing takes

_Floats = NDArray[np.float32]


class PairedWeights(NamedTuple):
    panels: Tensor
    """[panels, matrices, rows, width]. The rows: three per step, the offset, and the scale."""
    gains: Tensor
    """[matrices, depth in whole vectors]: what each input channel is multiplied by."""
    needed: Tensor
    """One number: how many channels must matter in a pixel."""


class Segment(NamedTuple):
    """Some channels of each row of a tile."""

    rows: Sequence[Pointer]
    channels: Int
    spread: int
    """How far apart their vectors lie."""


def paired_panels(setup: Setup, channels: int) -> Panels:
    vectors = ceil_div(channels, setup.lanes())
    return Panels.derive(setup, channels, 3 if vectors % 2 and vectors % 3 == 0 else 2)


def paired_rows(setup: Setup, panels: Panels, pixels: int) -> int:
    # Registers hold three rows of weights, three inputs and two sums of one with the other.
    tallest = max(1, (setup.target.registers - 6) // panels.vectors - 3)
    return best_rows(
        setup,
        min(10, panels.lanes, tallest),
        pixels,
        lambda rows: paired_cycles(rows, panels.vectors),
    )


def paired_cycles(rows: int, vectors: int) -> float:
    """Estimate one step, of three products. Two loads a cycle limit small tiles."""
    return max(rows * vectors, 1.6 * (rows + vectors), 8) + 0.5


def pack_paired(setup: Setup, parts: Sequence[Tensor], panels: Panels) -> PairedWeights | None:
    """Pack constant weights, which come as `pack_panels` takes them. See `pair_matrices`."""
    one_panel = Panels(parts[0].shape[-1], 1, 1, is_ragged=False)
    return pair_matrices(setup, pack_panels(setup, one_panel, parts).now().contents()[:, 0], panels)


def pair_matrices(setup: Setup, matrices: _Floats, panels: Panels) -> PairedWeights | None:
    """Pack [matrices, depth, channels], or return None if pairing them would be inaccurate."""
    count, depth, channels = matrices.shape
    steps, width = ceil_div(depth, 3), panels.width
    packed = aligned_empty((panels.count(channels), count, 3 * steps + 2, width))
    all_gains = aligned_zeros((count, ceil_div(depth, panels.lanes) * panels.lanes))
    idle = np.full(count, 3 * steps - depth)
    for number, weights in enumerate(matrices):
        balanced = _balanced(weights)
        if balanced is None:
            return None
        scaled, all_gains[number, :depth], scales = balanced
        faint = scaled[np.square(all_gains[number, :depth]) <= SMALLEST_SQUARE]
        idle[number] += np.count_nonzero((abs(faint) < IGNORED / 2).all(axis=1))
        for first in range(0, len(packed), _PANELS_AT_ONCE):
            some = packed[first : first + _PANELS_AT_ONCE, number]
            columns = slice(first * width, (first + len(some)) * width)
            rows = _arranged(scaled[:, columns], scales[columns], len(some) * width)
            some[...] = rows.reshape(len(rows), -1, width).swapaxes(0, 1)
    result = Tensor.wrap(packed)
    counts = survey(setup, result.slice(2, 0, 3 * steps), least=_LEAST_BALANCED).now().contents()
    # Idle rows stand for no channel, or for one too faint to matter, which all filters ignore.
    ignored = max(0, (counts.max(axis=(0, 2)) - idle).max())
    if ignored > most_ignored(depth):
        return None
    needed = np.array(ignored + margin(depth), np.float32)
    return PairedWeights(result, Tensor.wrap(all_gains), Tensor.wrap(needed))


def _arranged(scaled: _Floats, scales: _Floats, width: int) -> _Floats:
    """Return the rows of `PairedWeights.panels` for some filters, padded to a width."""
    depth, channels = scaled.shape
    steps = ceil_div(depth, 3)
    padded = np.zeros((3 * steps + 2, width), np.float32)
    rows = padded[:, :channels]
    firsts, seconds = scaled[0 : 2 * steps : 2], scaled[1 : 2 * steps : 2]
    rows[0:-2:3], rows[1:-2:3] = firsts, seconds
    # The first plain channels may be in a pair already, and keep their weights of zero.
    rows[2 + 3 * (3 * steps - depth) : -2 : 3] = scaled[2 * steps :]
    rows[-2], rows[-1] = -np.einsum("sc,sc->c", firsts, seconds), scales
    return padded


def _balanced(weights: _Floats) -> tuple[_Floats, _Floats, _Floats] | None:
    """Factor [depth, channels] into weights of one size, the inputs' gains and the scales.

    Channels and filters of zeros get a factor of 0, so that they carry no rounding error.
    """
    depth, channels = weights.shape
    with np.errstate(over="ignore"):
        squares = np.square(weights, dtype=np.float32)
    sizes = squares.mean(axis=0)
    if not (sizes < _LARGEST_SQUARE).all():
        return None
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


def strip_size(depth: int, rows: int, lanes: int) -> int:
    """Return the elements that `Strip` takes."""
    return (ceil_div(depth, lanes) * rows + 2) * lanes


class Strip:
    """The scaled inputs of one register tile: a vector of offsets, one of scales, and the channels.

    Each vector of channels follows the same one of the row before. The first two thirds of the
    channels form the pairs, and the last third is multiplied plainly. A negative scale marks
    a row that is multiplied plainly throughout.
    """

    def __init__(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> None:
        self._k, self._start, self._rows, self._depth = k, start, rows, k.integer(depth)
        self._steps = ceil_div(self._depth, 3)
        self._offsets, self._scales = start, start + k.lanes

    def at(self, channel: Int, row: Index = 0) -> Pointer:
        lanes = self._k.lanes
        vector = channel // lanes * (self._rows * lanes)
        return self._start + (vector + channel % lanes) + (row + 2) * lanes

    def fill(
        self,
        segments: Iterable[Segment],
        gains: Pointer,
        needed: Pointer,
        gate: Pointer | None = None,
    ) -> None:
        """Take the channels, of which all segments but the last have whole vectors.

        Doubt the result if any is not finite, or is huge.
        """
        k, rows = self._k, range(self._rows)
        squares, products = ([Variable(k.constant(0)) for _ in rows] for _ in range(2))
        filled, neighbours = Variable(k.integer(0)), [lane ^ 1 for lane in range(k.lanes)]
        for inputs, count, spread in segments:
            for vector in k.range(ceil_div(count, k.lanes)):
                channel = filled.get() + vector * k.lanes
                is_real = k.lanes_below(count - vector * k.lanes)
                is_paired = k.lanes_below(2 * self._steps - channel)
                gain, target = (gains + channel).load(), self.at(channel)
                if gate is not None:
                    gain *= (gate + channel).load(is_real)
                # Backwards, since in place a surplus row reads one that comes before it.
                for row in reversed(rows):
                    source, square, product = inputs[row], squares[row], products[row]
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
        size = all_squares.fma(1 / k.to_float(self._depth), SMALLEST_SQUARE)
        k.doubt((size.is_nan() | (size > _LARGEST_SQUARE)).any())
        twos = (size.exponent() * 0.5).intrinsic("ceil")
        inverse = (-twos).power_of_two()
        self._offsets.store(0 - twice_products * 0.5 * inverse)
        shrinks = [inverse.shuffle([row] * k.lanes) for row in rows]
        mattering = [Variable(k.constant(0)) for _ in rows]
        for vector in k.range(ceil_div(self._depth, k.lanes)):
            for row, shrink, total in zip(rows, shrinks, mattering, strict=True):
                place = self.at(vector * k.lanes, row)
                place.store(x := place.load() * shrink)
                total.set(total.get() + (x * x).at_most(_MATTERS**2))
        (counted,), scale = run_sums([v.get() for v in mattering], k.lanes), twos.power_of_two()
        signed = (counted < needed.broadcast() * _MATTERS**2).select(-scale, scale)
        self._scales.store((counted > 0).select(signed, 0.0))

    def multiply(
        self,
        weights: Pointer,
        panels: Panels,
        masks: Sequence[Mask | None],
        prefetchers: Sequence[Prefetcher],
    ) -> Tile:
        """Return the products with one panel."""
        k, steps, width = self._k, self._steps, panels.width
        tile = Tile(k, self._rows, panels, masks)
        columns = [index * k.lanes for index in range(len(masks))]
        offsets = [(weights + steps * (3 * width) + column).load() for column in columns]
        for sums in tile.sums:
            for total, offset in zip(sums, offsets, strict=True):
                total.set(offset)
        scales = self._scales.load()
        for step in k.range((scales > 0).any().select(steps, k.integer(0))):
            filters = [
                [(weights + step * (3 * width) + (part * width + c)).load() for part in range(3)]
                for c in columns
            ]
            pair, plain = self.at(2 * step), self.at(self._depth - steps + step)
            for row, sums in enumerate(tile.sums):
                x0, x1, x2 = ((x + row * k.lanes).broadcast() for x in (pair, pair + 1, plain))
                for total, (w0, w1, w2) in zip(sums, filters, strict=True):
                    total.set((x0 + w1).fma(x1 + w0, x2.fma(w2, total.get())).pinned())
            for prefetcher in prefetchers:
                prefetcher.advance()
        for row, sums in enumerate(tile.sums):
            scale, offset = (self._scales + row).broadcast(), (self._offsets + row).broadcast()
            for total in sums:
                total.set(total.get().fma(scale, offset).pinned())
        with k.when((scales < 0).any()):
            self._redo(tile, weights, width)
        tile.scales = [(weights + (steps * 3 + 1) * width + column).load() for column in columns]
        return tile

    def _redo(self, tile: Tile, weights: Pointer, width: int) -> None:
        """Multiply plainly, and take the marked rows from that: no row depends on its tile."""
        k, steps = self._k, self._steps
        kept = k.local(self._rows * width).opaque()  # or they would compete for the registers
        tile.spill(kept, width)
        for total in itertools.chain(*tile.sums):
            total.set(k.constant(0))
        for step, part in k.grid([steps, 3]):
            first = self.at((part < 2).select(2 * step + part, self._depth - steps + step))
            inputs = [first + row * k.lanes for row in range(self._rows)]
            tile.step(inputs, weights + (3 * step + part) * width)
        for row, sums in enumerate(tile.sums):
            scale = (self._scales + row).broadcast()
            for index, total in enumerate(sums):
                paired = (kept + row * width + index * k.lanes).load()
                total.set((scale < 0).select(total.get() * -scale, paired))


def _root_as_power_of_two(squares: _Floats) -> _Floats:
    exponents = np.frexp(np.maximum(squares, SMALLEST_SQUARE))[1]
    return np.asarray(np.ldexp(np.float32(1), exponents // 2))

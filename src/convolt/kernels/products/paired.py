"""A register tile that gives a third of its multiplications to the CPU's adders.

Winograd's inner product turns two multiplications into one and two additions:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

Summed over the depth, the last two terms are one number per pixel and one per filter. Where adders
are separate from the multipliers, one such pair and one plain product keep all four units busy.

Adding inputs to weights is accurate only if they are of one size. So filters, input channels and
pixels are each scaled by a power of two, which is exact, and the results are scaled back.
A pixel in which too few channels matter, as `survey` explains, is multiplied plainly instead,
or as a list if most are zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from convolt.codegen import FLOAT32, Index, Int, Pointer, Variable, ceil_div, run_sums
from convolt.kernels.products.balancing import (
    LARGEST_SQUARE,
    Floats,
    balanced,
    faint_channels,
    gated_gains,
    ignored_channels,
)
from convolt.kernels.products.product import Packed, Problem, Segment, Strip
from convolt.kernels.products.sparse import SHALLOWEST, SPARSITY, SparseRows
from convolt.kernels.products.strips import (
    InterleavedStrip,
    Pairing,
    deal_to_steps,
    pairing_panels,
)
from convolt.kernels.products.survey import SMALLEST_SQUARE, margin
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN, Panels, Prefetcher, Tile
from convolt.runtime import (
    KernelBuilder,
    Setup,
    Status,
    Tensor,
    aligned_empty,
)

_FEWEST_PIXELS = 8  # with fewer, reading the weights takes the time
_WORTH_PAIRING = 1 / 0.95
_WORTH_PAIRING_PLANES = 1.13  # their strips come from further away, and packing them is slow
_MATTERS = 2.0**-3  # the size from which a scaled input counts fully
_PANELS_AT_ONCE = 32  # which bounds the memory that packing takes


@dataclass(frozen=True)
class Paired(Pairing):
    """A panel has three rows for each step, then the filters' offsets, and then their scales.

    The extras are each input channel's gain, and how many channels must matter in a pixel.
    """

    label = " (paired)"
    copies_inputs = True

    lists_rows: bool
    """Whether it looks for `SparseRows`."""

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
        return cls(pairing_panels(setup, problem.channels), lists_rows=not problem.is_plane)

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
        return gated_gains(setup, weights, gate)

    def strip_size(self, depth: int, rows: int) -> int:
        sizes = depth, rows, self.panels.lanes
        has_lists = self.lists_rows and depth >= SHALLOWEST
        return InterleavedStrip.size(*sizes) + (SparseRows.size(*sizes) if has_lists else 0)

    def strip(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> Strip:
        return _Strip(k, self, start, rows, depth)


def _paired(setup: Setup, matrices: Floats, panels: Panels) -> tuple[Floats, Floats, Floats]:
    """Return the panels and the extras of [matrices, depth, channels]."""
    count, depth, channels = matrices.shape
    steps, width = ceil_div(depth, 3), panels.width
    packed = aligned_empty((panels.count(channels), count, 3 * steps + 2, width))
    all_gains, faint = aligned_empty((count, depth)), []
    for number, weights in enumerate(matrices):
        scaled, all_gains[number], scales = balanced(weights)
        faint.append(faint_channels(scaled, all_gains[number]))
        for first in range(0, len(packed), _PANELS_AT_ONCE):
            some = packed[first : first + _PANELS_AT_ONCE, number]
            columns = slice(first * width, (first + len(some)) * width)
            rows = _arranged(scaled[:, columns], scales[columns], len(some) * width)
            some[...] = rows.reshape(len(rows), -1, width).swapaxes(0, 1)
    ignored = ignored_channels(setup, Tensor.wrap(packed).slice(2, 0, 3 * steps), depth, faint)
    return packed, all_gains, np.full(count, ignored + margin(depth), np.float32)


def _arranged(scaled: Floats, scales: Floats, width: int) -> Floats:
    """Return the rows of the panels for some filters, padded to a width."""
    depth, channels = scaled.shape
    steps = ceil_div(depth, 3)
    padded = np.zeros((3 * steps + 2, width), np.float32)
    rows = padded[:, :channels]
    firsts, seconds = scaled[0 : 2 * steps : 2], scaled[1 : 2 * steps : 2]
    deal_to_steps(scaled, rows[:-2])
    rows[-2], rows[-1] = -np.einsum("sc,sc->c", firsts, seconds), scales
    return padded


class _Strip(InterleavedStrip):
    """The inputs are scaled. Before them come a vector of offsets and one of scales.

    A negative scale marks a row that is multiplied plainly throughout. That of a listed row is 0.
    """

    def __init__(
        self, k: KernelBuilder, product: Paired, start: Pointer, rows: int, depth: Index
    ) -> None:
        super().__init__(k, start, rows, depth, product.panels.width)
        self._scales, self._product = start + k.lanes, product

    def _sparse_rows(self) -> Iterator[SparseRows]:
        """Emit the body for a strip that has them."""
        if self._product.lists_rows:
            with self.k.when(self.depth >= SHALLOWEST):
                yield SparseRows(self, self.at(ceil_div(self.depth, self.k.lanes) * self.k.lanes))

    def prepare(self, inputs: Iterable[Segment], extras: Sequence[Pointer]) -> None:
        k, rows, (gains, _) = self.k, range(self.rows), extras
        squares, products = ([Variable(k.constant(0)) for _ in rows] for _ in range(2))
        neighbours = [lane ^ 1 for lane in range(k.lanes)]
        for channel, row, x in self.copied(inputs, gains):
            square, product = squares[row], products[row]
            square.set(x.fma(x, square.get()))
            more = x.fma(x.shuffle(neighbours), product.get())
            product.set(k.lanes_below(2 * self.steps - channel).select(more, product.get()))

        # From here on, lane i belongs to row i.
        (all_squares,), (twice_products,) = (
            run_sums([v.get() for v in sums], k.lanes) for sums in (squares, products)
        )
        size = all_squares.fma(1 / k.to_float(self.depth), SMALLEST_SQUARE)
        k.report(Status.OUT_OF_RANGE, (size.is_nan() | (size > LARGEST_SQUARE)).any())
        twos = (size.exponent() * 0.5).intrinsic("ceil")
        inverse = (-twos).power_of_two()
        self.start.store(0 - twice_products * 0.5 * inverse)
        self._scales.store(inverse)

    def finish(self, extras: Sequence[Pointer]) -> None:
        k, rows, (_, needed) = self.k, range(self.rows), extras
        shrinks = [(self._scales + row).broadcast() for row in rows]
        mattering = [Variable(k.constant(0)) for _ in rows]
        for vector in k.range(ceil_div(self.depth, k.lanes)):
            for row, shrink, total in zip(rows, shrinks, mattering, strict=True):
                place = self.at(vector * k.lanes, row)
                place.store(x := place.load() * shrink)
                total.set(total.get() + (x * x).at_most(_MATTERS**2))
        (counted,), scale = run_sums([v.get() for v in mattering], k.lanes), 1 / self._scales.load()
        signed = (counted < needed.broadcast() * _MATTERS**2).select(-scale, scale)
        marked = Variable(((counted > 0) & k.lanes_below(self.rows)).select(signed, 0.0))
        for sparse in self._sparse_rows():
            self._scales.store(scale)
            is_few = counted < k.to_float(self.depth) * (_MATTERS**2 / SPARSITY)
            is_listed = sparse.listed(is_few, self._scales)
            self.start.store(is_listed.select(0.0, self.start.load()))
            marked.set(is_listed.select(0.0, marked.get()))
        self._scales.store(marked.get())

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
        with k.when((scales < 0).any()), self.redoing(tile, self._scales):
            self._multiply_plainly(tile, weights, prefetchers)
        for sparse in self._sparse_rows():
            sparse.add_to(tile, weights)
        tile.scales = self.filter_row(tile, weights, 3 * steps + 1)

    def _multiply_plainly(self, tile: Tile, weights: Pointer, ahead: Sequence[Prefetcher]) -> None:
        for total, (x0, x1, x2), (w0, w1, w2) in self.pairs(tile, weights, self.steps, ahead):
            total.set(x2.fma(w2, x1.fma(w1, x0.fma(w0, total.get()))).pinned())
        for row, sums in enumerate(tile.sums):
            for total in sums:
                total.set(total.get() * -(self._scales + row).broadcast())

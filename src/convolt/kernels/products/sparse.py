"""Rows of a strip that are mostly zeros, as after a wide ReLU: only their other inputs are used.

That is direct arithmetic, and a row takes this way by its own contents alone.
"""

from __future__ import annotations

from convolt.codegen import INT32, Int, Mask, Pointer, Variable
from convolt.kernels.products.strips import InterleavedStrip
from convolt.kernels.products.tile import Tile

SHALLOWEST = 512
"""The least depth at which such rows are looked for."""
SPARSITY = 16
"""At most one in this many of a listed row's inputs is not zero."""


class SparseRows:
    """In scratch after a strip: a vector of lengths, and then a list for each row.

    An entry is an input, and the offset of its weights in a panel.
    """

    def __init__(self, strip: InterleavedStrip, start: Pointer) -> None:
        self._strip, self._k, self._start = strip, strip.k, start
        self._lengths, self._longest = start.viewed_as(INT32), strip.depth // SPARSITY

    @staticmethod
    def size(depth: int, rows: int, lanes: int) -> int:
        entries = 2 * rows * (depth // SPARSITY + 1)
        return lanes + entries + -entries % lanes

    def listed(self, candidates: Mask, scales: Pointer) -> Mask:
        """List those of some rows that are sparse, each times its scale. Return which they are."""
        k, strip = self._k, self._strip
        self._lengths.store(k.constant(0, INT32))
        for row in k.set_bits((candidates & k.lanes_below(strip.rows)).bits()):
            count, scale = Variable(k.integer(0)), (scales + row).broadcast()
            for first in k.range(0, strip.depth, k.lanes):
                inputs = strip.at(first, row)
                for lane in k.set_bits((~inputs.load().equals(0)).bits()):
                    entry = self._entry(row, count.get().at_most(self._longest))
                    entry.store_first((inputs + lane).broadcast() * scale)
                    offset = strip.paired_row(first + lane) * strip.width
                    (entry + 1).viewed_as(INT32).write(offset)
                    count.set(count.get() + 1)
            (self._lengths + row).write(count.get() * (count.get() <= self._longest).as_int())
        return self._are_listed()

    def add_to(self, tile: Tile, weights: Pointer) -> None:
        """Add the listed rows' products with a panel."""
        k, strip, rows = self._k, self._strip, self._are_listed()
        with k.when(rows.any()):
            kept = strip.spilled(tile)
            for row in k.set_bits(rows.bits()):
                sums = [Variable(x) for x in strip.filter_row(tile, kept, row)]
                for number in k.range((self._lengths + row).read()):
                    entry = self._entry(row, number)
                    own = weights + (entry + 1).viewed_as(INT32).read()
                    for total, weight in zip(sums, strip.filter_row(tile, own, 0), strict=True):
                        total.set(entry.broadcast().fma(weight, total.get()))
                for index, total in enumerate(sums):
                    (kept + row * strip.width + index * k.lanes).store(total.get())
            for index, totals in enumerate(tile.sums):
                for total, value in zip(totals, strip.filter_row(tile, kept, index), strict=True):
                    total.set(value)

    def _are_listed(self) -> Mask:
        return self._lengths.load() > 0

    def _entry(self, row: Int, number: Int) -> Pointer:
        return self._start + self._k.lanes + 2 * (row * (self._longest + 1) + number)

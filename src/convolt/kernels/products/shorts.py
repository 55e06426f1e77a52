"""Dot products of two int16: for Winograd's planes, wide weights, and CPUs with no better.

Pairing, as `paired` explains it, is exact in integers that wrap around, and so needs no scales.
The sum of an input and a weight must fit int16.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import INT32, Halves, Index, Int, Pointer, Variable, ceil_div, run_sums
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.packing import pack_words
from convolt.kernels.products.product import Packed, Problem, Product, Segment
from convolt.kernels.products.strips import (
    InterleavedStrip,
    Pairing,
    deal_to_steps,
    pairing_panels,
    pairing_width,
)
from convolt.kernels.products.tile import Panels, Prefetcher, Tile, tile_cycles, tile_rows
from convolt.runtime import KernelBuilder, Setup, Tensor

_Count = TypeVar("_Count", Int, int)
_FEWEST_PAIRED = 12  # words


@dataclass(frozen=True)
class Shorts(Product):
    label = " (int16)"
    dot = Dot.SHORTS
    copies_inputs = True

    @classmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        if problem.integers is None or problem.is_ragged:
            return math.inf
        words, vectors = problem.depth / 2, ceil_div(problem.channels, setup.lanes())
        return words * (vectors / 2 + (0 if problem.is_plane else 1 / setup.lanes()))

    @classmethod
    def fitted(cls, setup: Setup, problem: Problem) -> Self:
        return cls(Panels.derive(setup, problem.channels))

    def rows(self, setup: Setup, pixels: int, *, is_plane: bool = False) -> int:
        return tile_rows(setup, self.panels, pixels)

    def channel_cycles(self, rows: int) -> float:
        return tile_cycles(rows, self.panels)

    def staging(self, channels: int) -> Panels:
        return Panels.single(channels)

    def pack(self, setup: Setup, staged: Tensor) -> Packed:
        groups, _, count, depth, channels = staged.shape
        shape = groups, count, self.panel_rows(depth // 2), channels
        packed = pack_words(
            setup, self.panels, shape, lambda: self.arranged(staged.contents()[:, 0])
        )
        return Packed(packed.split_axis(2, count))

    def strip_size(self, depth: int, rows: int) -> int:
        return InterleavedStrip.size(depth, rows, self.panels.lanes)

    def strip(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> InterleavedStrip:
        return _Strip(k, start, rows, depth, self.panels.width)

    def panel_rows(self, words: _Count) -> _Count:
        return words

    def arranged(self, matrices: NDArray[np.float32]) -> NDArray[np.int32]:
        """Return the rows of the panels for whole numbers of [..., depth, channels]."""
        return self.dot.words(matrices, -2)


@dataclass(frozen=True)
class PairedShorts(Pairing, Shorts):
    """A panel has three rows for each step, and then the filters' offsets."""

    label = " (int16, paired)"

    @classmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        words, vectors = problem.depth / 2, ceil_div(problem.channels, setup.lanes())
        pays = setup.target.has_spare_adders and words >= _FEWEST_PAIRED and vectors > 1
        if not pays or Shorts.estimate(setup, problem) == math.inf:
            return math.inf
        width = pairing_width(setup, problem.channels)
        return 3 + 2 * words / setup.lanes() + width * (math.ceil(words / 3) + 0.5)

    @classmethod
    def fitted(cls, setup: Setup, problem: Problem) -> Self:
        return cls(pairing_panels(setup, problem.channels))

    def strip(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> InterleavedStrip:
        return _PairedStrip(k, start, rows, depth, self.panels.width)

    def panel_rows(self, words: _Count) -> _Count:
        return 3 * ceil_div(words, 3) + 1

    def arranged(self, matrices: NDArray[np.float32]) -> NDArray[np.int32]:
        *lead, depth, channels = matrices.shape
        steps = ceil_div(depth // 2, 3)
        rows = np.zeros((*lead, 3 * steps + 1, channels), np.int32)
        deal_to_steps(self.dot.words(matrices, -2), rows[..., :-1, :])
        pairs = matrices[..., : 4 * steps, :].astype(np.int32).reshape(*lead, steps, 2, 2, channels)
        rows[..., -1, :] = -np.einsum(
            "...shc,...shc->...c", pairs[..., 0, :, :], pairs[..., 1, :, :]
        )
        return rows


class _Strip(InterleavedStrip):
    def prepare(self, inputs: Iterable[Segment], extras: Sequence[Pointer]) -> None:
        """Widen bytes. Words were written in their places already."""
        k, filled = self.k, Variable(self.k.integer(0))
        for sources, count, _, _ in inputs:
            if sources[0].dtype != INT32:
                for word, mask in k.vectors(k.integer(count)):
                    target = self.at(filled.get() + word)
                    for row, source in enumerate(sources):
                        (target + row * k.lanes).store(Halves.of((source + word).load(mask)))
                filled.set(filled.get() + count)

    def multiply(
        self,
        tile: Tile,
        inputs: Iterable[Segment],
        weights: Pointer,
        row_stride: Int,
        prefetchers: Sequence[Prefetcher],
    ) -> None:
        k = self.k
        tile.start_from_bias()
        for first in k.range(0, self.depth, k.lanes):
            rows = [self.at(first, row) for row in range(self.rows)]
            count, filters = (self.depth - first).at_most(k.lanes), weights + first * self.width
            tile.accumulate(rows, filters, count, self.width, prefetchers, Dot.SHORTS)


class _PairedStrip(_Strip):
    """The first vector holds each row's offset."""

    def weight_row(self, channel: Int) -> Int:
        return self.paired_row(channel)

    def prepare(self, inputs: Iterable[Segment], extras: Sequence[Pointer]) -> None:
        super().prepare(inputs, extras)
        k, paired = self.k, 2 * self.steps
        products = [Variable(k.constant(0, INT32)) for _ in range(self.rows)]
        # Each even lane meets its neighbour, and each odd one a zero.
        partners = [k.lanes if lane % 2 else lane + 1 for lane in range(k.lanes)]
        for first in k.range(0, paired, k.lanes):
            is_paired, start = k.lanes_below(paired - first), self.at(first)
            for row, total in enumerate(products):
                x = (start + row * k.lanes).load(is_paired)
                total.set(Dot.SHORTS(x, x.shuffle(partners, k.constant(0, INT32)), total.get()))
        (sums,) = run_sums([total.get() for total in products], k.lanes)
        self.start.store(-sums)

    def multiply(
        self,
        tile: Tile,
        inputs: Iterable[Segment],
        weights: Pointer,
        row_stride: Int,
        prefetchers: Sequence[Prefetcher],
    ) -> None:
        offsets = self.filter_row(tile, weights, 3 * self.steps)
        for row, sums in enumerate(tile.sums):
            for total, offset in zip(sums, offsets, strict=True):
                total.set((self.start + row).broadcast() + offset)
        for total, (x0, x1, x2), (w0, w1, w2) in self.pairs(tile, weights, self.steps, prefetchers):
            plain = Dot.SHORTS(x2, w2, total.get())
            total.set(Dot.SHORTS(Halves.of(x0) + w1, Halves.of(x1) + w0, plain).pinned())

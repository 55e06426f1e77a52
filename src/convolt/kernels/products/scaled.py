"""Multiply floats as int16, each pixel and each filter scaled to fill that range.

A scale brings a vector's length to at most 46,000, and its largest element to at most 16,383. By
Cauchy-Schwarz the whole sum then fits int32, whatever wraps around on the way, and an input plus a
weight fits int16. So the only error is the rounding of each number, by its vector's size.

A pixel whose size is all in the few channels that a filter might ignore is multiplied in floats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import (
    FLOAT32,
    INT16,
    INT32,
    Halves,
    Index,
    Int,
    Pointer,
    Variable,
    Vec,
    ceil_div,
    run_sums,
)
from convolt.kernels.products.balancing import (
    Floats,
    balanced,
    faint_channels,
    gated_gains,
    ignored_channels,
)
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.packing import pack_words
from convolt.kernels.products.product import Packed, Problem, Product, Segment, Strip
from convolt.kernels.products.shorts import PairedShorts, Shorts
from convolt.kernels.products.strips import InterleavedStrip
from convolt.kernels.products.survey import SMALLEST_SQUARE, margin
from convolt.kernels.products.tile import Panels, Prefetcher, Tile
from convolt.runtime import KernelBuilder, Setup, Status, Tensor, aligned_empty

_LONGEST, _LARGEST = 46_000.0, 16_380.0
_DEEPEST = 2**16  # rounding then adds at most 128 to a length
_LARGEST_SQUARE = 2.0**100
_FOURTH_POWERS = 2.0**-40, 2.0**60  # sums of squares whose fourth powers float32 holds
_LEAST_READ = 2.0**-6  # of a pixel's sum of squares, in the channels that a filter reads
_MATTERS = 2.0**24  # over the depth, the square from which a rounded input counts fully
_BESIDE_FLOATS = 0.95  # whose estimates leave out their loops and epilogues


@dataclass(frozen=True)
class Scaled(Product):
    """A panel is that of its integer product, and then a row of the filters' scales.

    The extras are each input channel's gain, and how many channels must matter in a pixel.
    """

    form = "int16"
    label = " (int16)"
    precision = "int16"
    copies_inputs = True
    depth_per_row = 2
    kind: ClassVar[type[Shorts]] = Shorts

    is_plane: bool
    """Whether Winograd's guard sees to it that rounding stays local."""

    @property
    def integers(self) -> Shorts:
        return self.kind(self.panels)

    @classmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        is_possible = setup.is_fast and setup.dtype == FLOAT32 and problem.is_fixed
        if not (is_possible and 4 <= problem.depth <= _DEEPEST):
            return math.inf
        products = cls.kind.estimate(setup, problem._replace(integers=INT16, is_plane=True))
        inputs = problem.depth / setup.lanes() * (2 if problem.is_gathered else 1)
        waiting = 100 / (10 if problem.is_plane else min(10, max(1, problem.pixels)))
        outputs = ceil_div(problem.channels, setup.lanes())
        return (products + 3 * inputs + 2 * outputs + waiting) * _BESIDE_FLOATS

    @classmethod
    def fitted(cls, setup: Setup, problem: Problem) -> Self:
        return cls(cls.kind.fitted(setup, problem).panels, problem.is_plane)

    def rows(self, setup: Setup, pixels: int, *, is_plane: bool = False) -> int:
        return min(self.panels.lanes, self.integers.rows(setup, pixels))

    def channel_cycles(self, rows: int) -> float:
        return self.integers.channel_cycles(rows) / 2

    def staging(self, channels: int) -> Panels:
        return Panels.single(channels)

    def pack(self, setup: Setup, staged: Tensor) -> Packed:
        *_, count, depth, channels = staged.shape
        made = functools.cache(lambda: self._rounded(setup, staged.contents()[0, 0]))
        shape = 1, count, self.integers.panel_rows(ceil_div(depth, 2)) + 1, channels
        panels = pack_words(setup, self.panels, shape, lambda: made()[0]).split_axis(2, count)
        gains = Tensor.deferred((count, depth), FLOAT32, lambda: made()[1])
        return Packed(panels, (gains, Tensor.deferred((count,), FLOAT32, lambda: made()[2])))

    def gated(self, setup: Setup, weights: Packed, gate: Tensor) -> Packed:
        return gated_gains(setup, weights, gate)

    def strip_size(self, depth: int, rows: int) -> int:
        lanes = self.panels.lanes
        return InterleavedStrip.size(depth + -depth % (2 * lanes), rows, lanes)

    def prepared_size(self, depth: int, rows: int) -> int:
        return self.integers.strip_size(ceil_div(depth, 2), rows) + self.panels.lanes

    def strip(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> Strip:
        return _Strip(k, self, start, rows, depth)

    def _rounded(self, setup: Setup, matrices: Floats) -> tuple[NDArray[np.int32], Floats, Floats]:
        """Return the rows of all panels, and the extras, for [matrices, depth, channels]."""
        count, depth, channels = matrices.shape
        rows, all_gains, ignored = [], aligned_empty((count, depth)), 0.0
        for number, weights in enumerate(matrices):
            scaled, all_gains[number], scales = balanced(weights)
            if not self.is_plane:
                faint = [faint_channels(scaled, all_gains[number])]
                ignored = ignored_channels(setup, Tensor.wrap(scaled[None, None]), depth, faint)
            lengths = np.sqrt(np.einsum("dc,dc->c", scaled, scaled))
            steps = np.maximum(lengths / _LONGEST, abs(scaled).max(axis=0) / _LARGEST)
            whole = np.zeros((depth + depth % 2, channels), np.float32)
            np.rint(scaled / np.where(steps > 0, steps, 1), out=whole[:depth])
            rows.append(np.vstack([self.integers.arranged(whole), (scales * steps).view(np.int32)]))
        return np.stack(rows)[None], all_gains, np.full(count, ignored + margin(depth), np.float32)


@dataclass(frozen=True)
class PairedScaled(Scaled):
    label = " (int16, paired)"
    rounds = PairedShorts.rounds
    kind = PairedShorts


class _Strip(InterleavedStrip):
    """Floats, which `prepare` turns into an integer product's strip in the same place.

    The second vector has each row's scale, which is negative if it is multiplied in floats. The
    address of the gains follows the words.
    """

    def __init__(
        self, k: KernelBuilder, product: Scaled, start: Pointer, rows: int, depth: Index
    ) -> None:
        super().__init__(k, start, rows, depth, product.panels.width)
        self._product, self._scales = product, start + k.lanes
        self._words = product.integers.strip(
            k, start.viewed_as(INT32), rows, ceil_div(self.depth, 2)
        )
        self._pairs = ceil_div(self.depth, 2 * k.lanes)
        self._gains = self._words.at(self._pairs * k.lanes).viewed_as("int64")

    def prepare(self, inputs: Iterable[Segment], extras: Sequence[Pointer]) -> None:
        k, (gains, needed) = self.k, extras
        squares, fourths = ([Variable(k.constant(0)) for _ in range(self.rows)] for _ in range(2))
        for _, row, x in self.copied(inputs, gains):
            square = x * x
            squares[row].set(squares[row].get() + square)
            fourths[row].set(square.fma(square, fourths[row].get()))

        # From here on, lane i belongs to row i.
        (total,), (peaks,) = (
            run_sums([v.get() for v in sums], k.lanes) for sums in (squares, fourths)
        )
        k.report(Status.OUT_OF_RANGE, (total.is_nan() | (total > _LARGEST_SQUARE)).any())
        size = k.to_float(self.depth).fma(SMALLEST_SQUARE, total)
        is_usual = (total > _FOURTH_POWERS[0]) & (total < _FOURTH_POWERS[1])
        peak = is_usual.select(peaks.intrinsic("sqrt"), size)  # no square is larger
        step = (size * _LONGEST**-2).at_least(peak * _LARGEST**-2).intrinsic("sqrt")
        self.start.store(1 / step)
        # By Cauchy-Schwarz, n channels hold at most sqrt(n) times peak of the total.
        unread = needed.broadcast().intrinsic("sqrt") * peak
        is_peaked = (total * (1 - _LEAST_READ) < unread) & (total > 0)
        self._scales.store(step if self._product.is_plane else is_peaked.select(-step, step))

    def finish(self, extras: Sequence[Pointer]) -> None:
        k, (gains, needed) = self.k, extras
        factors = [(self.start + row).broadcast() for row in range(self.rows)]
        for pair in k.range(self._pairs):
            source, target = self.at(pair * (2 * k.lanes)), self._words.at(pair * k.lanes)
            for row, factor in enumerate(factors):
                # A second vector past the depth gives words that nothing reads.
                first, second = (
                    (source + (row + i * self.rows) * k.lanes).load() for i in range(2)
                )
                (target + row * k.lanes).store(Halves.rounded(first, second, factor))
        if not self._product.is_plane:
            steps = self._scales.load()
            with k.when((steps < 0).any()):
                self._gains.write(gains.address())
                is_uneven = self._mattering() < needed.broadcast()
                self._scales.store(is_uneven.select(steps, abs(steps)))
        self._words.prepare(self._words.written(), ())

    def _mattering(self) -> Vec:
        """Count, for each row, the words that keep enough bits once they are rounded."""
        k, words = self.k, self._words
        limit, counts = (
            _MATTERS / k.to_float(self.depth),
            [Variable(k.constant(0)) for _ in range(self.rows)],
        )
        for first in k.range(0, words.depth, k.lanes):
            is_real = k.lanes_below(words.depth - first)
            for row, count in enumerate(counts):
                x = words.at(first, row).load(is_real)
                squares = Dot.SHORTS(x, x, k.constant(0, INT32)).cast(FLOAT32)
                count.set(count.get() + squares.at_most(limit))
        return run_sums([count.get() for count in counts], k.lanes)[0] / limit

    def multiply(
        self,
        tile: Tile,
        inputs: Iterable[Segment],
        weights: Pointer,
        row_stride: Int,
        prefetchers: Sequence[Prefetcher],
    ) -> None:
        k, whole = self.k, tile.twin(INT32)
        self._words.multiply(whole, (), weights, row_stride, prefetchers)
        for row, (sums, integers) in enumerate(zip(tile.sums, whole.sums, strict=True)):
            scale = (self._scales + row).broadcast()
            for total, integer in zip(sums, integers, strict=True):
                total.set(integer.get().cast(FLOAT32) * scale)
        if not self._product.is_plane:
            with k.when((self._scales.load() < 0).any()), self.redoing(tile, self._scales):
                self._multiply_floats(tile, inputs, weights)
        last = self._product.integers.panel_rows(ceil_div(self.depth, 2))
        tile.scales = self.filter_row(tile, weights.viewed_as(FLOAT32), last)

    def _multiply_floats(self, tile: Tile, inputs: Iterable[Segment], weights: Pointer) -> None:
        k, filled = self.k, Variable(self.k.integer(0))
        gains = k.pointer(self._gains.read(), FLOAT32)
        for sources, count, _, _ in inputs:
            for offset in k.range(count):
                channel = filled.get() + offset
                is_low, gain = (channel % 2).equals(0), (gains + channel).broadcast()
                words = self.filter_row(tile, weights, self._words.weight_row(channel // 2))
                filters = [(is_low.select(w << 16, w) >> 16).cast(FLOAT32) * gain for w in words]
                for source, sums in zip(sources, tile.sums, strict=True):
                    x = (source + offset).broadcast()
                    for total, weight in zip(sums, filters, strict=True):
                        total.set(x.fma(weight, total.get()))
            filled.set(filled.get() + count)

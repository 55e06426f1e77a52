"""Plain multiply-adds, on inputs where they lie. This is direct arithmetic."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from convolt.codegen import Index, Int, Pointer, Variable, ceil_div
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.products.product import Packed, Problem, Product, Segment, Strip
from convolt.kernels.products.tile import (
    LONGEST_PLAIN_RUN,
    MOST_ROW_POINTERS,
    Panels,
    Prefetcher,
    Tile,
    tile_cycles,
    tile_rows,
)
from convolt.kernels.sums import guard_sums
from convolt.runtime import KernelBuilder, Setup, Tensor, filled_by

_USES_OF_A_FOLD = 300  # pixels, which repay packing its weights one by one
_MOST_PLANE_ROWS = 14  # these lie a constant apart, and so share one pointer


@dataclass(frozen=True)
class Fma(Product):
    is_long: bool = False
    """Whether its sums are too long for one running total."""
    is_packed: bool = True
    """False for weights that are read where they lie, through `Panels.view`."""

    @classmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        if problem.integers is not None:
            return math.inf
        # A few channels are folded, and so waste no lanes. Taps in the padding are skipped.
        vectors = ceil_div(problem.channels, setup.lanes())
        used = max(1, problem.channels / setup.lanes()) if vectors <= 3 else vectors
        return problem.inside * problem.depth * used / 2

    @classmethod
    def fitted(cls, setup: Setup, problem: Problem) -> Self:
        """Panels are narrow if they would not stay in L2, or if taller tiles spare many reads."""
        panels = Panels.derive(setup, problem.channels)
        if problem.is_plane:
            is_narrow = problem.channels >= 128
        else:
            is_narrow = setup.itemsize * problem.depth * panels.width > setup.target.l2_bytes * 0.6
        if is_narrow:
            panels = Panels.derive(setup, problem.channels, 2)
        elif not 0 < problem.uses < _USES_OF_A_FOLD:
            panels = panels.folded(setup, problem.channels, problem.unit)
        return cls(panels, problem.depth > LONGEST_PLAIN_RUN and setup.dtype.kind == "f")

    def rows(self, setup: Setup, pixels: int, *, is_plane: bool = False) -> int:
        most = _MOST_PLANE_ROWS if is_plane else MOST_ROW_POINTERS
        return tile_rows(setup, self.panels, pixels, most)

    def channel_cycles(self, rows: int) -> float:
        return tile_cycles(rows, self.panels)

    def pack(self, setup: Setup, staged: Tensor) -> Packed:
        return Packed(staged)

    def gated(self, setup: Setup, weights: Packed, gate: Tensor) -> Packed:
        packed, (pitch, fold) = weights.panels, (self.panels.pitch, self.panels.fold)
        scaled = Tensor.empty(packed.shape, packed.dtype)
        shape = (packed.shape[1], gate.size // fold, pitch, fold)
        strides = (packed.strides[1], pitch * fold, fold, 1)
        factors = gate.split_axis(0, shape[1]).with_axis(1)
        out = Formula().then("Mul", factors).over(scaled.view(shape, strides))
        return Packed(filled_by(scaled, elementwise(setup, packed.view(shape, strides), out)))

    def strip_size(self, depth: int, rows: int) -> int:
        return rows * _row_pitch(depth, self.panels.lanes)

    def strip(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> Strip:
        return _Strip(k, self, start, rows, depth)


@dataclass(frozen=True)
class _Strip(Strip):
    k: KernelBuilder
    product: Fma
    start: Pointer
    rows: int
    depth: Index

    def at(self, channel: Int, row: Index = 0) -> Pointer:
        assert isinstance(self.depth, int), "only strips of a constant depth are written"
        return self.start + (channel + row * _row_pitch(self.depth, self.k.lanes))

    def written(self, last_row: Int | None = None) -> Iterator[Segment]:
        rows = [self.at(self.k.integer(0), row) for row in range(self.rows)]
        yield Segment(rows, self.depth, self.k.lanes)

    def prepare(self, inputs: Iterable[Segment], extras: Sequence[Pointer]) -> None:
        """Do nothing: the inputs are multiplied as they are."""

    def multiply(
        self,
        tile: Tile,
        inputs: Iterable[Segment],
        weights: Pointer,
        row_stride: Int,
        prefetchers: Sequence[Prefetcher],
    ) -> None:
        k, row = self.k, Variable(weights)
        stride = self.product.panels.pitch if self.product.is_packed else row_stride
        tile.start_from_bias()
        guard = guard_sums(k, tile.totals, is_long=self.product.is_long)
        for pointers, depth, _, is_inside in inputs:
            for start, length in guard.runs(depth):
                with contextlib.nullcontext() if is_inside is None else k.when(is_inside):
                    run = [pointer + start for pointer in pointers]
                    filters = row.get() + start * stride
                    tile.accumulate(run, filters, length, stride, prefetchers, self.product.dot)
            row.set(row.get() + depth * stride)
        guard.finish()


def _row_pitch(depth: int, lanes: int) -> int:
    """Leave room for the last store to overhang, and keep rows out of each other's cache sets."""
    return ((ceil_div(depth, lanes) + 1) // 2 * 2 + 1) * lanes

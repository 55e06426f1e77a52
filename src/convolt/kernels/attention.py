"""Softmax(queries x keys) x values, a block of keys at a time, without storing the scores.

Vectors run along a panel of queries, so the softmax never combines lanes. Both products are then
the same register tile: keys and values are read an element at a time, in any layout, and only a
panel's queries and results are transposed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convolt.codegen import Array, Int, Mask, Pointer, Variable, Vec, ceil_div, transposed
from convolt.codegen.elementary import decay
from convolt.kernels.attention_row import attend_row
from convolt.kernels.epilogue.mapped import Formula, Mapped, MappedArray, coalesce_mapped
from convolt.kernels.products.tile import Panels, Tile, tile_rows
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work
from convolt.symbols import fixed, least

_BLOCK = 120  # keys. Their scores stay in L1, and most heights of a tile divide it.
_SINGLE_LANES = 3  # of a panel, which take as long as a query that goes singly
_SLACK = 16  # rows after each matrix in scratch, for a tile or a transposed square to overhang
_WIDEST = 3  # vectors. The tile is then 8 high, which divides the usual widths of a head.


@dataclass(frozen=True)
class AttentionSchedule:
    panels: Panels
    key_rows: int
    feature_rows: int
    zeroes_nan: bool


def attention(
    setup: Setup,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scores: Formula,
    out: Mapped,
    *,
    scale: Tensor,
    zeroes_nan: bool = False,
) -> Call:
    """Attend. Tensors are [*stack, tokens, features], with adjacent features in queries and out.

    The queries are multiplied by scale, and their products with the keys go through scores, whose
    operands are [*stack, keys, queries]. With zeroes_nan, weights that would be NaN are 0.
    """
    *stack, count, depth = queries.shape
    length, features = values.shape[-2:]
    unstored = scale.broadcast_to((*stack, length, count))
    *factors, adjusted, out = coalesce_mapped(
        [*map(Formula().over, (queries, keys, values)), scores.over(unstored), out], 0, len(stack)
    )
    are_rows, rest = keys.strides[-1] == values.strides[-1] == 1, count % setup.lanes()
    # In arithmetic, so that a stream of lengths takes one path and one kernel.
    singles = rest * (1 - least(1, rest // (setup.lanes() // _SINGLE_LANES + 1))) if are_rows else 0
    has_singles = are_rows and (not setup.fits_tiles or singles > 0)
    panels = _panels(setup, count - singles)
    # Neither the sum within a block nor that of the blocks may grow long.
    block = next(size for size in itertools.count(_BLOCK, _BLOCK) if length < (size + 1) ** 2)
    key_rows, feature_rows = (tile_rows(setup, panels, n) for n in (least(length, block), features))
    schedule = AttentionSchedule(panels, key_rows, feature_rows, zeroes_nan)
    tasks = math.prod(stack) * (panels.count(count - singles) + least(1, singles))
    work = Work(
        tasks,
        tasks * panels.vectors * length * ((depth + features) / 2 + 6),
        setup.itemsize * panels.width * (depth + block + features + 3 * _SLACK),
    )
    by_queries = adjusted.viewed(lambda x: x.move_axis(-1, -2))
    return _attention.call(
        setup,
        work,
        schedule,
        factors=tuple(factor.tensor for factor in factors),
        scale=scale,
        scores=adjusted.argument(fixed_axes=len(out.shape) - 2),
        by_queries=(by_queries.argument(),) if has_singles else (),
        out=out.argument(),
        block=block,
        singles=singles,
    )


def _panels(setup: Setup, queries: int) -> Panels:
    """A stream of lengths gets one kernel for each width of the last panel."""
    widest, lanes = min(_WIDEST, setup.target.registers // 8), setup.lanes()
    if setup.fits_tiles:
        return Panels.derive(setup, queries or 1, widest)
    return Panels(lanes, widest, fixed(ceil_div(queries, lanes) % widest) or widest, is_ragged=True)


@Kernel
def _attention(
    k: KernelBuilder,
    schedule: AttentionSchedule,
    /,
    *,
    factors: Sequence[Array],
    scale: Array,
    scores: MappedArray,
    by_queries: Sequence[MappedArray],
    out: MappedArray,
    block: Int,
    singles: Int,
) -> None:
    """The last queries of a head may go singly, in a task of their own, and read `by_queries`."""
    *stack, count, features = out.shape
    width, paneled, factor = schedule.panels.width, count - singles, scale.pointer.broadcast()
    for *head, panel in k.tasks(*stack, ceil_div(paneled, width) + singles.at_most(1)):
        with k.when(panel * width < paneled):
            task = _Task(k, schedule, factors[0].shape[-1], features, block)
            task.run(factors, factor, scores, out, head, panel * width, paneled)
        for turned in by_queries:
            with k.when(panel * width >= paneled):
                for query in k.range(paneled, count):
                    point = [*head, query]
                    attend_row(
                        k,
                        factors,
                        factor,
                        turned,
                        out,
                        point,
                        block,
                        zeroes_nan=schedule.zeroes_nan,
                    )


class _Task:
    """One panel of queries. Its matrices in scratch have a column for each."""

    def __init__(
        self, k: KernelBuilder, schedule: AttentionSchedule, depth: Int, features: Int, block: Int
    ) -> None:
        self.k, self.schedule, self.width = k, schedule, schedule.panels.width
        self.depth, self.features, self.block = depth, features, block
        self.queries = k.scratch
        self.weights = self.queries + (depth + _SLACK) * self.width
        self.mixed = self.weights + (block + _SLACK) * self.width
        self.totals = k.local(self.width)

    def run(
        self,
        factors: Sequence[Array],
        scale: Vec,
        scores: MappedArray,
        out: MappedArray,
        head: Sequence[Int],
        first: Int,
        stop: Int,
    ) -> None:
        """Attend for a panel of the queries from first up to stop."""
        k, (queries, keys, values) = self.k, factors
        self.load(queries, head, first, stop - first, scale)
        for masks in self.schedule.panels.masks(k, stop - first):
            tops = [Variable(k.constant(float(np.finfo(k.dtype).min))) for _ in masks]
            totals = [Variable(k.constant(0)) for _ in masks]
            for start in k.range(0, keys.shape[-2], self.block):
                length = (keys.shape[-2] - start).at_most(self.block)
                earlier = [top.get() for top in tops]
                self.score(keys, scores, [*head, start], first, length, masks, tops)
                peaks = [top.get() for top in tops]
                fades = [decay(old - new) for old, new in zip(earlier, peaks, strict=True)]
                sums = self.weigh(length, peaks)
                for total, fade, more in zip(totals, fades, sums, strict=True):
                    total.set(total.get().fma(fade, more))
                self.mix(values, [*head, start], length, fades)
            for index, total in enumerate(totals):
                (self.totals + index * k.lanes).store(total.get())
        self.store(out, head, first, stop - first)

    def load(
        self, queries: Array, head: Sequence[Int], first: Int, remaining: Int, scale: Vec
    ) -> None:
        """Transpose the queries, and clear the results. Surplus columns repeat the last query."""
        k = self.k
        for column in k.range(0, remaining.at_most(self.width), k.lanes):
            start, last = queries.at(*head, first + column), remaining - column - 1
            for top in k.range(0, self.depth, k.lanes):
                mask = k.lanes_below(self.depth - top)
                rows = [start + last.at_most(row) * queries.strides[-2] for row in range(k.lanes)]
                square = transposed([(row + top).load(mask) * scale for row in rows])
                for row, vector in enumerate(square):
                    (self.queries + top * self.width + column + row * self.width).store(vector)
        for offset in k.range(0, (self.features + _SLACK) * self.width, k.lanes):
            (self.mixed + offset).store(k.constant(0))

    def score(
        self,
        keys: Array,
        scores: MappedArray,
        corner: Sequence[Int],
        first: Int,
        length: Int,
        masks: Sequence[Mask | None],
        tops: Sequence[Variable[Vec]],
    ) -> None:
        """Write a block's scores, and raise the tops to them. NaN shows only in the weights."""
        k, origin = self.k, scores.at(*corner)
        tiles = self._tiles(
            keys.at(*corner),
            keys.strides[-2:],
            (length, self.depth),
            self.queries,
            self.schedule.key_rows,
            len(masks),
        )
        for start, rows, products in tiles:
            for row, index in itertools.product(rows, range(len(masks))):
                later = scores.moved(origin, -2, row + 2 * len(rows))
                scores.prefetch(later, first + index * k.lanes)
            for index, (mask, top) in enumerate(zip(masks, tops, strict=True)):
                column = scores.column(origin, first + index * k.lanes, mask)
                target = self.weights + start * self.width + index * k.lanes
                for number, (row, vectors) in enumerate(zip(rows, products, strict=True)):
                    score = column.applied(scores.moved(origin, -2, row), vectors[index])
                    (target + number * self.width).store(score)
                    top.set(top.get().at_least(score))

    def weigh(self, length: Int, peaks: Sequence[Vec]) -> list[Vec]:
        """Turn a block's scores into weights, and return their sums."""
        k = self.k
        sums = [Variable(k.constant(0)) for _ in peaks]
        for key in k.range(length):
            for index, (peak, total) in enumerate(zip(peaks, sums, strict=True)):
                place = self.weights + key * self.width + index * k.lanes
                place.store(weight := decay(place.load() - peak))
                total.set(total.get() + weight)
        return [total.get() for total in sums]

    def mix(self, values: Array, corner: Sequence[Int], length: Int, fades: Sequence[Vec]) -> None:
        """Fade the results so far, and add a block's weighted values."""
        tiles = self._tiles(
            values.at(*corner),
            values.strides[-2:][::-1],
            (self.features, length),
            self.weights,
            self.schedule.feature_rows,
            len(fades),
        )
        for start, _, products in tiles:
            for number, vectors in enumerate(products):
                for index, (fade, more) in enumerate(zip(fades, vectors, strict=True)):
                    offset = number * self.width + index * self.k.lanes
                    place = self.mixed + start * self.width + offset
                    place.store(place.load().fma(fade, more))

    def store(self, out: MappedArray, head: Sequence[Int], first: Int, remaining: Int) -> None:
        k = self.k
        square = k.local(k.lanes * k.lanes)
        for column in k.range(0, remaining.at_most(self.width), k.lanes):
            total, target = (self.totals + column).load(), out.at(*head, first + column)
            inverse = 1 / total
            for top in k.range(0, self.features, k.lanes):
                start = self.mixed + top * self.width + column
                rows = [(start + row * self.width).load() * inverse for row in range(k.lanes)]
                if self.schedule.zeroes_nan:
                    rows = [(total > 0).select(row, 0.0) for row in rows]
                for row, vector in enumerate(transposed(rows)):
                    (square + row * k.lanes).store(vector)
                features = out.column(target, top, k.lanes_below(self.features - top))
                for query in k.range((remaining - column).at_most(k.lanes)):
                    features.store(out.moved(target, -2, query), (square + query * k.lanes).load())

    def _tiles(
        self,
        matrix: Pointer,
        strides: Sequence[Int],
        shape: Sequence[Int],
        panel: Pointer,
        height: int,
        vectors: int,
    ) -> Iterator[tuple[Int, list[Int], list[list[Vec]]]]:
        """Loop over the tiles of a matrix times a panel, giving their start, rows and sums.

        Surplus rows repeat the last.
        """
        k, (count, depth) = self.k, shape
        for start in k.range(0, count, height):
            rows = [(start + row).at_most(count - 1) for row in range(height)]
            inputs = [(matrix + row * strides[0]).opaque() for row in rows]
            tile = Tile(k, height, self.schedule.panels, [None] * vectors)
            for step in k.range(depth):
                tile.step([row + step * strides[1] for row in inputs], panel + step * self.width)
            yield start, rows, tile.values()

"""What the products that copy their inputs share: the strip's layout, and the paired tile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from numpy.typing import NDArray

from convolt.codegen import Index, Int, Pointer, Variable, Vec, ceil_div
from convolt.kernels.products.product import Product, Segment, Strip
from convolt.kernels.products.tile import Panels, Prefetcher, Tile, best_rows
from convolt.runtime import KernelBuilder, Setup


class InterleavedStrip(Strip):
    """Two vectors with a number for each row, and then the inputs.

    Each vector of inputs follows the same one of the row before. If they are paired, the first two
    thirds form the pairs, and the last third is multiplied plainly.
    """

    def __init__(
        self, k: KernelBuilder, start: Pointer, rows: int, depth: Index, width: int
    ) -> None:
        self.k, self.start, self.rows, self.width = k, start, rows, width
        self.depth = k.integer(depth)
        self.steps = ceil_div(self.depth, 3)

    @staticmethod
    def size(depth: int, rows: int, lanes: int) -> int:
        return (ceil_div(depth, lanes) * rows + 2) * lanes

    def at(self, channel: Int, row: Index = 0) -> Pointer:
        lanes = self.k.lanes
        vector = channel // lanes * (self.rows * lanes)
        return self.start + (vector + channel % lanes) + (row + 2) * lanes

    def written(self, last_row: Int | None = None) -> Iterator[Segment]:
        rows = [row if last_row is None else last_row.at_most(row) for row in range(self.rows)]
        starts = [self.at(self.k.integer(0), row) for row in rows]
        yield Segment(starts, self.depth, self.rows * self.k.lanes)

    def weight_row(self, channel: Int) -> Int:
        """Return the row of a panel that holds an input's weights."""
        return channel

    def paired_row(self, channel: Int) -> Int:
        """Return that row if the weights are dealt to steps."""
        plain = 3 * (channel - (self.depth - self.steps)) + 2
        return (channel < 2 * self.steps).select(channel + channel // 2, plain)

    def copied(self, inputs: Iterable[Segment], gains: Pointer) -> Iterator[tuple[Int, int, Vec]]:
        """Copy the inputs times their gains, giving each vector with its first channel and row."""
        k, filled = self.k, Variable(self.k.integer(0))
        for sources, channels, spread, _ in inputs:
            count = k.integer(channels)
            for vector in k.range(ceil_div(count, k.lanes)):
                channel = filled.get() + vector * k.lanes
                is_real = k.lanes_below(count - vector * k.lanes)
                gain, target = (gains + channel).load(is_real), self.at(channel)
                # Backwards, since in place a surplus row reads one that comes before it.
                for row in reversed(range(self.rows)):
                    x = (sources[row] + vector * spread).load(is_real) * gain
                    (target + row * k.lanes).store(x)
                    yield channel, row, x
            filled.set(filled.get() + count)

    def spilled(self, tile: Tile) -> Pointer:
        """Return a copy of a tile's sums in memory, where they do not compete for registers."""
        kept = self.k.local(self.rows * self.width).opaque()
        tile.spill(kept, self.width)
        return kept

    @contextmanager
    def redoing(self, tile: Tile, marks: Pointer) -> Iterator[None]:
        """Let the body compute a tile anew, and keep of that the rows whose marks are negative.

        So no row depends on the others in its tile.
        """
        k = self.k
        kept = self.spilled(tile)
        for total in tile.totals:
            total.set(k.constant(0))
        yield
        for row, sums in enumerate(tile.sums):
            is_marked = (marks + row).broadcast() < 0
            for index, total in enumerate(sums):
                before = (kept + row * self.width + index * k.lanes).load()
                total.set(is_marked.select(total.get(), before))

    def filter_row(self, tile: Tile, weights: Pointer, row: Index) -> list[Vec]:
        """Return one row of a panel."""
        start = weights + row * self.width
        return [(start + index * self.k.lanes).load() for index in range(len(tile.sums[0]))]

    def pairs(
        self, tile: Tile, weights: Pointer, steps: Int, prefetchers: Sequence[Prefetcher]
    ) -> Iterator[tuple[Variable[Vec], Sequence[Vec], Sequence[Vec]]]:
        """Loop over the steps, giving each sum of the tile with its three inputs and weights."""
        k, width = self.k, self.width
        cursors = Variable(self.at(k.integer(0))), Variable(self.at(self.depth - self.steps))
        for step in k.range(0, steps * (3 * width), 3 * width):
            first = weights + step
            filters = [
                [(first + (part * width + index * k.lanes)).load() for part in range(3)]
                for index in range(len(tile.sums[0]))
            ]
            pair, plain = (cursor.get() for cursor in cursors)
            for row, sums in enumerate(tile.sums):
                inputs = [(x + row * k.lanes).broadcast() for x in (pair, pair + 1, plain)]
                for total, three in zip(sums, filters, strict=True):
                    yield total, inputs, three
                # In one run, their scalar steps would leave the vector units idle.
                for number, prefetcher in enumerate(prefetchers):
                    if row == min(2 * number + 1, len(tile.sums) - 1):
                        prefetcher.advance()
            for cursor, count in zip(cursors, (2, 1), strict=True):
                cursor.set(self._advanced(cursor.get(), count))

    def _advanced(self, place: Pointer, channels: int) -> Pointer:
        """Return `at` of a later channel in fewer instructions, since vectors are aligned."""
        moved = (place + channels).opaque()
        is_past = (moved.address() % self.k.target.vector_bytes).equals(0)
        return is_past.select((moved + (self.rows - 1) * self.k.lanes).opaque(), moved)


def deal_to_steps(weights: NDArray[Any], rows: NDArray[Any]) -> None:
    """Copy [..., depth, channels] into zeros that have three rows for each step."""
    depth, steps = weights.shape[-2], rows.shape[-2] // 3
    for part in range(2):
        rows[..., part::3, :] = weights[..., part : 2 * steps : 2, :]
    # The first plain channels may be in a pair already, and keep their weights of zero.
    rows[..., 2 + 3 * (3 * steps - depth) :: 3, :] = weights[..., 2 * steps :, :]


def pairing_panels(setup: Setup, channels: int) -> Panels:
    vectors = ceil_div(channels, setup.lanes())
    return Panels.derive(setup, channels, 3 if vectors % 2 and vectors % 3 == 0 else 2)


def pairing_width(setup: Setup, channels: int) -> float:
    """Return the vectors of outputs, counting more for a panel of one, which waits for loads."""
    is_single = pairing_panels(setup, channels).last_vectors == 1
    return ceil_div(channels, setup.lanes()) + (0.6 if is_single else 0)


class Pairing(Product):
    """A product whose tile is that of `InterleavedStrip.pairs`."""

    form: ClassVar[str | None] = "pairing"
    rounds = 3

    def rows(self, setup: Setup, pixels: int, *, is_plane: bool = False) -> int:
        # Registers hold three rows of weights, three inputs and two sums of one with the other.
        tallest = max(1, (setup.target.registers - 6) // self.panels.vectors - 3)
        return best_rows(setup, min(10, self.panels.lanes, tallest), pixels, self.channel_cycles)

    def channel_cycles(self, rows: int) -> float:
        """It loads two vectors a cycle."""
        vectors = self.panels.vectors
        return (max(rows * vectors, 1.6 * (rows + vectors), 8) + 0.5) / 3

"""The register tile at the heart of every matrix product, its schedule, and its weights' layout."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from convolt.codegen import Builder, Index, Int, Mask, Pointer, Target, Variable, Vec, ceil_div
from convolt.kernels.mapped import MappedArray, Place
from convolt.runtime import Tensor, aligned_zeros

_UNROLL = 4
_MOST_ROW_POINTERS = 10  # what the general-purpose registers can hold


@dataclass(frozen=True)
class Panels:
    """How output channels divide into panels, each as wide as a register tile."""

    lanes: int
    vectors: int
    last_vectors: int
    is_ragged: bool
    """Whether the very last vector is partial."""

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def derive(target: Target, channels: int, widest: int | None = None) -> Panels:
        """Prefer wide tiles, which load least per multiplication, and equal panels."""
        lanes = target.lanes()
        needed = ceil_div(channels, lanes)
        widest = widest or (4 if target.registers >= 32 else 2)
        widths = [width for width in range(widest, widest // 2, -1) if needed % width == 0]
        vectors = widths[0] if widths else min(needed, widest)
        if widest >= 4 and needed % vectors == 1:
            # A last panel of one vector would wait for its own results.
            vectors = next((v for v in (3, 5) if needed % v != 1), vectors)
        return Panels(lanes, vectors, needed % vectors or vectors, channels % lanes != 0)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def count(self, channels: int) -> int:
        return ceil_div(channels, self.width)

    def masks(self, k: Builder, remaining: Int) -> Iterator[list[Mask | None]]:
        """Emit the body for each kind of panel, given the channels from this one on.

        Gives one entry per vector: its mask, or None if it is whole.
        """
        last: list[Mask | None] = [None] * self.last_vectors
        if self.is_ragged:
            last[-1] = k.lanes_below(remaining - (self.last_vectors - 1) * self.lanes)
        if self.last_vectors == self.vectors:
            yield last
            return
        for is_last in k.either(remaining < self.width):
            yield last if is_last else [None] * self.vectors

    def pack(self, weights: NDArray[Any]) -> Tensor:
        """Rearrange [groups, depth, channels] as [groups, panels, depth, width]."""
        groups, depth, channels = weights.shape
        packed = aligned_zeros((groups, self.count(channels), depth, self.width))
        for panel, start in enumerate(range(0, channels, self.width)):
            part = weights[:, :, start : start + self.width]
            packed[:, panel, :, : part.shape[2]] = part
        return Tensor.wrap(packed)

    def view(self, weights: Tensor) -> Tensor:
        """Return the same arrangement without packing. The channels must be adjacent."""
        (groups, depth, channels), (group_stride, row_stride, _) = weights.shape, weights.strides
        shape = (groups, self.count(channels), depth, self.width)
        return weights.view(shape, (group_stride, self.width, row_stride, 1))


def tile_rows(target: Target, panels: Panels, pixels: int, most: int = _MOST_ROW_POINTERS) -> int:
    """Return the tile's height. Few pixels get the height that wastes least."""
    # One register holds each vector of weights, and one the broadcast input.
    tallest = min(most, (target.registers - 1) // panels.vectors - 1)
    if pixels <= 2:
        return max(1, pixels)
    heights = [tallest, *(rows for rows in (8, 7, 5, 4) if rows < tallest and target.fits_tiles)]

    def cycles(rows: int) -> float:
        # Each height is one more kernel to compile, so another must be clearly better.
        surcharge = 1.03 if rows < tallest else 1
        return ceil_div(pixels, rows) * tile_cycles(rows, panels.vectors) * surcharge

    return min(heights, key=cycles)


def tile_cycles(rows: int, vectors: int) -> float:
    """Estimate one step of a tile: two multiplications or two loads a cycle, latency 4."""
    return max(rows * vectors / 2, (rows + vectors) / 2, 4) + 0.1 * vectors + 0.2


class Prefetcher:
    """Walks the weights that come next into L2 while the current ones are multiplied."""

    def __init__(self, start: Pointer, step: Int) -> None:
        self._next, self._step = Variable(start), step

    def advance(self) -> None:
        pointer = self._next.get()
        pointer.prefetch(level=2)
        self._next.set(pointer + self._step)


class Tile:
    """Sums for some pixels by some vectors of output channels, held in registers."""

    def __init__(self, k: Builder, rows: int, masks: Sequence[Mask | None]) -> None:
        self._k, self._masks = k, masks
        self._sums = [[Variable(k.constant(0)) for _ in masks] for _ in range(rows)]

    def step(self, inputs: Sequence[Pointer], weights: Pointer, *, is_packed: bool = True) -> None:
        """Add the products of one input element per pixel and one row of weights."""
        filters = [
            (weights + index * self._k.lanes).load(None if is_packed else mask)
            for index, mask in enumerate(self._masks)
        ]
        for pointer, sums in zip(inputs, self._sums, strict=True):
            element = pointer.broadcast()
            for vector, total in zip(filters, sums, strict=True):
                total.set(element.fma(vector, total.get()))

    def accumulate(
        self,
        inputs: Sequence[Pointer],
        weights: Pointer,
        depth: Index,
        row_stride: Index,
        prefetcher: Prefetcher,
    ) -> None:
        """Take depth steps along adjacent input elements. Packed weights have a constant stride."""

        def step(index: Int) -> None:
            row = weights + index * row_stride
            self.step([p + index for p in inputs], row, is_packed=isinstance(row_stride, int))
            prefetcher.advance()

        whole = depth - depth % _UNROLL
        for start in self._k.range(0, whole, _UNROLL):
            for offset in range(_UNROLL):
                step(start + offset)
        if isinstance(depth, Int) or whole != depth:
            for index in self._k.range(whole, depth):
                step(index)

    def values(self) -> list[list[Vec]]:
        return [[total.get() for total in sums] for sums in self._sums]

    def store(self, out: MappedArray, places: Sequence[Place], channel: Int) -> None:
        """Write the tile, last row first: a surplus row shares a place with the last real one."""
        for index, mask in enumerate(self._masks):
            column = out.column(places[0], channel + index * self._k.lanes, mask)
            for place, sums in reversed(list(zip(places, self._sums, strict=True))):
                column.store(place, sums[index].get())

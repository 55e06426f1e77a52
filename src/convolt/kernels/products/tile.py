"""The register tile at the heart of every matrix product, its schedule, and its weights' layout."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from convolt.codegen import (
    CACHE_LINE,
    Builder,
    DType,
    Index,
    Int,
    Mask,
    Pointer,
    Variable,
    Vec,
    ceil_div,
    run_sums,
)
from convolt.kernels.epilogue.mapped import MappedArray, Place
from convolt.kernels.products.dots import Dot
from convolt.runtime import Schedule, Setup, Tensor
from convolt.symbols import cached, fixed

LONGEST_PLAIN_RUN = 5120
"""The greatest depth that one running sum may cover. A longer one needs `LongSums`."""

WIDEST_FOLD = 8
_UNROLL = 4
_MOST_FOLDED = 5  # vectors. Folding changes the rounding, so no schedule may affect it.
MOST_ROW_POINTERS = 10  # what the general-purpose registers can hold


@dataclass(frozen=True)
class Panels:
    """How output channels divide into panels, each as wide as a register tile."""

    lanes: int
    vectors: int
    last_vectors: int
    is_ragged: bool
    """Whether the very last vector is partial."""
    fold: int = 1
    """How many input channels a step takes. Each output channel then has that many lanes, which
    are added up at the end, so that a few channels still fill whole vectors."""
    folded_vectors: int = 0

    @staticmethod
    @cached(1024)
    def derive(setup: Setup, channels: int, widest: int | None = None) -> Panels:
        """Prefer wide tiles, which load least per multiplication, and equal panels."""
        lanes = setup.lanes()
        needed = ceil_div(channels, lanes)
        widest = widest or (4 if setup.target.registers >= 32 else 2)
        widths = [width for width in range(widest, widest // 2, -1) if needed % width == 0]
        vectors = widths[0] if widths else min(needed, widest)
        if widest >= 4 and needed % vectors == 1:
            # A last panel of one vector would wait for its own results.
            vectors = next((v for v in (3, 5) if needed % v != 1), vectors)
        if setup.schedule.tile_vectors and needed > _MOST_FOLDED:
            vectors = min(setup.schedule.tile_vectors, needed)
        last_vectors = fixed(needed % vectors or vectors)
        return Panels(lanes, fixed(vectors), last_vectors, channels % lanes != 0)

    @staticmethod
    def single(channels: int) -> Panels:
        """Return one panel for all channels, which is a plain matrix."""
        return Panels(channels, 1, 1, is_ragged=False)

    @cached(1024)
    def folded(self, setup: Setup, channels: int, depth_unit: int) -> Panels:
        """Return the fastest fold, given a number that divides every run of input channels."""
        most = _MOST_FOLDED if setup.target.registers >= 32 else 3
        options = [self]
        for fold in (2, 4, WIDEST_FOLD):
            vectors = ceil_div(channels * fold, self.lanes)
            if (
                channels <= self.width
                and fold <= self.lanes
                and depth_unit % fold == 0
                and vectors <= most
            ):
                options.append(replace(self, fold=fold, folded_vectors=fixed(vectors)))

        def cycles(panels: Panels) -> float:
            rows = tile_rows(replace(setup, schedule=Schedule()), panels, pixels=10**6)
            return tile_cycles(rows, panels) / rows * (1 + 0.05 * panels.fold)

        return min(options, key=cycles)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def sum_vectors(self) -> int:
        """The registers that one pixel's sums take."""
        return self.folded_vectors or self.vectors

    @property
    def pitch(self) -> int:
        """The packed weights per input channel."""
        return self.sum_vectors * self.lanes // self.fold

    def count(self, channels: int) -> int:
        return ceil_div(channels, self.width)

    def masks(self, k: Builder, remaining: Int) -> Iterator[list[Mask | None]]:
        """Emit the body for each kind of panel, given the channels from this one on.

        Gives one entry per vector: its mask, or None if it is whole.
        """
        last: list[Mask | None] = [None] * self.last_vectors
        if self.is_ragged:
            last[-1] = k.lanes_below(remaining - (self.last_vectors - 1) * self.lanes)
        is_mask_cheap = k.target.isa.has_masked_moves or not self.is_ragged
        if self.last_vectors == self.vectors and is_mask_cheap:
            yield last
            return
        for is_last in k.either(remaining < self.width):
            yield last if is_last else [None] * self.vectors

    def view(self, weights: Tensor) -> Tensor:
        """See [groups, depth, channels], with adjacent channels, as `pack_panels` arranges it."""
        (groups, depth, channels), (group_stride, row_stride, _) = weights.shape, weights.strides
        shape = (groups, self.count(channels), depth, self.width)
        return weights.view(shape, (group_stride, self.width, row_stride, 1))


def tile_rows(setup: Setup, panels: Panels, pixels: int, most: int = MOST_ROW_POINTERS) -> int:
    """Return the tile's height. Few pixels get the height that wastes least."""
    free = setup.target.registers - setup.target.isa.broadcast_registers
    tallest = min(most, free // panels.sum_vectors - 1)  # the weights take one row
    return best_rows(setup, tallest, pixels, lambda rows: tile_cycles(rows, panels))


def best_rows(setup: Setup, tallest: int, pixels: int, step_cycles: Callable[[int], float]) -> int:
    if setup.schedule.tile_rows:
        return min(setup.schedule.tile_rows, tallest)
    if pixels <= 2:
        return fixed(max(1, pixels))
    if not setup.fits_tiles:
        return tallest

    def cycles(rows: int) -> float:
        # Each height is one more kernel to compile, so another must be clearly better.
        return ceil_div(pixels, rows) * step_cycles(rows) * (1.03 if rows < tallest else 1)

    return min([tallest, *(rows for rows in (9, 8, 7, 5, 4) if rows < tallest)], key=cycles)


def tile_cycles(rows: int, panels: Panels) -> float:
    """Estimate a tile's time per input channel: two multiplications a cycle, fewer loads."""
    vectors = panels.sum_vectors
    return (max(rows * vectors / 2, 0.6 * (rows + vectors), 4) + 0.1 * vectors + 0.2) / panels.fold


class Prefetcher:
    """Walks what is needed next into the cache, a step at a time, while a tile multiplies."""

    def __init__(self, start: Pointer, step: Int) -> None:
        self._next, self._step = Variable(start), step

    def advance(self, steps: int = 1) -> None:
        pointer = self._next.get()
        pointer.prefetch(level=2)
        self._next.set(pointer + self._step * steps)


class Tile:
    """Sums for some pixels by some vectors of output channels, held in registers."""

    def __init__(
        self,
        k: Builder,
        rows: int,
        panels: Panels,
        masks: Sequence[Mask | None],
        biases: Sequence[Vec] = (),
    ) -> None:
        self._k, self._masks, self._fold, self._biases = k, masks, panels.fold, biases
        self._has_bias = False
        vectors = panels.folded_vectors or len(masks)
        self.scales: Sequence[Vec | None] = [None] * len(masks)
        """Factors by which each vector of channels is still to be multiplied."""
        self.sums = [[Variable(k.constant(0)) for _ in range(vectors)] for _ in range(rows)]

    @property
    def totals(self) -> list[Variable[Vec]]:
        return [total for sums in self.sums for total in sums]

    def twin(self, dtype: DType) -> Tile:
        """Return a tile of the same size, with sums of another type and without a bias."""
        twin = copy.copy(self)
        twin._biases = ()
        twin.sums = [[Variable(self._k.constant(0, dtype)) for _ in sums] for sums in self.sums]
        return twin

    def start_from_bias(self) -> None:
        """Spare the epilogue its first addition, if that is a bias."""
        self._has_bias = bool(self._biases) and self._fold == 1
        for index, bias in enumerate(self._biases if self._has_bias else ()):
            for sums in self.sums:
                sums[index].set(bias)

    def step(
        self,
        inputs: Sequence[Pointer],
        weights: Pointer,
        dot: Dot | None = None,
        *,
        is_packed: bool = True,
    ) -> None:
        """Add the products of one input element per pixel, or a fold of them, and their weights."""
        masks = [None] * len(self.sums[0]) if is_packed else self._masks
        filters = [(weights + index * self._k.lanes).load(mask) for index, mask in enumerate(masks)]
        for pointer, sums in zip(inputs, self.sums, strict=True):
            element = pointer.broadcast(self._fold)
            for vector, total in zip(filters, sums, strict=True):
                total.set((dot or Vec.fma)(element, vector, total.get()))

    def accumulate(
        self,
        inputs: Sequence[Pointer],
        weights: Pointer,
        depth: Index,
        row_stride: Index,
        prefetchers: Sequence[Prefetcher] = (),
        dot: Dot | None = None,
    ) -> None:
        """Take depth adjacent input elements. Packed weights have a constant row stride."""

        def step(index: Int, ahead: int = 1) -> None:
            row = weights + index * row_stride
            self.step([p + index for p in inputs], row, dot, is_packed=isinstance(row_stride, int))
            for prefetcher in prefetchers if ahead else ():
                prefetcher.advance(ahead)

        # Unrolled, a stride that is not constant takes more registers than there are.
        unrolled = max(_UNROLL if isinstance(row_stride, int) else 1, self._fold)
        is_narrow = len(self.sums[0]) * self._k.target.vector_bytes <= CACHE_LINE
        turn = 2 if is_narrow and self._fold == 1 < unrolled else 1  # steps for each prefetch
        whole = depth - depth % unrolled
        for start in self._k.range(0, whole, unrolled):
            for offset in range(0, unrolled, self._fold):
                step(start + offset, 0 if offset % turn else turn)
        if self._fold < unrolled and (isinstance(depth, Int) or whole != depth):
            for index in self._k.range(whole, depth, self._fold):
                step(index)

    def values(self) -> list[list[Vec]]:
        return [run_sums([total.get() for total in sums], self._fold) for sums in self.sums]

    def spill(self, start: Pointer, pitch: Index) -> None:
        """Write whole vectors to scratch."""
        for row, values in enumerate(self.values()):
            for index, (value, scale) in enumerate(zip(values, self.scales, strict=False)):
                scaled = value if scale is None else value * scale
                (start + row * pitch + index * self._k.lanes).store(scaled)

    def store(self, out: MappedArray, places: Sequence[Place], channel: Int) -> None:
        columns = zip(*self.values(), strict=True)
        for index, (mask, values) in enumerate(zip(self._masks, columns, strict=False)):
            column = out.column(places[0], channel + index * self._k.lanes, mask)
            column.store_tile(
                self._k, places, values, scale=self.scales[index], has_bias=self._has_bias
            )

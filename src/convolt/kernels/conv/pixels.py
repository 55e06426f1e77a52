"""Implicit im2col: where a run of output pixels finds its inputs, in a channels-last image.

Tensors are [groups, batch, *spatial, channels]. A tap in the padding points at a pixel
of zeros, or of the zero point if it is quantised.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convolt.codegen import (
    Array,
    Bool,
    Builder,
    Int,
    Pointer,
    Table,
    Variable,
    ceil_div,
    every,
    product_of,
    some,
    unravel,
)
from convolt.geometry import Window
from convolt.kernels.epilogue.mapped import Formula, Mapped, MappedArray, Place, coalesce_mapped
from convolt.kernels.filler import filler
from convolt.kernels.products import Segment
from convolt.kernels.sweeps import pixel_sweep, window_rows
from convolt.runtime import Composite, Setup, Shape, Sweep, Tensor
from convolt.symbols import most

Points = Sequence[Sequence[Int]]


class Run(NamedTuple):
    """Some `consecutive` pixels."""

    first: Int
    length: int
    grid: Sequence[Int]


class Pixels(NamedTuple):
    """The input of a convolution, inside a kernel."""

    is_padding_zero: bool
    sources: Table[Array]
    axes: Sequence[tuple[Int, Int, Int, Int]]
    """The taps, stride, dilation and padding of each spatial axis. A matrix product has none."""
    padding: Array
    """A pixel of zeros, or a row of taps of zero points. Only zeros can be skipped."""

    def segments(self, k: Builder, group: Int, points: Points | Run) -> Iterator[Segment]:
        """Loop over the sources and their taps, giving each point's input."""
        for source in k.rows(self.sources):
            if not self.axes:
                rows = [source.at(group, *point) for point in _listed(points)]
                yield Segment(rows, source.shape[-1], k.lanes)
                continue
            kernel, _, dilations, _ = zip(*self.axes, strict=True)
            is_clear, origins, corners = self._windows(k, source, group, points)
            sizes, steps = source.shape[2:-1], source.strides[2:-1]
            run = 1 if self.is_padding_zero else _adjacent_taps(k, source, corners, self.axes[-1])
            for *tap, number in k.grid([*kernel[:-1], kernel[-1] // run]):
                tap.append(number * run)
                shifts = [at * dilation for at, dilation in zip(tap, dilations, strict=True)]
                offset = sum(shift * step for shift, step in zip(shifts, steps, strict=True))
                inputs, matters = [Variable(x + offset) for x in origins], Variable(is_clear)
                with k.when(~is_clear):
                    inside = [
                        every(
                            (at + shift).within(size)
                            for at, shift, size in zip(corner, shifts, sizes, strict=True)
                        )
                        for corner in corners
                    ]
                    for fits, pointer in zip(inside, inputs, strict=True):
                        pointer.set(fits.select(pointer.get(), self.padding.pointer))
                    matters.set(some(inside))
                yield Segment(
                    [pointer.get() for pointer in inputs],
                    source.shape[-1] * run,
                    k.lanes,
                    matters.get() if self.is_padding_zero else None,
                )

    def _windows(
        self, k: Builder, source: Array, group: Int, points: Points | Run
    ) -> tuple[Bool, list[Pointer], Points]:
        """Return whether the windows are clear of the padding, and each one's address and corner.

        Those of a run within a row are found in few steps, and all get the first one's corner.
        """

        def window(point: Sequence[Int]) -> tuple[Pointer, list[Int]]:
            axes = zip(point[1:], self.axes, strict=True)
            corner = [at * stride - pad for at, (_, stride, _, pad) in axes]
            return source.at(group, point[0], *corner), corner

        if not isinstance(points, Run):
            starts, corners = zip(*map(window, points), strict=True)
            return k.integer(0) > 0, list(starts), corners
        first, (_, stride, _, _) = unravel(points.first, points.grid), self.axes[-1]
        origin, corner = window(first)
        spans = [(taps - 1) * dilation for taps, _, dilation, _ in self.axes]
        spans[-1] += stride * (points.length - 1)
        is_clear = (first[-1] + points.length <= points.grid[-1]) & every(
            (at >= 0) & (at + span < size)
            for at, span, size in zip(corner, spans, source.shape[2:-1], strict=True)
        )
        step = stride * source.strides[-2]
        origins = [Variable(origin + step * row) for row in range(points.length)]
        places = [list(map(Variable, corner)) for _ in origins]
        with k.when(~is_clear):
            for point, pointer, place in zip(_listed(points), origins, places, strict=True):
                origin, corner = window(point)
                pointer.set(origin)
                for variable, at in zip(place, corner, strict=True):
                    variable.set(at)
        return is_clear, [x.get() for x in origins], [[at.get() for at in x] for x in places]


def _listed(points: Points | Run) -> Points:
    return consecutive(*points) if isinstance(points, Run) else points


def _adjacent_taps(
    k: Builder, source: Array, corners: Points, axis: tuple[Int, Int, Int, Int]
) -> Int:
    """Return the taps of a window's row, if for each corner they are one run of memory, or 1."""
    (taps, _, dilation, _), (*_, width, channels) = axis, source.shape
    is_dense = (source.strides[-2] * dilation).equals(channels)
    starts = (width - (taps - 1) * dilation).at_least(0)
    is_inside = every(corner[-1].within(starts) for corner in corners)
    return (is_dense & is_inside).select(taps, k.integer(1))


class Reading(NamedTuple):
    """The input of a convolution, for the kernel's caller."""

    argument: Composite
    """It becomes `Pixels`."""
    out: Mapped
    """With as few axes as the window allows."""
    sources: Sequence[Tensor]
    window: Window | None
    pads: Sequence[int]

    def sweep(self, block_tasks: int, block_pixels: int) -> Callable[[], Sweep] | None:
        """Return `Work.sweep` for tasks that take the pixels in blocks."""
        rows = self.window and window_rows(self.window, self.pads)
        if self.out.shape[0] > 1 or (self.window and not rows):
            return None
        return lambda: pixel_sweep(self.sources, self.out, block_tasks, block_pixels, rows)


def read_pixels(
    sources: Sequence[Tensor],
    out: Mapped,
    window: Window | None,
    pads: Sequence[int],
    padding: Tensor | None,
) -> Reading:
    axes = tuple(zip(*window, pads, strict=True)) if window else ()
    if window is None:
        out, *merged = coalesce_mapped([out, *map(Formula().over, sources)], 1, len(out.shape) - 1)
        sources = [item.tensor for item in merged]
    return Reading(pixels_argument(sources, axes, padding), out, sources, window, pads)


def pixels_argument(
    sources: Sequence[Tensor], axes: tuple[Shape, ...], padding: Tensor | None
) -> Composite:
    """Return what becomes `Pixels`. The padding is zeros unless it is given."""
    zeros = filler(sources[0].dtype, 0.0, max([x.shape[-1] for x in sources]) if axes else 0)
    return Composite(Pixels, (padding is None,), (list(sources), axes, padding or zeros))


def consecutive(first: Int, count: int, grid: Sequence[Int]) -> list[list[Int]]:
    """Return the coordinates of count pixels. Those past the end repeat the last."""
    if len(grid) == 1:
        return [[(first + offset).at_most(grid[0] - 1)] for offset in range(count)]
    points, pixels, zero = [unravel(first, grid)], product_of(grid), first * 0
    for offset in range(1, count):
        point, carry = list(points[-1]), first + offset < pixels
        for axis in reversed(range(len(grid))):
            moved = carry.select(point[axis] + 1, point[axis])
            carry = moved.equals(grid[axis])
            point[axis] = carry.select(zero, moved)
        points.append(point)
    return points


def tile_places(
    out: MappedArray, group: Int, first: Int, count: int, *, clamped: bool = True
) -> list[Place]:
    """Return the places of `consecutive` pixels. Unless clamped, they may run past the end."""
    _, *grid, _ = out.shape
    if len(grid) > 1:
        return [out.at(group, *point) for point in consecutive(first, count, grid)]
    places, remaining = [out.at(group, first)], grid[0] - first
    for offset in range(1, count):
        places.append(out.stepped(places[-1], 1, remaining > offset if clamped else None))
    return places


def prefetch_tile(
    out: MappedArray, group: Int, first: Int, count: int, channel: Int, vectors: int
) -> None:
    """Ask for the lines that a tile will read and write as it is stored."""
    prefetch_places(out, tile_places(out, group, first, count, clamped=False), channel, vectors)


def prefetch_places(out: MappedArray, places: Sequence[Place], channel: Int, vectors: int) -> None:
    for place in places:
        for vector in range(vectors):
            out.prefetch(place, channel + vector * channel.emitter.lanes)


def block_tiles(setup: Setup, tiles: int, tile_bytes: int, weight_bytes: int) -> int:
    """Return how many register tiles meet one panel of weights before the next panel's turn."""
    l2_bytes = setup.target.l2_bytes
    # Small weights stay in L2 anyway, so a block need only fit L1. Large ones are read per block.
    budget = 16 * 1024 if weight_bytes <= l2_bytes // 8 else l2_bytes // 2
    blocks = ceil_div(tiles, max(4, budget // max(1, tile_bytes)))
    if setup.threads > 1 and (
        weight_bytes <= l2_bytes // 4 or blocks > 1 or tiles * tile_bytes > weight_bytes
    ):
        blocks += -blocks % setup.threads  # threads then divide the pixels, not the weights
    return most(1, ceil_div(tiles, most(1, blocks)))

"""A register tile that gives a third of its multiplications to the CPU's adders.

Winograd's inner product turns two multiplications into one and two additions:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

Summed over the depth, the last two terms are one number per pixel and one per filter. Where adders
are separate from the multipliers, one such pair and one plain product keep all four units busy.

Adding inputs to weights is accurate only if they are of one size. So filters, input channels and
pixels are each scaled by a power of two, which is exact, and the results are scaled back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import (
    Index,
    Int,
    Mask,
    Pointer,
    Target,
    Variable,
    ceil_div,
    run_sums,
)
from convolt.kernels.packing import pack_panels
from convolt.kernels.tile import Panels, Prefetcher, Tile, best_rows
from convolt.runtime import KernelBuilder, Tensor, aligned_zeros

_SMALLEST_SQUARE = 2.0**-80  # stands in for the size of what is all zeros
_LARGEST_SQUARE = 2.0**80
_NEGLIGIBLE = 2.0**-10
_MOST_NEGLIGIBLE = 0.05


class PairedWeights(NamedTuple):
    panels: Tensor
    """[matrices, panels, rows, width]. The rows: three per step, the offset, and the scale."""
    gains: Tensor
    """[matrices, chunks * 3 * lanes]: what each input channel is multiplied by."""


def paired_panels(target: Target, channels: int) -> Panels:
    vectors = ceil_div(channels, target.lanes())
    return Panels.derive(target, channels, 3 if vectors % 2 and vectors % 3 == 0 else 2)


def paired_rows(target: Target, panels: Panels, pixels: int) -> int:
    # Registers hold three rows of weights, three inputs and two sums of one with the other.
    tallest = max(1, (target.registers - 6) // panels.vectors - 3)
    return best_rows(
        target,
        min(10, panels.lanes, tallest),
        pixels,
        lambda rows: paired_cycles(rows, panels.vectors),
    )


def paired_cycles(rows: int, vectors: int) -> float:
    """Estimate one step, of three products. Two loads a cycle limit small tiles."""
    return max(rows * vectors, 1.6 * (rows + vectors), 8) + 0.5


def pack_paired(target: Target, parts: Sequence[Tensor], panels: Panels) -> PairedWeights | None:
    """Pack constant weights, or return None if pairing them would be inaccurate.

    That is so when many weights are next to nothing: a large input, which their filters should
    ignore, would leave its rounding error in them.
    """
    one_panel = Panels(parts[0].shape[-1], 1, 1, is_ragged=False)
    weights = pack_panels(target, one_panel, parts).now().contents()[:, 0]
    count, depth, channels = weights.shape
    with np.errstate(over="ignore"):
        squares = np.square(weights, dtype=np.float32)
    sizes = squares.mean(axis=1)
    if not (sizes < _LARGEST_SQUARE).all():
        return None
    gain_squares = (
        np.einsum("mdc,mc->md", squares, 1 / np.maximum(sizes, _SMALLEST_SQUARE)) / channels
    )
    gains = _root_as_power_of_two(gain_squares)
    sizes = np.einsum("mdc,md->mc", squares, gains**-2) / depth
    scales = _root_as_power_of_two(sizes)
    places = _places(depth, panels.lanes)
    gains[:, places[:, 0][::2]] *= -1  # inputs after a ReLU then give products that cancel
    scaled = np.multiply(weights, 1 / gains[:, :, None], out=squares)
    scaled *= 1 / scales[:, None]
    sample = scaled[0, :: ceil_div(depth, 128), :: ceil_div(channels, 128)]
    is_live = np.outer(
        gain_squares[0, :: ceil_div(depth, 128)] > _SMALLEST_SQUARE,
        sizes[0, :: ceil_div(channels, 128)] > _SMALLEST_SQUARE,
    )
    if np.count_nonzero(
        is_live & (abs(sample) < _NEGLIGIBLE)
    ) > _MOST_NEGLIGIBLE * np.count_nonzero(is_live):
        return None

    rows = np.empty((count, places.size + 2, channels), np.float32)
    np.take(scaled, places.ravel(), axis=1, out=rows[:, :-2], mode="clip")
    rows[:, np.flatnonzero(places >= depth)] = 0
    rows[:, -2] = -np.einsum("msc,msc->mc", rows[:, 0:-2:3], rows[:, 1:-2:3])
    rows[:, -1] = scales
    padded = aligned_zeros((count, (ceil_div(depth, 3 * panels.lanes) * 3 + 1) * panels.lanes))
    padded[:, :depth] = gains
    return PairedWeights(
        pack_panels(target, panels, [Tensor.wrap(rows)]).now(), Tensor.wrap(padded)
    )


def strip_size(depth: int, rows: int, lanes: int) -> int:
    """Return the elements that `Strip` takes."""
    return (ceil_div(depth, 3 * lanes) * 3 * rows + 2) * lanes


class Strip:
    """The scaled inputs of one register tile: a vector of offsets, one of scales, and chunks.

    A chunk holds, for each row, three vectors of channels: the two of a pair and the plain one.
    """

    def __init__(self, k: KernelBuilder, start: Pointer, rows: int, depth: Index) -> None:
        self._k, self._start, self._rows, self._depth = k, start, rows, k.integer(depth)
        self._offsets, self._scales = start, start + k.lanes

    def fill(self, inputs: Sequence[Pointer], gains: Pointer) -> None:
        """Take each row's adjacent channels. Doubt the result if any is not finite, or is huge."""
        k, depth = self._k, self._depth
        chunks = ceil_div(depth, 3 * k.lanes)
        squares, products = ([Variable(k.constant(0)) for _ in inputs] for _ in range(2))
        for chunk in k.range(chunks):
            first = chunk * (3 * k.lanes)
            third = ceil_div((depth - first).at_most(3 * k.lanes), 3)
            starts = [first + third * part for part in range(3)]
            masks = [k.lanes_below(third.at_most(depth - start)) for start in starts]
            factors = [(gains + start).load() for start in starts]
            for row, source in enumerate(inputs):
                parts = [
                    (source + at).load(mask) * factor
                    for at, mask, factor in zip(starts, masks, factors, strict=True)
                ]
                for index, part in enumerate(parts):
                    self._at(chunk, row, index).store(part)
                    squares[row].set(part.fma(part, squares[row].get()))
                products[row].set(parts[0].fma(parts[1], products[row].get()))

        # From here on, lane i belongs to row i.
        (square,), (product,) = (
            run_sums([v.get() for v in sums], k.lanes) for sums in (squares, products)
        )
        size = square.fma(1 / k.to_float(depth), _SMALLEST_SQUARE)
        k.doubt((size.is_nan() | (size > _LARGEST_SQUARE)).any())
        twos = (size.exponent() * 0.5).intrinsic("ceil")
        inverse = (-twos).power_of_two()
        self._offsets.store(product * inverse * -inverse)
        self._scales.store(twos.power_of_two())
        shrinks = [inverse.shuffle([row] * k.lanes) for row in range(self._rows)]
        for chunk in k.range(chunks):
            for row, shrink in enumerate(shrinks):
                for index in range(3):
                    self._at(chunk, row, index).store(self._at(chunk, row, index).load() * shrink)

    def multiply(
        self,
        weights: Pointer,
        panels: Panels,
        masks: Sequence[Mask | None],
        prefetchers: Sequence[Prefetcher],
    ) -> Tile:
        """Return the products with one panel."""
        k, steps, width = self._k, ceil_div(self._depth, 3), panels.width
        tile, columns = (
            Tile(k, self._rows, panels, masks),
            [index * k.lanes for index in range(len(masks))],
        )
        offsets = [(weights + steps * (3 * width) + column).load() for column in columns]
        for row, sums in enumerate(tile.sums):
            for total, offset in zip(sums, offsets, strict=True):
                total.set((self._offsets + row).broadcast() + offset)
        # All of a chunk's lines are needed at once, which the hardware does not foresee.
        coming = Prefetcher(
            self._at(k.integer(1), 0, 0), k.integer(ceil_div(3 * self._rows, 2)), level=1
        )
        for step in k.range(steps):
            filters = [
                [(weights + step * (3 * width) + (part * width + c)).load() for part in range(3)]
                for c in columns
            ]
            for row, sums in enumerate(tile.sums):
                x0, x1, x2 = (
                    (self._at(step // k.lanes, row, part) + step % k.lanes).broadcast()
                    for part in range(3)
                )
                for total, (w0, w1, w2) in zip(sums, filters, strict=True):
                    total.set((x0 + w1).fma(x1 + w0, x2.fma(w2, total.get())).pinned())
            for prefetcher in (coming, coming, *prefetchers):
                prefetcher.advance()
        scales = [(weights + (steps * 3 + 1) * width + column).load() for column in columns]
        for row, sums in enumerate(tile.sums):
            for total, scale in zip(sums, scales, strict=True):
                total.set(total.get() * (self._scales + row).broadcast() * scale)
        return tile

    def _at(self, chunk: Int, row: int, part: int) -> Pointer:
        vectors, lanes = 3 * self._rows, self._k.lanes
        return self._start + chunk * (vectors * lanes) + (2 + 3 * row + part) * lanes


def _places(depth: int, lanes: int) -> NDArray[np.int64]:
    """Return the three channels of each step, as `Strip.fill` arranges them."""
    whole, rest = divmod(depth, 3 * lanes)
    chunks = np.arange(whole * 3 * lanes).reshape(whole, 3, lanes).swapaxes(1, 2).reshape(-1, 3)
    last = whole * 3 * lanes + np.arange(3 * ceil_div(rest, 3)).reshape(3, -1).T
    return np.concatenate([chunks, last])


def _root_as_power_of_two(squares: NDArray[np.float32]) -> NDArray[np.float32]:
    exponents = np.frexp(np.maximum(squares, _SMALLEST_SQUARE))[1]
    return np.asarray(np.ldexp(np.float32(1), exponents // 2))

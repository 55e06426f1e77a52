"""An axis's table of taps as a kernel's argument, and the sums over it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import Array, DType, Index, Int, Mask, Pointer, Variable, Vec
from convolt.geometry import Taps
from convolt.kernels.sums import RUN, guard_sums
from convolt.runtime import Composite, KernelBuilder, Tensor

_MOST_UNROLLED_TAPS = 12

Read = Callable[[Int, Mask | None], Vec]
"""Gives the vector at an offset."""


class TapTable(NamedTuple):
    """Indices and weights inside a kernel, both [taps, outputs]."""

    unrolled: int | None
    is_copy: bool
    is_long: bool
    indices: Array
    weights: Array

    def blend(
        self, k: KernelBuilder, weight: Callable[[Index], Vec], values: Callable[[Index], list[Vec]]
    ) -> list[Vec]:
        """Return some sums over the taps, with shared weights. One tap of 1 is copied exactly."""
        if self.is_copy:
            return values(0)
        first = weight(0)
        totals = [Variable(value * first) for value in values(0)]
        guard = guard_sums(k, totals, is_long=self.is_long)
        for tap in range(1, self.unrolled) if self.unrolled else k.range(1, self.indices.shape[0]):
            factor = weight(tap)
            for total, value in zip(totals, values(tap), strict=True):
                total.set(value.fma(factor, total.get()))
            guard.count()
        guard.finish()
        return [total.get() for total in totals]

    def sampler(self, k: KernelBuilder, output: Int, stride: Index, read: Read) -> Read:
        """Return what reads an output: a blend of the inputs, which lie stride apart."""

        @functools.cache
        def start(tap: Index) -> Int:
            return (self.indices.at(tap) + output).read() * stride

        @functools.cache
        def weight(tap: Index) -> Vec:
            return (self.weights.at(tap) + output).broadcast()

        for tap in range(self.unrolled or 0):
            start(tap), weight(tap)  # emitted here, outside the caller's loop

        def blended(offset: Int, mask: Mask | None) -> Vec:
            # A loop over the taps must emit its first tap's loads again wherever it stands.
            at, by = (start, weight) if self.unrolled else (start.__wrapped__, weight.__wrapped__)
            return self.blend(k, by, lambda tap: [read(at(tap) + offset, mask)])[0]

        return blended


def reader(k: KernelBuilder, start: Pointer) -> Read:
    return lambda offset, mask: (start + offset).load(mask).cast(k.dtype)


@functools.lru_cache(maxsize=64)
def tap_table(taps: Taps, dtype: DType) -> Composite:
    """Return what becomes a `TapTable`."""
    return table_of(taps.indices, taps.weights.astype(dtype))


def table_of(indices: NDArray[np.integer], weights: NDArray[np.floating]) -> Composite:
    unrolled = len(indices) if len(indices) <= _MOST_UNROLLED_TAPS else None
    tensors = (Tensor.wrap(np.ascontiguousarray(array)) for array in (indices, weights))
    is_copy = unrolled == 1 and bool(np.isin(weights, (0, 1)).all())
    return Composite(TapTable, (unrolled, is_copy, len(indices) > RUN), tuple(tensors))

"""The coordinates of the true elements of a mask."""

from __future__ import annotations

import numpy as np

from convolt.codegen import Array, Variable
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_BYTE = np.dtype(np.uint8)


def list_true(setup: Setup, mask: Tensor, out: Tensor) -> Call:
    """Fill out, which is [rank, the number of true elements]. The mask's rows are adjacent."""
    work = Work(1, mask.size / 16 + 2 * out.size)
    return _list_true.call(setup, work, dtype=_BYTE, mask=mask._replace(dtype=_BYTE), out=out)


@Kernel
def _list_true(k: KernelBuilder, /, *, mask: Array, out: Array) -> None:
    *outer, columns = mask.shape
    count = Variable(k.integer(0))
    for point in k.grid(outer):
        for offset, lanes in k.vectors(columns):
            for lane in k.set_bits((~(mask.at(*point) + offset).load(lanes).equals(0)).bits()):
                with k.when(count.get() < out.shape[1]):  # another thread may write to a feed
                    for axis, coordinate in enumerate([*point, offset + lane]):
                        (out.at(axis) + count.get()).write(coordinate)
                count.set(count.get() + 1)

"""Copy the rows that a tensor of indices names."""

from __future__ import annotations

import numpy as np

from convolt.codegen import FLOAT32, Array, Int, ceil_div
from convolt.kernels.movement.elementwise import as_bits
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Status, Tensor, Work


def gather(setup: Setup, x: Tensor, indices: Tensor, out: Tensor) -> Call:
    """Set `out[i, j, :] = x[i, indices[j], :]`, where the last axis is adjacent.

    A negative index counts from the end. One out of range is skipped: see `find_bad_index`.
    """
    x, out = as_bits(x), as_bits(out)
    outer, count, inner = out.shape
    work = Work(outer * count, outer * count * (10 + 2 * ceil_div(inner, setup.lanes())))
    return _gather.call(
        setup, work, dtype=np.promote_types(x.dtype, FLOAT32), x=x, indices=indices, out=out
    )


def find_bad_index(setup: Setup, indices: Tensor, size: int, found: Tensor) -> Call:
    """Set found to 1 and the first index that is out of range, or else to zeros."""
    return _find_bad_index.call(
        setup, Work(1, 2 * indices.size), indices=indices, size=size, found=found
    )


@Kernel
def _find_bad_index(k: KernelBuilder, /, *, indices: Array, size: Int, found: Array) -> None:
    found.at(0).write(0)
    found.at(1).write(0)
    for step in k.range(indices.shape[0]):
        given = indices.at(indices.shape[0] - 1 - step).read()
        with k.when(~(given + size).within(2 * size)):
            found.at(0).write(1)
            found.at(1).write(given)
    k.report(Status.BAD_INDEX, found.at(0).read() > 0)


@Kernel
def _gather(k: KernelBuilder, /, *, x: Array, indices: Array, out: Array) -> None:
    outer, count, inner = out.shape
    for i, j in k.tasks(outer, count):
        given = indices.at(j).read()
        index = (given < 0).select(given + x.shape[1], given)
        with k.when(index.within(x.shape[1])):
            for offset, mask in k.vectors(inner):
                (out.at(i, j) + offset).store((x.at(i, index) + offset).load(mask), mask)

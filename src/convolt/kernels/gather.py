"""Copy the rows that a tensor of indices names."""

from __future__ import annotations

import numpy as np

from convolt.codegen import Array, Target, ceil_div
from convolt.kernels.elementwise import as_bits
from convolt.runtime import FLOAT32, Call, Kernel, KernelBuilder, Tensor, Work


def gather(target: Target, x: Tensor, indices: Tensor, out: Tensor) -> Call:
    """Set `out[i, j, :] = x[i, indices[j], :]`, where the last axis is adjacent.

    A negative index counts from the end. One out of range is skipped, and the result doubted.
    """
    x, out = as_bits(x), as_bits(out)
    outer, count, inner = out.shape
    work = Work(outer * count, outer * count * (10 + 2 * ceil_div(inner, target.lanes())))
    return _gather.call(
        target, work, dtype=np.promote_types(x.dtype, FLOAT32), x=x, indices=indices, out=out
    )


@Kernel
def _gather(k: KernelBuilder, /, *, x: Array, indices: Array, out: Array) -> None:
    outer, count, inner = out.shape
    for i, j in k.tasks(outer, count):
        given = indices.at(j).read()
        index = (given < 0).select(given + x.shape[1], given)
        k.doubt(~index.within(x.shape[1]))
        with k.when(index.within(x.shape[1])):
            for offset, mask in k.vectors(inner):
                (out.at(i, j) + offset).store((x.at(i, index) + offset).load(mask), mask)

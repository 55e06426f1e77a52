"""A loop of nothing but multiply-adds, which shows how fast the CPU can do them."""

from __future__ import annotations

from convolt.codegen import INT32, Array, Variable
from convolt.kernels.filler import filler
from convolt.kernels.products.dots import Dot
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Work

_CHAINS, _STEPS = 12, 10_000


def multiply_adds(setup: Setup, tasks: int, dot: Dot | None = None) -> tuple[Call, int]:
    """Return a call, and its number of operations."""
    work, dtype = Work(tasks, tasks * _CHAINS * _STEPS / 2, 4096), INT32 if dot else setup.dtype
    call = _multiply_adds.call(setup, work, dot, dtype=dtype, zeros=filler(dtype, 0.0))
    return call, 2 * tasks * _CHAINS * _STEPS * setup.lanes() * (dot.value if dot else 1)


@Kernel
def _multiply_adds(k: KernelBuilder, dot: Dot | None, /, *, zeros: Array) -> None:
    for _ in k.range(k.first, k.last):
        factor = zeros.pointer.load()
        totals = [Variable((zeros.pointer + chain).load()) for chain in range(_CHAINS)]
        for _ in k.range(_STEPS):
            for total in totals:
                before = total.get()
                total.set(dot(before, factor, before) if dot else before.fma(factor, factor))
        for chain, total in enumerate(totals):
            (k.scratch + chain * k.lanes).store(total.get())

"""A loop of nothing but multiply-adds, which shows how fast the CPU can do them."""

from __future__ import annotations

from convolt.codegen import Array, Variable
from convolt.kernels.filler import filler
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Work

_CHAINS, _STEPS = 12, 10_000


def multiply_adds(setup: Setup, tasks: int) -> tuple[Call, int]:
    """Return a call, and its number of floating-point operations."""
    call = _multiply_adds.call(
        setup, Work(tasks, tasks * _CHAINS * _STEPS / 2, 4096), zeros=filler(setup.dtype, 0.0)
    )
    return call, 2 * tasks * _CHAINS * _STEPS * setup.lanes()


@Kernel
def _multiply_adds(k: KernelBuilder, /, *, zeros: Array) -> None:
    for _ in k.range(k.first, k.last):
        factor = zeros.pointer.load()
        totals = [Variable((zeros.pointer + chain).load()) for chain in range(_CHAINS)]
        for _ in k.range(_STEPS):
            for total in totals:
                total.set(total.get().fma(factor, factor))
        for chain, total in enumerate(totals):
            (k.scratch + chain * k.lanes).store(total.get())

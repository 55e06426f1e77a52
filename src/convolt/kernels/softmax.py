"""Softmax of long rows, each of which is read from memory once and exponentiated once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

from convolt.codegen import Array, Int, Mask, Variable, Vec, elementary
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.normalization import as_rows
from convolt.kernels.sums import guard_sums
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_CHAINS = 4  # independent vectors, to hide the latency of each step
_SHORTEST, _LONGEST = 256, 2**16  # shorter rows share the combining of lanes, longer ones leave L2


def suits_rows(length: int) -> bool:
    return _SHORTEST <= length <= _LONGEST


def softmax_rows(setup: Setup, x: Tensor, out: Mapped) -> Call:
    """Rows lie along the last axis, which is adjacent in x and in out."""
    x, out = as_rows(x, out)
    work = Work(
        math.prod(out.shape[:-1]),
        x.size / setup.lanes() * (12 + len(out.expression)),
        setup.itemsize * (out.shape[-1] + setup.lanes()),
    )
    return _softmax_rows.call(setup, work, x=x, out=out.argument())


@Kernel
def _softmax_rows(k: KernelBuilder, /, *, x: Array, out: MappedArray) -> None:
    *lead, length = out.shape
    for point in k.tasks(*lead):
        row, place = x.at(*point), out.at(*point)
        peaks = [Variable(k.constant(-math.inf)) for _ in range(_CHAINS)]
        for group in _groups(k, length):
            for peak, (offset, mask) in zip(peaks, group, strict=False):
                peak.set(peak.get().maximum(_masked((row + offset).load(mask), mask, -math.inf)))
        top = functools.reduce(Vec.maximum, [peak.get() for peak in peaks]).across_lanes(
            Vec.maximum
        )

        totals = [Variable(k.constant(0)) for _ in range(_CHAINS)]
        guard = guard_sums(k, totals, is_long=True)
        for group in _groups(k, length):
            shifted = [(row + offset).load(mask) - top for offset, mask in group]
            powers = k.interleaved([functools.partial(elementary.exp, v) for v in shifted])
            for total, power, (offset, mask) in zip(totals, powers, group, strict=False):
                (k.scratch + offset).store(power)
                total.set(total.get() + _masked(power, mask, 0.0))
                # The other two passes only wait for memory, so their lines are fetched now.
                (row + x.strides[-2] + offset).prefetch(level=2)
                out.prefetch(place, offset, level=2)
            guard.count()
        guard.finish()
        whole = functools.reduce(operator.add, [total.get() for total in totals])
        factor = 1 / whole.across_lanes(operator.add)

        for offset, mask in k.vectors(length):
            out.column(place, offset, mask).store(place, (k.scratch + offset).load() * factor)


def _groups(k: KernelBuilder, length: Int) -> Iterator[list[tuple[Int, Mask | None]]]:
    """Loop over a row's vectors, several at a time and then the rest one by one."""
    step = _CHAINS * k.lanes
    whole = length // step * step
    for start in k.range(0, whole, step):
        yield [(start + chain * k.lanes, None) for chain in range(_CHAINS)]
    for start in k.range(whole, length, k.lanes):
        yield [(start, k.lanes_below(length - start))]


def _masked(vector: Vec, mask: Mask | None, otherwise: float) -> Vec:
    return vector if mask is None else mask.select(vector, otherwise)

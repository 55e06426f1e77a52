"""Reductions over any axes, with an expression before and one after."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from convolt.codegen import FLOAT32, Int, Variable, Vec, ceil_div, run_sums
from convolt.kernels.epilogue.mapped import Mapped, MappedArray, coalesce_mapped
from convolt.kernels.sums import RUN, guard_sums
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Work

Reduction = Literal["sum", "product", "max", "min"]

_OPERATIONS: dict[Reduction, tuple[Callable[[Vec, Vec], Vec], float]] = {
    "sum": (operator.add, 0.0),
    "product": (operator.mul, 1.0),
    "max": (Vec.maximum, -math.inf),
    "min": (Vec.minimum, math.inf),
}
_CHAINS = 4  # independent totals, to hide the latency of each step
_BLOCK = 256  # steps between two additions to the running result
_LONGEST_SHORT_ROW = 16  # vectors; in a longer one, combining the lanes takes little of the time


def reduce(setup: Setup, reduction: Reduction, x: Mapped, out: Mapped, axes: Sequence[int]) -> Call:
    """Reduce x over axes, on which out has size 1."""
    order = x.tensor.order
    kept = [axis for axis in order if axis not in axes]
    reduced = [axis for axis in order if axis in axes]
    lanes, size = setup.lanes(), x.tensor.size
    along = next((axis for axis in reversed(order) if x.shape[axis] > 1), None)
    if along in kept and out.tensor.strides[along] == 1:
        kept.remove(along)
        x = x.viewed(lambda t: t.permute([*kept, *reduced, along]))
        (x,) = coalesce_mapped([x], len(kept), len(order) - 1)
        out = out.viewed(lambda t: t.permute([*kept, along]))
        tasks = math.prod(out.shape[:-1]) * ceil_div(out.shape[-1], lanes)
        *rows, steps, _ = x.shape[len(kept) :]
        kernel, cycles = _across_pixels, 2 * size / min(lanes, max(1, out.shape[-1]))
    else:
        (x,) = coalesce_mapped([x.viewed(lambda t: t.permute([*kept, *reduced]))], len(kept))
        rows, steps = list(x.shape[len(kept) : -1]), ceil_div(x.shape[-1], lanes)
        kernel, cycles, tasks = _along_rows, 2 * size / lanes, out.tensor.size
        across = next((axis for axis in reversed(kept) if x.shape[kept.index(axis)] > 1), None)
        is_short = not rows and steps <= _LONGEST_SHORT_ROW
        if is_short and across is not None and out.tensor.strides[across] == 1:
            others = [axis for axis in kept if axis != across]
            x = x.viewed(lambda t: t.move_axis(kept.index(across), -2))
            out = out.viewed(lambda t: t.permute([*others, across]))
            kernel, tasks = _short_rows, math.prod(out.shape[:-1]) * ceil_div(out.shape[-1], lanes)
            cycles += 4 * out.tensor.size
        else:
            out = out.viewed(lambda t: t.permute(kept).with_axis(len(kept)))
    work = Work(tasks, cycles * (1 + len(x.expression)) + 30 * tasks)
    is_long = (
        reduction == "sum"
        and setup.dtype == FLOAT32
        and math.prod(rows) * ceil_div(steps, _BLOCK) > RUN
    )
    return kernel.call(
        setup, work, reduction, is_long, x=x.argument(fixed_axes=len(kept)), out=out.argument()
    )


@Kernel
def _across_pixels(
    k: KernelBuilder, reduction: Reduction, is_long: bool, /, *, x: MappedArray, out: MappedArray
) -> None:
    """Each lane has its own result."""
    *kept, channels = out.shape
    *outer, count, _ = x.shape[len(kept) :]
    for *point, vector in k.tasks(*kept, ceil_div(channels, k.lanes)):
        channel, total = vector * k.lanes, _Total(k, reduction, is_long)
        mask = k.lanes_below(channels - channel)
        column = x.column(x.at(*point), channel, mask)
        for rest in k.grid(outer):
            start = x.at(*point, *rest)
            for index, add in total.steps(count):
                add(column.load(x.moved(start, -2, index)))
        place = out.at(*point)
        out.column(place, channel, mask).store(place, total.result())


@Kernel
def _along_rows(
    k: KernelBuilder, reduction: Reduction, is_long: bool, /, *, x: MappedArray, out: MappedArray
) -> None:
    """The lanes share one result."""
    *kept, _ = out.shape
    *outer, count = x.shape[len(kept) :]
    whole = count // k.lanes
    for _, *point in k.tasks(1, *kept):
        total = _Total(k, reduction, is_long)
        for row in k.grid(outer):
            place = x.at(*point, *row)
            for index, add in total.steps(whole):
                add(x.column(place, index * k.lanes, None).load(place))
            with k.when(whole * k.lanes < count):
                mask = k.lanes_below(count - whole * k.lanes)
                rest = x.column(place, whole * k.lanes, mask).load(place).cast(k.dtype)
                total.add(mask.select(rest, total.neutral))
        result, place = total.result().across_lanes(total.combine), out.at(*point)
        out.column(place, k.integer(0), k.lanes_below(1)).store(place, result)


@Kernel
def _short_rows(
    k: KernelBuilder, reduction: Reduction, is_long: bool, /, *, x: MappedArray, out: MappedArray
) -> None:
    """As many rows as there are lanes combine their lanes together, into one vector of results."""
    *kept, rows = out.shape
    count, totals = x.shape[-1], k.local(k.lanes * k.lanes)
    combine, neutral = _operation(k, reduction)
    for *point, vector in k.tasks(*kept, ceil_div(rows, k.lanes)):
        first = vector * k.lanes
        start = x.at(*point, first)
        for row in k.range((rows - first).at_most(k.lanes)):
            place, total = x.moved(start, -2, row), Variable(k.constant(neutral))
            for offset, mask in k.vectors(count):
                terms = x.column(place, offset, mask).load(place).cast(k.dtype)
                total.set(
                    combine(total.get(), terms if mask is None else mask.select(terms, neutral))
                )
            (totals + row * k.lanes).store(total.get())
        vectors = [(totals + row * k.lanes).load() for row in range(k.lanes)]
        (results,), place = run_sums(vectors, k.lanes, combine), out.at(*point)
        out.column(place, first, k.lanes_below(rows - first)).store(place, results)


def _operation(k: KernelBuilder, reduction: Reduction) -> tuple[Callable[[Vec, Vec], Vec], float]:
    """Return what combines two vectors, and the number that changes nothing."""
    combine, neutral = _OPERATIONS[reduction]
    if k.dtype.kind != "f":
        neutral = min(max(neutral, np.iinfo(k.dtype).min), np.iinfo(k.dtype).max)
    return combine, neutral


class _Total:
    """A running result."""

    def __init__(self, k: KernelBuilder, reduction: Reduction, is_long: bool) -> None:
        self._k = k
        self.combine, self.neutral = _operation(k, reduction)
        self._value = Variable(k.constant(self.neutral))
        self._guard = guard_sums(k, [self._value], is_long=is_long)

    def add(self, vector: Vec) -> None:
        self._add_to(self._value, vector)
        self._guard.count()

    def result(self) -> Vec:
        self._guard.finish()
        return self._value.get()

    def steps(self, count: Int) -> Iterator[tuple[Int, Callable[[Vec], None]]]:
        """Loop count times, giving the index and a function that takes that step's vector."""
        k = self._k
        for start in k.range(0, count, _BLOCK):
            stop = (start + _BLOCK).at_most(count)
            whole = stop - stop % _CHAINS
            chains = [Variable(k.constant(self.neutral)) for _ in range(_CHAINS)]
            for index in k.range(start, whole, _CHAINS):
                for offset, chain in enumerate(chains):
                    yield index + offset, functools.partial(self._add_to, chain)
            for index in k.range(whole, stop):
                yield index, functools.partial(self._add_to, chains[0])
            self.add(functools.reduce(self.combine, (chain.get() for chain in chains)))

    def _add_to(self, total: Variable[Vec], vector: Vec) -> None:
        total.set(self.combine(total.get(), vector.cast(self._k.dtype)))

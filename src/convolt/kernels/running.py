"""Running sums and products along one axis. Floats are carried in float64, so they do not drift."""

from __future__ import annotations

from convolt.codegen import FLOAT64, INT64, Array, Variable, Vec, ceil_div
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_SPAN = 512  # columns whose totals one task keeps
_NEUTRAL = {"Add": 0, "Mul": 1}


def accumulate(setup: Setup, function: str, x: Tensor, out: Tensor, *, is_exclusive: bool) -> Call:
    """Run Add or Mul along the middle axis of [outer, steps, columns]. Columns are adjacent."""
    outer, steps, columns = x.shape
    wide = FLOAT64 if x.dtype.kind == "f" else INT64
    cycles = outer * (10 + 4 * steps * ceil_div(columns, setup.lanes(wide.itemsize)))
    kernel = _along_rows if columns == 1 else _down_columns
    work = Work(outer * ceil_div(columns, _SPAN), cycles)
    return kernel.call(setup, work, function, is_exclusive, dtype=wide, x=x, out=out)


@Kernel
def _along_rows(
    k: KernelBuilder, function: str, is_exclusive: bool, /, *, x: Array, out: Array
) -> None:
    for (row,) in k.tasks(x.shape[0]):
        total = Variable(k.constant(_NEUTRAL[function]))
        for step in k.range(x.shape[1]):
            before = total.get()
            total.set(after := _combined(function, before, x.at(row, step).broadcast()))
            result = before if is_exclusive else after
            out.at(row, step).store_first(result.cast(out.pointer.dtype))


@Kernel
def _down_columns(
    k: KernelBuilder, function: str, is_exclusive: bool, /, *, x: Array, out: Array
) -> None:
    outer, steps, columns = x.shape
    totals = k.local(_SPAN)
    for row, part in k.tasks(outer, ceil_div(columns, _SPAN)):
        start = part * _SPAN
        count = (columns - start).at_most(_SPAN)
        for offset in k.range(0, count, k.lanes):
            (totals + offset).store(k.constant(_NEUTRAL[function]))
        for step in k.range(steps):
            source, target = x.at(row, step) + start, out.at(row, step) + start
            for offset, mask in k.vectors(count):
                before = (totals + offset).load()
                (totals + offset).store(
                    after := _combined(function, before, (source + offset).load(mask))
                )
                result = before if is_exclusive else after
                (target + offset).store(result.cast(target.dtype), mask)


def _combined(function: str, total: Vec, term: Vec) -> Vec:
    return FUNCTIONS[function].emit(total, term.cast(total.dtype))

"""Layer and RMS normalisation of rows, which are read from memory once."""

from __future__ import annotations

import math
from collections.abc import Callable

from convolt.codegen import Array, Variable, Vec, ceil_div, run_sums
from convolt.kernels.epilogue.mapped import Formula, Mapped, MappedArray, coalesce_mapped
from convolt.kernels.sums import RUN, guard_sums
from convolt.kernels.sweeps import pixel_sweep
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_ROWS = 4  # share the steps that combine lanes, and one square root


def normalise_rows(
    setup: Setup, x: Tensor, epsilon: Tensor, out: Mapped, *, is_centred: bool
) -> Call:
    """Divide each row, less its mean if it is centred, by sqrt(its mean square + epsilon).

    Rows lie along the last axis, which is adjacent in x and in out.
    """
    x, out = as_rows(x, out)
    *lead, rows, length = out.shape
    work = Work(
        math.prod(lead) * ceil_div(rows, _ROWS),
        x.size / setup.lanes() * (5 + len(out.expression)),
        sweep=None if lead or not x.size else lambda: pixel_sweep([x], out, 1, _ROWS),
    )
    is_long = length > RUN * setup.lanes()
    return _normalise_rows.call(
        setup, work, is_centred, is_long, x=x, epsilon=epsilon, out=out.argument()
    )


def as_rows(x: Tensor, out: Mapped) -> tuple[Tensor, Mapped]:
    """Merge the axes before the last as far as possible, in the order in which out is stored."""
    order = [*(axis for axis in out.tensor.order if axis != x.rank - 1), x.rank - 1]
    source, out = coalesce_mapped(
        [item.viewed(lambda t: t.permute(order)) for item in (Formula().over(x), out)],
        0,
        x.rank - 1,
    )
    return source.tensor, out


@Kernel
def _normalise_rows(
    k: KernelBuilder,
    is_centred: bool,
    is_long: bool,
    /,
    *,
    x: Array,
    epsilon: Array,
    out: MappedArray,
) -> None:
    *lead, count, length = out.shape
    for *point, tile in k.tasks(*lead, ceil_div(count, _ROWS)):
        rows = [(tile * _ROWS + row).at_most(count - 1) for row in range(_ROWS)]
        sources = [x.at(*point, row) for row in rows]

        def averaged(term: Callable[[int, Vec], Vec]) -> Vec:
            """Return, in lane i, the mean of a function of row i's number and elements."""
            totals = [Variable(k.constant(0)) for _ in range(_ROWS)]
            guard = guard_sums(k, totals, is_long=is_long)
            for offset, mask in k.vectors(length):
                for row, total in enumerate(totals):
                    terms = term(row, (sources[row] + offset).load(mask))  # noqa: B023
                    total.set(total.get() + (terms if mask is None else mask.select(terms, 0.0)))
                guard.count()
            guard.finish()
            return run_sums([total.get() for total in totals], k.lanes)[0] / k.to_float(length)

        means = _by_row(averaged(lambda _, v: v) if is_centred else k.constant(0))
        squares = averaged(lambda row, v: (v - means[row]) * (v - means[row]))  # noqa: B023
        inverses = _by_row(1 / (squares + epsilon.pointer.broadcast()).intrinsic("sqrt"))
        places = [out.at(*point, row) for row in rows]
        for offset, mask in k.vectors(length):
            values = [
                ((source + offset).load(mask) - mean) * inverse
                for source, mean, inverse in zip(sources, means, inverses, strict=True)
            ]
            out.column(places[0], offset, mask).store_tile(k, places, values)


def _by_row(vector: Vec) -> list[Vec]:
    return [vector.shuffle([row] * vector.emitter.lanes) for row in range(_ROWS)]

"""Gathering and scattering: move items from or to the places in a table that indices name.

Each such operator is one walk over the items. The table is viewed in their shape, with stride 0 on
the axes that only the indices move along. Each index then adds its own axis's stride to the place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from convolt.codegen import Array, Int, Mask, Pointer, ceil_div, every
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.kernels.movement.elementwise import as_bits
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Status, Tensor, Work, coalesce

_SPAN = 2048  # elements of a row in one task
_FEWEST_AXES = 3  # simpler walks get axes of size 1, so that they share code


class Picks(NamedTuple):
    """The indices for one axis of the table."""

    indices: Tensor
    """In the items' shape."""
    size: int
    wrap: int
    """What is added to a negative index: the size, or 0 if none is allowed."""
    stride: int
    found: Tensor
    """Two zeros. An index out of range is skipped, and sets the first: see `name_bad_index`."""


def gather(setup: Setup, table: Tensor, picks: Sequence[Picks], out: Tensor) -> Call:
    """Fill out from the table."""
    views = [x.permute(out.order) for x in (table, out, *(p.indices for p in picks))]
    return _call(setup, coalesce(views), picks, is_scatter=False, function=None)


def scatter(
    setup: Setup, table: Tensor, picks: Sequence[Picks], updates: Tensor, function: str | None
) -> Call:
    """Write the updates into the table in their order, or combine each with what is there."""
    views = coalesce([table, updates, *(p.indices for p in picks)])
    return _call(setup, views, picks, is_scatter=True, function=function)


def name_bad_index(setup: Setup, indices: Tensor, picks: Picks) -> Call:
    """After a walk, set found to 1 and the first of the indices that is out of range, if one is."""
    (merged,) = coalesce([indices.unbroadcast()])
    return _name_bad_index.call(
        setup,
        Work(1, 10),
        indices=merged,
        size=picks.size,
        wrap=picks.wrap,
        found=picks.found,
        is_unseen=not picks.indices.size,
    )


def _call(
    setup: Setup,
    views: list[Tensor],
    picks: Sequence[Picks],
    *,
    is_scatter: bool,
    function: str | None,
) -> Call:
    *outer, last = range(views[0].rank)
    # Updates can meet only along the axes on which the table has stride 0. One task takes those.
    meeting = [axis for axis in (*outer, last) if is_scatter and not views[0].strides[axis]]
    serial = [axis for axis in outer if axis in meeting]
    views = [
        x.permute([*(axis for axis in outer if axis not in serial), *serial, last]) for x in views
    ]
    while views[0].rank < max(_FEWEST_AXES, len(serial) + 2):
        views = [x.with_axis(0) for x in views]
    table, items, *indices = views
    if function is None:
        table, items = as_bits(table), as_bits(items)
    columns, dtype = items.shape[-1], table.dtype
    span = max(1, columns) if last in meeting else _SPAN
    is_rows = table.strides[-1] == items.strides[-1] == 1 and not any(
        x.strides[-1] for x in indices
    )
    steps = ceil_div(columns, setup.lanes(dtype.itemsize)) if is_rows else columns
    tasks = math.prod(items.shape[: -1 - len(serial)]) * ceil_div(columns, span)
    return _walk.call(
        setup,
        Work(tasks, math.prod(items.shape[:-1]) * (10 + 4 * steps)),
        is_scatter,
        function,
        is_rows,
        len(serial),
        dtype=dtype,
        table=table,
        items=items,
        picks=tuple((x, *rest) for x, (_, *rest) in zip(indices, picks, strict=True)),
        span=span,
    )


@Kernel
def _walk(
    k: KernelBuilder,
    is_scatter: bool,
    function: str | None,
    is_rows: bool,
    serial_axes: int,
    /,
    *,
    table: Array,
    items: Array,
    picks: tuple[tuple[Array, Int, Int, Int, Array], ...],
    span: Int,
) -> None:
    def move(place: Pointer, item: Pointer, mask: Mask | None) -> None:
        source, target = (item, place) if is_scatter else (place, item)
        value, old = (p.load(mask) if is_rows else p.broadcast() for p in (source, target))
        value = value if function is None else FUNCTIONS[function].emit(old, value)
        target.store(value, mask) if is_rows else target.store_first(value)

    def visit(place: Pointer, item: Pointer, sources: Sequence[Pointer], count: Int) -> None:
        checks = [k.integer(0).equals(0)]
        for source, (_, size, wrap, stride, _) in zip(sources, picks, strict=True):
            given = source.read()
            index = (given < 0).select(given + wrap, given)
            place += index * stride
            checks.append(index.within(size))
        for is_good in k.either(every(checks)):
            if not is_good:
                for *_, found in picks:
                    found.pointer.write(1)
            elif is_rows:
                for offset, mask in k.vectors(count):
                    move(place + offset, item + offset, mask)
            else:
                move(place, item, None)

    arrays = [table, items, *(indices for indices, *_ in picks)]
    *outer, columns = items.shape
    *lead, rows = outer[: len(outer) - serial_axes]
    for *point, part, row in k.tasks(*lead, ceil_div(columns, span), rows):
        start = part * span
        stop = (start + span).at_most(columns)
        for rest in k.grid(outer[len(outer) - serial_axes :]):
            origins = [x.at(*point, row, *rest, start) for x in arrays]
            for step in [k.integer(0)] if is_rows else k.range(stop - start):
                pairs = zip(origins, arrays, strict=True)
                place, item, *sources = (origin + step * x.strides[-1] for origin, x in pairs)
                visit(place, item, sources, stop - start)


@Kernel
def _name_bad_index(
    k: KernelBuilder, /, *, indices: Array, size: Int, wrap: Int, found: Array, is_unseen: Int
) -> None:
    flag = found.pointer
    with k.when((flag.read() | is_unseen) > 0):
        flag.write(0)
        for point in k.grid(indices.shape):
            given = indices.at(*point).read()
            with k.when(~(given + wrap).within(size + wrap) & flag.read().equals(0)):
                flag.write(1)
                found.at(1).write(given)
        k.report(Status.BAD_INDEX, flag.read() > 0)

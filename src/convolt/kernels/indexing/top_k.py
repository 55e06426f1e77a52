"""The best k of each row, in order. Among equals the first wins, and NaN is the largest value.

Values become integer keys, of which the lowest is the best. A row is scanned a vector at a time for
keys below a bar, which falls as better ones are found. No input makes that slower than linear.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convolt.codegen import INT32, INT64, Array, DType, Int, Pointer, Variable, Vec
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_MOST_BY_INSERTION = 8
_LEAST_ROOM = 256  # for candidates beyond the k, so that they are seldom thinned out
_SLACK = 64  # at least two vectors, by which a list may be overrun


def top_k(setup: Setup, x: Tensor, values: Tensor, indices: Tensor, *, is_largest: bool) -> Call:
    """All are [outer, inner, row]. X has adjacent rows of floats or signed words."""
    *outer, size = x.shape
    count, rows = values.shape[-1], math.prod(outer)
    room = min(size, count + max(count, _LEAST_ROOM))
    cycles = rows * (40 + size / 2 + 12 * count * math.log2(1 + size))
    work = Work(rows if count else 0, cycles, 4 * INT64.itemsize * (room + _SLACK))
    return _top_k.call(
        setup,
        work,
        is_largest,
        count <= _MOST_BY_INSERTION,
        dtype=_key_type(x.dtype),
        x=x,
        values=values,
        indices=indices,
        room=room,
    )


def _key_type(dtype: DType) -> DType:
    return INT32 if dtype.itemsize == INT32.itemsize else INT64


class _List(NamedTuple):
    """Keys, and the indices that they have in their row."""

    keys: Pointer
    indices: Pointer

    def write(self, position: Int, key: Int, index: Int) -> None:
        (self.keys + position).write(key)
        (self.indices + position).write(index)

    def read(self, position: Int) -> tuple[Int, Int]:
        return (self.keys + position).read(), (self.indices + position).read()


class _Row:
    def __init__(self, k: KernelBuilder, start: Pointer, size: Int, is_largest: bool) -> None:
        self._k, self._start, self.size, self._is_largest = k, start, size, is_largest
        self._lanes = k.local(k.lanes)

    def fill(self, best: _List, count: Int) -> None:
        """Copy the first keys."""
        for offset, mask in self._k.vectors(count):
            (best.keys + offset).store(self._keys((self._start + offset).load(mask)))
        for index in self._k.range(count):
            (best.indices + index).write(index)

    def candidates(self, offset: Int, bar: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over the keys below the bar in one vector, and give each with its index."""
        k = self._k
        hits = Variable(k.integer(0))
        for is_whole in k.either(offset + k.lanes <= self.size):
            mask = None if is_whole else k.lanes_below(self.size - offset)
            keys = self._keys((self._start + offset).load(mask))
            is_below = keys < k.repeated(bar)
            hits.set((is_below if mask is None else is_below & mask).bits())
            self._lanes.store(keys)
        for lane in k.set_bits(hits.get()):
            yield (self._lanes + lane).read(), offset + lane

    def _keys(self, values: Vec) -> Vec:
        keys = values.reinterpreted(self._k.dtype)
        if values.is_float:  # by their bits, since comparisons would take denormals for zero
            infinity = int(np.array(np.inf, values.dtype).view(keys.dtype))
            size = keys & int(np.iinfo(keys.dtype).max)
            keys = (size > infinity).select(infinity + 1, (keys < 0).select(-size, size))
        return ~keys if self._is_largest else keys


@Kernel
def _top_k(
    k: KernelBuilder,
    is_largest: bool,
    is_few: bool,
    /,
    *,
    x: Array,
    values: Array,
    indices: Array,
    room: Int,
) -> None:
    *outer, count = values.shape
    parts = [k.scratch.viewed_as(INT64) + part * (room + _SLACK) for part in range(4)]
    first, second = (_List(parts[i].viewed_as(k.dtype), parts[i + 1]) for i in (0, 2))
    for point in k.tasks(*outer):
        row = _Row(k, x.at(*point), x.shape[-1], is_largest)
        if is_few:
            _insert_best(k, row, first, count)
            best = first
        else:
            _select_best(k, row, first, count, room)
            best = _sorted(k, first, second, count)
        for place in k.range(count):
            index = (best.indices + place).read()
            indices.at(*point, place).write(index)
            values.at(*point, place).store_first((x.at(*point) + index).broadcast())


def _insert_best(k: KernelBuilder, row: _Row, best: _List, count: Int) -> None:
    """Keep a sorted list. The place after its end takes what drops out."""

    def insert(key: Int, index: Int, end: Int) -> None:
        place = Variable(end)
        with k.while_(
            lambda: (place.get() > 0) & (key < (best.keys + (place.get() - 1).at_least(0)).read())
        ):
            best.write(place.get(), *best.read(place.get() - 1))
            place.set(place.get() - 1)
        best.write(place.get(), key, index)

    row.fill(best, count)
    for end in k.range(1, count):
        insert(*best.read(end), end)
    for offset in k.range(count, row.size, k.lanes):
        for key, index in row.candidates(offset, (best.keys + (count - 1)).read()):
            insert(key, index, count)


def _select_best(k: KernelBuilder, row: _Row, best: _List, count: Int, room: Int) -> None:
    """Collect candidates in the row's order, and thin them out whenever they fill the room."""
    row.fill(best, room)
    length, offset = Variable(room), Variable(room)
    with k.while_(lambda: length.get() > count):
        bar = _thin_out(k, best, length.get(), count)
        length.set(count)
        with k.while_(lambda: (offset.get() < row.size) & (length.get() < room)):
            for key, index in row.candidates(offset.get(), bar):
                best.write(length.get(), key, index)
                length.set(length.get() + 1)
            offset.set(offset.get() + k.lanes)


def _thin_out(k: KernelBuilder, best: _List, length: Int, count: Int) -> Int:
    """Keep the best count in their order. Return a bar that none of them is above."""
    limits = np.iinfo(k.dtype)
    low, high = Variable(k.integer(limits.min)), Variable(k.integer(limits.max))
    below = Variable(k.integer(0))  # how many keys are below low
    with k.while_(lambda: low.get() < high.get()):
        middle = low.get() + (high.get() - low.get()) // 2
        within = Variable(k.integer(0))
        for offset, mask in k.vectors(length):
            is_within = (best.keys + offset).load() <= k.repeated(middle)
            counted = is_within if mask is None else is_within & mask
            within.set(within.get() + counted.bits().count_ones())
        is_short, is_exact = within.get() < count, within.get().equals(count)
        below.set(is_short.select(within.get(), is_exact.select(k.integer(0), below.get())))
        low.set(is_short.select(middle + 1, is_exact.select(middle, low.get())))
        high.set(is_short.select(high.get(), middle))
    bar, kept, ties = high.get(), Variable(k.integer(0)), Variable(count - below.get())
    for position in k.range(length):
        key, index = best.read(position)
        is_tie = key.equals(bar) & (ties.get() > 0)
        best.write(kept.get(), key, index)
        kept.set(kept.get() + ((key < bar) | is_tie).as_int())
        ties.set(ties.get() - is_tie.as_int())
    return bar


def _sorted(k: KernelBuilder, first: _List, second: _List, count: Int) -> _List:
    """Merge ever longer runs, to and fro between the lists. Return the one with the result."""
    pointers = [Variable(pointer) for pointer in (*first, *second)]
    width = Variable(k.integer(1))
    with k.while_(lambda: width.get() < count):
        now = [pointer.get() for pointer in pointers]
        source, target = _List(*now[:2]), _List(*now[2:])
        for start in k.range(0, count, 2 * width.get()):
            middle, stop = ((start + runs * width.get()).at_most(count) for runs in (1, 2))
            left, right = Variable(start), Variable(middle)
            for position in k.range(start, stop):
                is_better = (source.keys + right.get()).read() < (source.keys + left.get()).read()
                is_right = (left.get() >= middle) | ((right.get() < stop) & is_better)
                step = is_right.as_int()
                target.write(position, *source.read(left.get() + step * (right.get() - left.get())))
                left.set(left.get() + 1 - step)
                right.set(right.get() + step)
        for pointer, swapped in zip(pointers, (*target, *source), strict=True):
            pointer.set(swapped)
        width.set(2 * width.get())
    return _List(pointers[0].get(), pointers[1].get())

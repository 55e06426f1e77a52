"""All of non-maximum suppression in one direct call, for lists of few candidates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import FLOAT32, INT32, INT64, Builder, Int, Pointer, Target, Variable, Vec
from convolt.kernels.detection.suppression import KeptBoxes
from convolt.runtime import Routine, address_of

MOST_CANDIDATES = 2000  # of one list. NumPy ranks more faster, and each takes 24 bytes of stack.
_MOST_SCORES = 2**21  # so that the call, which cannot be interrupted, stays well under a second
_INDICES = 2**32  # a key is a multiple of this, plus the box's index


def suppress_few(
    target: Target,
    boxes: NDArray[Any],
    scores: NDArray[Any],
    is_centred: int,
    most: int,
    overlap: float,
    least: float | None,
) -> NDArray[np.int64] | None:
    """Return the image, class and index of each kept box, or None if a list is too long.

    Boxes is [images, count, 4], and scores is [images, classes, count].
    """
    images, classes, count = scores.shape
    most = min(most, count, MOST_CANDIDATES)
    if most <= 0 or not scores.size:
        return np.empty((0, 3), INT64)
    if scores.size > _MOST_SCORES or (least is None and count > MOST_CANDIDATES):
        return None
    boxes, scores = np.ascontiguousarray(boxes, FLOAT32), np.ascontiguousarray(scores, FLOAT32)
    rows = np.empty((images * classes * most, 3), INT64)
    length = _routine.run(
        target,
        address_of(boxes),
        address_of(scores),
        address_of(rows),
        images * classes,
        classes,
        count,
        is_centred,
        most,
        least is None,
        overlap,
        least or 0,
    )
    return None if length < 0 else rows[:length]


class _Heap:
    """Gives words back from the lowest up, and so sorts no more of them than are taken."""

    def __init__(self, k: Builder, room: int) -> None:
        self._k, self._room, self._keys = k, room, k.local(room + 1, INT64)
        self.size = Variable(k.integer(0))

    def append(self, key: Int) -> None:
        (self._keys + self.size.get()).write(key)
        self.size.set((self.size.get() + 1).at_most(self._room))  # another thread may edit a feed

    def arrange(self) -> None:
        """Must come between appending and taking."""
        parents = self.size.get() // 2
        for step in self._k.range(parents):
            place = parents - 1 - step
            self._sink((self._keys + place).read(), place)

    def take(self) -> Int:
        lowest = self._keys.read()
        self.size.set(self.size.get() - 1)
        self._sink((self._keys + self.size.get()).read(), self._k.integer(0))
        return lowest

    def _sink(self, key: Int, start: Int) -> None:
        k, keys, size = self._k, self._keys, self.size.get()
        place, left = Variable(start), Variable(2 * start + 1)
        with k.while_(lambda: left.get() < size):
            first, second = ((keys + (left.get() + side)).read() for side in range(2))
            is_second = (left.get() + 1 < size) & (second < first)
            child, lower = left.get() + is_second.as_int(), is_second.select(second, first)
            left.set(size)
            with k.when(lower < key):
                (keys + place.get()).write(lower)
                place.set(child)
                left.set(2 * child + 1)
        (keys + place.get()).write(key)


def _suppress_few(
    k: Builder,
    boxes: Int,
    scores: Int,
    rows: Int,
    lists: Int,
    classes: Int,
    count: Int,
    is_centred: Int,
    most: Int,
    takes_all: Int,
    overlap: Vec,
    least: Vec,
) -> Int:
    def candidates(number: Int) -> Iterator[tuple[Int, Vec, Int]]:
        """Loop over the vectors of a list that hold any, with their offsets and lanes."""
        row = k.pointer(scores, FLOAT32) + number * count
        for offset, inside in k.vectors(count):
            values = (row + offset).load(inside)
            hits = (takes_all > 0).select(k.integer(2**k.lanes - 1), (values > least).bits())
            hits = hits if inside is None else hits & inside.bits()
            with k.when(hits > 0):
                yield offset, values, hits

    # Look for a long list first, so that no work is thrown away.
    checked, length = Variable(k.integer(0)), Variable(k.integer(0))
    with k.while_(lambda: (count > MOST_CANDIDATES) & (checked.get() < lists)):
        found = Variable(k.integer(0))
        for *_, hits in candidates(checked.get()):
            found.set(found.get() + hits.count_ones())
        length.set((found.get() > MOST_CANDIDATES).select(k.integer(-1), length.get()))
        checked.set((length.get() < 0).select(lists, checked.get() + 1))

    heap, ranks = _Heap(k, MOST_CANDIDATES), k.local(k.lanes, INT32)
    columns = k.local(4 * (MOST_CANDIDATES + k.lanes))
    for number in k.range((length.get() < 0).select(k.integer(0), lists)):
        heap.size.set(k.integer(0))
        for offset, values, hits in candidates(number):
            ranks.store(_ranks(values))
            for lane in k.set_bits(hits):
                heap.append((ranks + lane).read() * _INDICES + offset + lane)
        heap.arrange()
        image, kept = number // classes, KeptBoxes(k, columns, MOST_CANDIDATES, overlap)
        with k.while_(lambda: (heap.size.get() > 0) & (kept.count.get() < most)):  # noqa: B023
            index = heap.take() & _INDICES - 1
            box = k.pointer(boxes, FLOAT32) + 4 * (image * count + index)
            with kept.admitting(_corners(box, is_centred)):
                for field, value in enumerate((image, number % classes, index)):
                    (k.pointer(rows) + (3 * length.get() + field)).write(value)
                length.set(length.get() + 1)
    return length.get()


_routine = Routine(_suppress_few, words=9, floats=2)


def _ranks(scores: Vec) -> Vec:
    """Return integers that are lowest for the best. Both zeros are equal, and NaN is the worst."""
    bits, highest = (0 - scores).reinterpreted(INT32), int(np.iinfo(INT32).max)
    return scores.is_nan().select(highest, bits ^ (bits >> 31 & highest))


def _corners(box: Pointer, is_centred: Int) -> list[Vec]:
    """Return the lowest corner, and then the highest."""
    pairs = [((box + axis).broadcast(), (box + (axis + 2)).broadcast()) for axis in range(2)]
    lows = [(is_centred > 0).select(a - b / 2, a.minimum(b)) for a, b in pairs]
    highs = [(is_centred > 0).select(a + b / 2, a.maximum(b)) for a, b in pairs]
    return lows + highs

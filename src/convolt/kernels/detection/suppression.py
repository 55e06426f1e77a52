"""Greedy non-maximum suppression: each box is compared with those kept so far, a vector at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from convolt.codegen import Array, Builder, Index, Int, Pointer, Variable, Vec
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work


def suppress(
    setup: Setup,
    corners: Tensor,
    order: Tensor,
    edges: Tensor,
    threshold: Tensor,
    most: int,
    is_kept: Tensor,
) -> Call:
    """Set is_kept to 1 for the candidates that survive, and at most for so many in each list.

    Corners has a column for each box: its lowest corner, and its highest. Order names the box of
    each candidate, and edges divide those into lists, each with the best first. Most must not
    exceed the number of candidates.
    """
    cycles = order.size * (20 + 2 * most / setup.lanes())
    work = Work(edges.size - 1, cycles, setup.itemsize * 4 * (most + setup.lanes()))
    return _suppress.call(
        setup,
        work,
        corners=corners,
        order=order,
        edges=edges,
        threshold=threshold,
        most=most,
        is_kept=is_kept,
    )


@Kernel
def _suppress(
    k: KernelBuilder,
    /,
    *,
    corners: Array,
    order: Array,
    edges: Array,
    threshold: Array,
    most: Int,
    is_kept: Array,
) -> None:
    limit = threshold.pointer.broadcast()
    for (number,) in k.tasks(edges.shape[0] - 1):
        index, kept = Variable(edges.at(number).read()), KeptBoxes(k, k.scratch, most, limit)
        stop = edges.at(number + 1).read()
        with k.while_(lambda: (index.get() < stop) & (kept.count.get() < most)):  # noqa: B023
            column = order.at(index.get()).read()
            with kept.admitting([corners.at(field, column).broadcast() for field in range(4)]):
                is_kept.at(index.get()).write(1)
            index.set(index.get() + 1)


class KeptBoxes:
    """The survivors of one list so far. Its memory holds 4 * (room + lanes) floats."""

    def __init__(self, k: Builder, memory: Pointer, room: Index, limit: Vec) -> None:
        self._k, self._limit = k, limit
        self._columns = [memory + field * (room + k.lanes) for field in range(4)]
        self.count = Variable(k.integer(0))

    @contextmanager
    def admitting(self, box: list[Vec]) -> Iterator[None]:
        """Keep a box, and run the body, unless it overlaps a kept one by more than the limit."""
        k, count = self._k, self.count.get()
        seen, is_clear = Variable(k.integer(0)), Variable(k.integer(0).equals(0))
        with k.while_(lambda: (seen.get() < count) & is_clear.get()):
            # The lanes past the last kept box repeat it.
            others = [(column + seen.get()).load() for column in self._columns]
            height, width = (
                box[axis + 2].at_most(others[axis + 2]) - box[axis].at_least(others[axis])
                for axis in range(2)
            )
            meets = (height > 0) & (width > 0)
            with k.when(meets.any()):
                shared = height * width
                overlap = shared / (_area(box) + _area(others) - shared)
                is_clear.set(~(meets & (overlap > self._limit)).any())
            seen.set(seen.get() + k.lanes)
        with k.when(is_clear.get()):
            for column, field in zip(self._columns, box, strict=True):
                (column + count).store(field)
            self.count.set(count + 1)
            yield


def _area(box: list[Vec]) -> Vec:
    return (box[2] - box[0]) * (box[3] - box[1])

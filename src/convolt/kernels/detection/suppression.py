"""Greedy non-maximum suppression: each box is compared with those kept so far, a vector at once."""

from __future__ import annotations

from convolt.codegen import Array, Int, Variable, Vec
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work


def suppress(
    setup: Setup, boxes: Tensor, edges: Tensor, threshold: Tensor, most: int, is_kept: Tensor
) -> Call:
    """Set is_kept to 1 for the boxes that survive, and at most for so many in each list.

    A box is a contiguous row of its lowest corner, its highest, and its area. Edges divide the
    boxes into lists, each sorted with the best first. Most must not exceed the number of boxes.
    """
    pitch = most + setup.lanes()
    cycles = boxes.shape[0] * (20 + 4 * most / setup.lanes())
    work = Work(edges.size - 1, cycles, setup.itemsize * boxes.shape[1] * pitch)
    return _suppress.call(
        setup, work, boxes=boxes, edges=edges, threshold=threshold, most=most, is_kept=is_kept
    )


@Kernel
def _suppress(
    k: KernelBuilder, /, *, boxes: Array, edges: Array, threshold: Array, most: Int, is_kept: Array
) -> None:
    columns = [k.scratch + field * (most + k.lanes) for field in range(5)]
    limit = threshold.pointer.broadcast()
    for (number,) in k.tasks(edges.shape[0] - 1):
        index, kept = Variable(edges.at(number).read()), Variable(k.integer(0))
        stop = edges.at(number + 1).read()
        with k.while_(lambda: (index.get() < stop) & (kept.get() < most)):  # noqa: B023
            box = [(boxes.at(index.get()) + field).broadcast() for field in range(5)]
            seen, is_clear = Variable(k.integer(0)), Variable(k.integer(0).equals(0))
            with k.while_(lambda: (seen.get() < kept.get()) & is_clear.get()):  # noqa: B023
                mask = k.lanes_below(kept.get() - seen.get())
                others = [(column + seen.get()).load(mask) for column in columns]
                is_clear.set(~(mask & (_overlap(box, others) > limit)).any())
                seen.set(seen.get() + k.lanes)
            with k.when(is_clear.get()):
                for column, field in zip(columns, box, strict=True):
                    (column + kept.get()).store(field)
                is_kept.at(index.get()).write(1)
                kept.set(kept.get() + 1)
            index.set(index.get() + 1)


def _overlap(first: list[Vec], second: list[Vec]) -> Vec:
    """Return the intersection over the union, or 0 if the boxes share no area."""
    height, width = (
        first[axis + 2].at_most(second[axis + 2]) - first[axis].at_least(second[axis])
        for axis in range(2)
    )
    shared = height.at_least(0) * width.at_least(0)
    return (shared > 0).select(shared / (first[4] + second[4] - shared), 0.0)

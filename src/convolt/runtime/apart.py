"""Tasks that each run several calls whole, so that what those pass on stays in one core's cache."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from convolt.codegen import CACHE_LINE, FLOAT32, UINT8, Array, Int, Table, ceil_div
from convolt.runtime import arena
from convolt.runtime.kernel import Call, Kernel, KernelBuilder, Work
from convolt.runtime.setup import Setup
from convolt.runtime.tensor import Buffer, Tensor


class Course(NamedTuple):
    """Calls that are run in order, on the tensors of any number of tasks."""

    calls: Sequence[Call]
    stand_ins: Sequence[Buffer]
    """Each begins where one of a task's tensors does."""


def apart(
    setup: Setup,
    courses: Sequence[Course],
    tasks: Sequence[tuple[int, Sequence[Tensor]]],
    shared: Collection[Buffer],
) -> Call:
    """Each task names its course, and has as many tensors as any other.

    Buffers that are neither shared nor constant exist only in a thread's scratch.
    """
    calls = [call for course in courses for call in course.calls]
    used = dict.fromkeys(buffer for call in calls for _, buffer in call.buffers)
    outer = [buffer for buffer in used if buffer in shared or buffer.is_constant]
    own_base = len(outer) + len(tasks[0][1])
    start = end = ceil_div(8 * (own_base + 1), CACHE_LINE) * CACHE_LINE
    links, edges = [], [0]
    for course in courses:
        bases = {buffer: number for number, buffer in enumerate([*outer, *course.stand_ins])}
        offsets, size = arena.place(
            [[buffer for _, buffer in call.buffers if buffer not in bases] for call in course.calls]
        )
        for call in course.calls:
            words = np.array(call.words, np.int64)
            for index, buffer in call.buffers:
                words[index] = bases.get(buffer, own_base)
                words[index + 1] += start + offsets[buffer] if buffer in offsets else 0
            links.append((call.kernel, Tensor.wrap(words), call.work.tasks))
        edges.append(len(links))
        end = max(end, start + size)
    cycles = [sum(call.work.cycles for call in course.calls) for course in courses]
    work = Work(
        len(tasks),
        sum(cycles[number] for number, _ in tasks),
        end + CACHE_LINE + max(call.work.scratch_bytes for call in calls),
        claims=len(tasks),
    )
    places = [(buffer, 0) for buffer in outer]
    places += [(x.buffer, x.offset * x.dtype.itemsize) for _, tensors in tasks for x in tensors]
    return _apart.call(
        setup,
        work,
        dtype=FLOAT32,
        links=links,
        spans=Tensor.wrap(np.array([edges[n : n + 2] for n, _ in tasks], np.int64)),
        places=[Tensor(buffer, UINT8, (), (), offset) for buffer, offset in places],
        outer=len(outer),
        own_base=own_base,
        own_scratch=end,
    )


@Kernel
def _apart(
    k: KernelBuilder,
    /,
    *,
    links: Table[tuple[Int, Array, Int]],
    spans: Array,
    places: Table[Array],
    outer: Int,
    own_base: Int,
    own_scratch: Int,
) -> None:
    bases = k.scratch.viewed_as("int64")
    scratch = (k.scratch.viewed_as("uint8") + own_scratch).viewed_as("int64")
    (bases + own_base).write(bases.address())
    for (task,) in k.tasks(spans.shape[0]):
        for base in k.range(own_base):
            row = (base < outer).select(base, base + task * (own_base - outer))
            (bases + base).write(places.row(row).pointer.address())
        for number in k.range(spans.at(task, 0).read(), spans.at(task, 1).read()):
            address, words, count = links.row(number)
            scratch.write(-1)
            pointers = (pointer.address() for pointer in (words.pointer, bases, scratch))
            k.status.set(k.call_address(address, [*pointers, 0, count]) | k.status.get())

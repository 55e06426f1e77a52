"""Give each thread whole parts of an operator, with all of their steps.

Copies and packed weights then stay in its own cache, and no thread waits between the steps. Parts
that differ only in where their tensors begin are described once.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.plan.builder import PACK, PlanBuilder
from convolt.runtime import Buffer, Call, Course, Tensor, apart

_FEWEST_UNEVEN = 7  # parts. With fewer, threads would idle, so they share each step instead.


class Part(NamedTuple):
    """No part writes what another reads or writes."""

    x: Tensor
    other: Tensor
    """The weights, or a second image."""
    out: Mapped
    options: tuple[Hashable, ...] = ()


def in_parts(b: PlanBuilder, describe: Callable[..., object], parts: Sequence[Part]) -> None:
    """Add the steps of `describe(builder, x, other, out, *options)` for each part."""
    # Weights that are constant, or the same for all, are packed once and outside the parts.
    is_same = len({part.other for part in parts}) == 1
    b, is_fixed = copy.copy(b), is_same or all(part.other.is_constant for part in parts)
    count, threads = len(parts), b.setup.threads
    b.sharers = count if is_same else 1
    if count <= 1 or (count % threads and count < max(_FEWEST_UNEVEN, threads // 2)):
        for part in parts:
            describe(b, part.x, part.other, part.out, *part.options)
        return
    tensors = [(part.x, part.other, *part.out.tensors) for part in parts]
    moving = [index for index in range(len(tensors[0])) if index != 1 or not is_fixed]
    shared = {x.buffer for own in tensors for x in own} | {step.result.buffer for step in b.steps}
    numbers: dict[Hashable, int] = {}
    courses: list[Course] = []
    tasks, steps = [], []
    for part, own in zip(parts, tensors, strict=True):
        views = [x._replace(offset=0) if i in moving else x for i, x in enumerate(own)]
        number = numbers.setdefault((*views, part.options), len(courses))
        tasks.append((number, [own[index] for index in moving]))
        if number < len(courses):
            continue
        for index in moving:
            views[index] = views[index]._replace(buffer=Buffer(0))
        inner, (x, other, *results) = b.emptied(), views
        inner.setup = replace(b.setup, threads=1)
        describe(inner, x, other, Mapped(part.out.expression, tuple(results)), *part.options)
        calls: list[Call] = []
        for step in inner.steps:
            read = {x for call in step.calls for _, x in call.buffers} - {step.result.buffer}
            if step.algorithm == PACK and all(x in shared or x.is_constant for x in read):
                b.steps.append(step)
                shared.add(step.result.buffer)
            else:
                calls += step.calls
                steps.append(step)
        courses.append(Course(calls, [views[index].buffer for index in moving]))
    call = apart(b.setup, courses, tasks, shared)
    algorithms = " + ".join(sorted({step.algorithm for step in steps}))
    precision = max(steps, key=lambda step: sum(c.work.cycles for c in step.calls)).precision
    b.emit(algorithms, parts[0][:2], Formula().over(parts[0].out.tensor), call, precision=precision)

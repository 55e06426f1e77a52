"""What the parts of a script add to a plan, and the plans that a row of those makes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from convolt.plan.builder import IndexCheck, PlanBuilder, Step
from convolt.plan.plan import Plan, Ports
from convolt.plan.replay.results import plain
from convolt.runtime import Buffer, Call, Output, Setup, Stencil, Work
from convolt.symbols import Numbers


@dataclass(eq=False)
class Emitted:
    """The steps of one part. Their numbers may be symbols."""

    steps: list[list[Call]]
    result_bytes: list[int]
    checks: list[IndexCheck]

    @staticmethod
    def of(b: PlanBuilder, moved: Mapping[Buffer, Buffer]) -> Emitted:
        """Take a builder's steps, and put other buffers in the place of some."""
        return Emitted(
            [[_kept(call, moved) for call in step.calls] for step in b.steps],
            [step.result.buffer.nbytes for step in b.steps],
            b.index_checks,
        )

    def taken_apart(self, old: Collection[Buffer]) -> tuple[Hashable, list[Any]]:
        """Return all that no size changes, and the rest in the order of `changed`."""
        calls = [call for step in self.steps for call in step]
        numbers: dict[Buffer, int] = {}

        def token(buffer: Buffer) -> Hashable:
            if buffer in old or buffer.name is not None:
                return buffer
            return buffer.is_constant or (numbers.setdefault(buffer, len(numbers)),)

        frame = (
            *map(len, self.steps),
            *[(c.kernel, len(c.words), c.work.claims, c.overwritable, *c.callees) for c in calls],
            *[(word, token(buffer)) for call in calls for word, buffer in call.buffers],
            *[(check.origin, check.complaint, token(check.found.buffer)) for check in self.checks],
        )
        rest: list[Any] = []
        self.changed(rest.append, old)
        return frame, rest

    def changed(self, change: Callable[[Any], Any], old: Collection[Buffer]) -> Emitted:
        """Return it with each number changed, and each constant that is no weight."""
        new: dict[Buffer, Buffer] = {}

        def buffer_for(buffer: Buffer) -> Buffer:
            if buffer in old or buffer.name is not None:
                return buffer
            if buffer.is_constant:
                return cast("Buffer", change(buffer))
            if buffer not in new:
                new[buffer] = Buffer(change(buffer.nbytes))
            return new[buffer]

        def call_for(call: Call) -> Call:
            tasks, cycles, scratch_bytes, _, claims = call.work
            work = Work(change(tasks), change(cycles), change(scratch_bytes), None, claims)
            buffers = [(word, buffer_for(buffer)) for word, buffer in call.buffers]
            return call._replace(words=list(map(change, call.words)), buffers=buffers, work=work)

        def check_for(check: IndexCheck) -> IndexCheck:
            found = check.found._replace(buffer=buffer_for(check.found.buffer))
            return check._replace(size=change(check.size), lowest=change(check.lowest), found=found)

        return Emitted(
            [list(map(call_for, step)) for step in self.steps],
            list(map(change, self.result_bytes)),
            list(map(check_for, self.checks)),
        )


class Replayed(NamedTuple):
    plan: Plan
    stencil: Stencil
    result_bytes: list[int]
    """For each step."""


class Joined:
    """What the plans of all those sizes share whose parts emit the same."""

    def __init__(self, parts: Sequence[Emitted], ports: Ports, setup: Setup) -> None:
        steps = [step for part in parts for step in part.steps]
        calls = [call for step in steps for call in step]
        self._checks = [check for part in parts for check in part.checks]
        self._result_bytes = Numbers([n for part in parts for n in part.result_bytes], np.int64)
        _, buffers = ports.buffers(len(calls), self._checks)
        self._outputs, self._stencil = ports.outputs, Stencil(calls, buffers, setup.schedule.claims)
        self._step_edges = list(itertools.accumulate(map(len, steps), initial=0))
        self._call_edges = list(range(len(calls) + 1))

    def replayed(self, threads: int, steps: Iterable[Step], *, has_team: bool) -> Replayed:
        """Return the plan for the values that the symbols have now."""
        plan = Plan(
            blueprint=self._stencil.filled(threads, has_team=has_team),
            outputs=[Output.of(plain(output)) for output in self._outputs],
            index_checks=list(map(plain, self._checks)),
            steps=steps,
            step_edges=self._step_edges,
            call_edges=self._call_edges,
        )
        return Replayed(plan, self._stencil, self._result_bytes.now().tolist())


def _kept(call: Call, moved: Mapping[Buffer, Buffer]) -> Call:
    buffers = [(word, moved.get(buffer, buffer)) for word, buffer in call.buffers]
    return call._replace(buffers=buffers, work=call.work._replace(sweep=None))

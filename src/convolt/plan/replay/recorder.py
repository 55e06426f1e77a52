"""Record each part of a script on symbolic sizes, and replay the records for new sizes.

A `_Fork` stands before a part, and has the routes that the part has taken, each under its guards.
Routes that leave the same results, whatever their kernels, lead to the same next fork. So a size at
which one layer changes its algorithm costs one new record, of that layer.

A part that cannot be recorded is described on plain numbers for every size. Those of its results
that have been seen to differ become new symbols for the parts after it. So do the inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from convolt.plan.builder import PlanBuilder, Step
from convolt.plan.replay.emitted import Emitted, Joined, Replayed
from convolt.plan.replay.results import Results, UnfinishedError, View, are_equal, is_equal
from convolt.plan.replay.variables import Variables, current
from convolt.plan.replay.walker import Route, Walker
from convolt.plan.script import PORTS, Script
from convolt.plan.store import WeightStore
from convolt.runtime import Buffer, Setup, Tensor, Varying
from convolt.symbols import Guards, Operation, OutOfBoundsError, Tape, is_symbol, operations_for

_MOST_ROUTES = 24  # of one fork
_MOST_RECORDS_PER_PART = 16  # on average, which bounds both memory and wasted time
_MOST_JOINED = 64
_NOTHING = 0  # the number of what a part without steps emits
_VARIES = object()


class _NoRoomError(Exception):
    """The recorder is full, and has met something new."""


@dataclass(eq=False)
class _Fork:
    number: int
    results: Results
    """Of the part before it."""
    values: dict[Any, Any]
    varying: list[int]
    """Which of their fillings that part gives anew for each size."""
    variables: Variables
    operations: list[Operation] = field(default_factory=list)
    """What its routes need computed, and no earlier fork computes."""
    routes: list[Route] = field(default_factory=list)
    following: list[_Fork] = field(default_factory=list)
    moulds: dict[Hashable, tuple[int, Variables]] = field(default_factory=dict)
    """What its part has emitted on plain numbers, with variables in the place of those."""


class _Way:
    """What the forks that one size has passed give to a part, if that must be lowered."""

    def __init__(self, script: Script, builder: PlanBuilder) -> None:
        self.builder = builder
        """It knows what has been derived from this size's constants."""
        self.values, self._forks = dict(script.weights), list[_Fork]()
        self._done: set[int] = set()
        self._counted = 0

    @property
    def position(self) -> int:
        return len(self._forks) - 1

    @property
    def fork(self) -> _Fork:
        return self._forks[-1]

    def extend(self, forks: Iterable[_Fork]) -> None:
        for fork in forks:
            self.values.update(fork.values)
            self._forks.append(fork)

    def done(self) -> set[int]:
        """Return the slots that have been computed."""
        for fork in self._forks[self._counted :]:
            self._done.update([operation.result for operation in fork.operations])
        self._counted = len(self._forks)
        return self._done


class Recorder:
    """Gives the very plans that describing would, without chains. It serves one thread at once."""

    def __init__(
        self, script: Script, setup: Setup, store: WeightStore, disabled: frozenset[str]
    ) -> None:
        self._script, self._setup, self._store = script, setup, store
        self._new_builder = functools.partial(PlanBuilder, setup, store, disabled)
        self._tape = Tape()
        self._walker = Walker(self._tape, len(script.parts))
        self._forks: list[_Fork] = []
        self._emitted = [Emitted([], [], [])]
        self._buffers: set[Buffer] = set()
        self._samples: dict[tuple[int, int], list[Any]] = {}
        self._joined: dict[bytes, Joined] = {}
        self._room = _MOST_RECORDS_PER_PART * (1 + len(script.parts))
        self._root = self._new_fork(Results([], [], []), [])

    def plan(
        self,
        inputs: Mapping[Any, Any],
        threads: int,
        steps: Iterable[Step],
        *,
        has_team: bool = False,
    ) -> Replayed | None:
        """Return None if the script must be described instead. Steps go into the plan unread."""
        try:
            self._walk(inputs)
        except (_NoRoomError, OutOfBoundsError, UnfinishedError):
            return None
        trail = self._walker.trail
        if (joined := self._joined.pop(key := trail.tobytes(), None)) is None:
            path = [self._emitted[number] for number in trail[2::2]]
            joined = Joined(path, self._forks[trail[-1]].values[PORTS], self._setup)
        self._joined[key] = joined
        if len(self._joined) > _MOST_JOINED:
            del self._joined[next(iter(self._joined))]
        return joined.replayed(threads, steps, has_team=has_team)

    def _walk(self, inputs: Mapping[Any, Any]) -> None:
        """Fill the walker's trail, and give all symbols along it their values."""
        trail, way = self._walker.trail, None
        trail[1] = self._follow_plain(self._root, -1, _with_new_buffers(inputs))[0].number
        position, has_route = self._walker.walk(0)
        while position < len(self._script.parts):
            way = way or _Way(self._script, self._new_builder())
            numbers = trail[2 * way.position + 3 : 2 * position + 2 : 2]
            way.extend(map(self._forks.__getitem__, numbers))
            taken = (not has_route and self._record(way)) or self._describe(way)
            trail[2 * position + 2], trail[2 * position + 3] = taken
            position, has_route = self._walker.walk(position + 1)

    def _record(self, way: _Way) -> tuple[int, int] | None:
        """Add the route that a part takes now. Return its emitted steps and next fork, if any."""
        fork, taken = way.fork, None
        if self._room <= 0 or len(fork.routes) >= _MOST_ROUTES:
            return None
        self._room -= 1
        guards: Guards = {}
        try:
            with self._tape.recording(guards):
                b, written = self._lowered(way, has_symbols=True)
                results = Results.of(written, self._buffers, self._script.sizes)
                needed = list(_made([*_taken_from(b), *results.fillings]))
                following = _follow_recorded(fork, results)
        except UnfinishedError:
            raise
        except Exception:  # an escape, or a fault that plain numbers will show again
            needed, following = [], None
        else:
            following = following or self._new_fork(results, [])
            self._emitted.append(Emitted.of(b, _moved(results, following)))
            taken = len(self._emitted) - 1, following.number
        checks = [2 * slot + bool(self._tape.numbers[slot]) for slot in guards]
        operations = fork.operations + operations_for([*needed, *guards.values()], way.done())
        routes = [*fork.routes, Route(*taken or (-1, -1), checks)]
        self._walker.store(fork.number, operations, routes)
        fork.operations, fork.routes = operations, routes
        if following is not None and following not in fork.following:
            self._sample(way.position, results)
            fork.following.append(following)
        return taken

    def _describe(self, way: _Way) -> tuple[int, int]:
        """Lower a part on plain numbers, and give those to variables. Return as `_record` does."""
        with self._tape.opened():  # it may compare the size of an earlier buffer
            b, written = self._lowered(way, has_symbols=False)
        following, results = self._follow_plain(way.fork, way.position, written)
        if not (b.steps or b.index_checks):
            return _NOTHING, following.number
        emitted = Emitted.of(b, _moved(results, following))
        frame, rest = emitted.taken_apart(self._buffers)
        if frame not in (moulds := way.fork.moulds):
            self._take_room()
            variables = Variables(self._tape)
            self._emitted.append(emitted.changed(variables.add, self._buffers))
            moulds[frame] = len(self._emitted) - 1, variables
        number, variables = moulds[frame]
        variables.assign(rest)
        return number, following.number

    def _lowered(self, way: _Way, *, has_symbols: bool) -> tuple[PlanBuilder, dict[Any, Any]]:
        while True:
            b = self._new_builder() if has_symbols else way.builder.emptied()
            b.made = view = View(way.values, has_symbols=has_symbols)
            self._script.parts[way.position](b, view)
            if self._store.pack():  # else some weights ruled out a form, and the next is chosen
                return b, view.written

    def _follow_plain(
        self, fork: _Fork, position: int, written: Mapping[Any, Any]
    ) -> tuple[_Fork, Results]:
        """Return a fork that stands for plain results, once its variables have their values."""
        results = Results.of(written, self._buffers, self._script.sizes)
        for following in fork.following:
            frame, fillings, _ = following.results
            if frame == results.frame:
                following.variables.assign([results.fillings[i] for i in following.varying])
                if are_equal(fillings, results.fillings):
                    return following, results
        self._take_room()
        fork.following.insert(0, self._new_fork(results, self._sample(position, results)))
        return fork.following[0], results

    def _sample(self, position: int, results: Results) -> list[int]:
        """Return which fillings have been seen to differ at this position in the script."""
        now = list(map(current, results.fillings))
        sample = self._samples.setdefault((position, len(now)), now)
        for index, (earlier, filling) in enumerate(zip(sample, now, strict=True)):
            if earlier is not _VARIES and not is_equal(earlier, filling):
                sample[index] = _VARIES
        return [index for index, filling in enumerate(sample) if filling is _VARIES]

    def _new_fork(self, results: Results, varying: list[int]) -> _Fork:
        fillings, variables = results.fillings.copy(), Variables(self._tape)
        for index in varying:
            fillings[index] = variables.add(fillings[index])
        results = results._replace(fillings=fillings)
        self._buffers.update(results.buffers)
        self._walker.store(len(self._forks), [], [])
        self._forks.append(_Fork(len(self._forks), results, results.values(), varying, variables))
        return self._forks[-1]

    def _take_room(self) -> None:
        if self._room <= 0:
            raise _NoRoomError
        self._room -= 1


def _follow_recorded(fork: _Fork, results: Results) -> _Fork | None:
    """Return a fork that has these results already, under the guard that they are equal."""
    for following in fork.following:
        frame, fillings, _ = following.results
        if frame != results.frame or following.varying:
            continue
        pairs = zip(fillings, results.fillings, strict=True)
        unsure = [(a, b) for a, b in pairs if a is not b and (_is_unsure(a) or _is_unsure(b))]
        if are_equal(fillings, results.fillings) and all([a == b for a, b in unsure]):
            return following
    return None


def _is_unsure(filling: object) -> bool:
    return is_symbol(filling) or type(filling) is Varying


def _moved(results: Results, fork: _Fork) -> dict[Buffer, Buffer]:
    return dict(zip(results.buffers, fork.results.buffers, strict=True))


def _taken_from(b: PlanBuilder) -> Iterator[object]:
    """Yield the numbers and constants that a plan takes from a builder's steps."""
    for step in b.steps:
        yield step.result.buffer.nbytes
        for call in step.calls:
            hash((call.kernel, *call.callees, call.work.claims))  # these may hold no symbols
            yield from (*call.words, call.work.tasks, call.work.cycles, call.work.scratch_bytes)
            yield from (
                buffer if buffer.is_constant else buffer.nbytes for _, buffer in call.buffers
            )
    for check in b.index_checks:
        yield from (check.size, check.lowest)


def _made(items: Iterable[Any]) -> Iterator[Any]:
    """Make constants while recording, so that one which depends on a symbol escapes."""
    for item in items:
        if type(item) is Buffer:
            item.contents()
        yield item.symbol if type(item) is Varying else item


def _with_new_buffers(inputs: Mapping[Any, Any]) -> dict[Any, Any]:
    """A fork gives its buffers symbols for sizes, but these inputs may be described again."""
    return {
        name: x._replace(buffer=Buffer(x.buffer.nbytes)) if type(x) is Tensor else x
        for name, x in inputs.items()
    }

"""Record each part of a script on symbolic sizes, and replay the records for new sizes.

A `_Fork` stands before a part, and has the routes that the part has taken, each under its guards.
Routes that leave the same results, whatever their kernels, lead to the same next fork. So a size at
which one layer changes its algorithm costs one new record, of that layer.

A part that cannot be recorded is described on plain numbers for every size. Those of its results
that have been seen to differ become new symbols for the parts after it. So do the inputs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convolt.plan.builder import PlanBuilder, Step
from convolt.plan.replay.emitted import Emitted, Joined, Replayed
from convolt.plan.replay.results import Results, UnfinishedError, View, are_equal, is_equal
from convolt.plan.script import PORTS, Part, Script
from convolt.plan.store import WeightStore
from convolt.runtime import Buffer, Setup, Tensor, Varying
from convolt.symbols import Guards, Operation, Tape, is_symbol, operations_for, values_of

_MOST_ROUTES = 24  # of one fork
_MOST_RECORDS_PER_PART = 16  # on average, which bounds both memory and wasted time
_MOST_JOINED = 64
_VARIES = object()


class _NoRoomError(Exception):
    """The recorder is full, and has met something new."""


class _Route(NamedTuple):
    read_guards: Callable[[list[Any]], object]
    expected: object
    emitted: Emitted | None
    following: _Fork | None
    """These two are None if the part cannot be recorded under those guards."""


@dataclass(eq=False)
class _Fork:
    results: Results
    """Of the part before it."""
    variables: list[int]
    """Which of their fillings are symbols that get their values from that part."""
    values: dict[Any, Any]
    operations: list[Operation] = field(default_factory=list)
    """What its routes need computed, and no earlier fork computes."""
    routes: list[_Route] = field(default_factory=list)
    following: list[_Fork] = field(default_factory=list)
    moulds: dict[Hashable, tuple[Emitted, slice]] = field(default_factory=dict)
    """What the part has emitted on plain numbers, with symbols for those, and their slots."""


class _Way:
    """The forks that one size has passed, and what a part needs of them if it is lowered."""

    def __init__(self, script: Script, new_builder: Callable[[], PlanBuilder]) -> None:
        self.forks: list[_Fork] = []
        self._values: dict[Any, Any] = {}
        self._done: set[int] = set()
        self._weights, self._valued, self._counted = script.weights, 0, 0
        self._new_builder, self._builder = new_builder, list[PlanBuilder]()

    def shared_builder(self) -> PlanBuilder:
        """Return an empty one, which knows what has been derived from this size's constants."""
        self._builder = self._builder or [self._new_builder()]
        return self._builder[0].emptied()

    def values(self) -> Mapping[Any, Any]:
        if not self._valued:
            self._values.update(self._weights)
        for fork in self.forks[self._valued :]:
            self._values.update(fork.values)
        self._valued = len(self.forks)
        return self._values

    def done(self) -> set[int]:
        """Return the slots that have been computed."""
        for fork in self.forks[self._counted :]:
            self._done.update([operation[1] for operation in fork.operations])
        self._counted = len(self.forks)
        return self._done


class Recorder:
    """Gives the very plans that describing would, without chains. It serves one thread at once."""

    def __init__(
        self, script: Script, setup: Setup, store: WeightStore, disabled: frozenset[str]
    ) -> None:
        self._script, self._setup, self._store = script, setup, store
        self._new_builder = functools.partial(PlanBuilder, setup, store, disabled)
        self._tape, self._root = Tape(), _Fork(Results([], [], []), [], {})
        self._buffers: set[Buffer] = set()
        self._samples: dict[tuple[int, int], list[Any]] = {}
        self._joined: dict[tuple[object, ...], Joined] = {}
        self._room = _MOST_RECORDS_PER_PART * (1 + len(script.parts))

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
            return self._walk(inputs).replayed(threads, steps, has_team=has_team)
        except (_NoRoomError, UnfinishedError, ZeroDivisionError):  # on a route that is not taken
            return None

    def _walk(self, inputs: Mapping[Any, Any]) -> Joined:
        slots, replay = self._tape.values, self._tape.replay
        way, path = _Way(self._script, self._new_builder), []
        fork, _ = self._follow_plain(self._root, 0, _with_new_buffers(inputs))
        for part in self._script.parts:
            way.forks.append(fork)
            if fork.operations:
                replay(fork.operations)
            for read_guards, expected, emitted, following in fork.routes:  # noqa: B007
                if read_guards(slots) == expected:
                    break
            else:
                emitted, following = self._record(part, way)
            if emitted is None or following is None:
                emitted, following = self._describe(part, way)
            path.append(emitted)
            fork = following
        key = fork, *path
        joined = self._joined.pop(key, None) or Joined(path, fork.values[PORTS], self._setup)
        self._joined[key] = joined
        if len(self._joined) > _MOST_JOINED:
            del self._joined[next(iter(self._joined))]
        return joined

    def _record(self, part: Part, way: _Way) -> tuple[Emitted | None, _Fork | None]:
        """Add the route that a part takes now, if there is room."""
        fork = way.forks[-1]
        if self._room <= 0 or len(fork.routes) >= _MOST_ROUTES:
            return None, None
        self._room -= 1
        guards: Guards = {}
        try:
            with self._tape.recording(guards):
                b, written = self._lowered(part, way, has_symbols=True)
                results = Results.of(written, self._buffers, self._script.sizes)
                needed = [*_taken_from(b), *results.fillings]
                _make_constants(needed)
                following = _follow_recorded(fork, results)
        except UnfinishedError:
            raise
        except Exception:  # an escape, or a fault that plain numbers will show again
            emitted, following, needed = None, None, []
        else:
            following = following or self._new_fork(results, [])
            emitted = Emitted.of(b, _moved(results, following))
        fork.operations += operations_for([*needed, *guards.values()], way.done())
        if following is not None and following not in fork.following:
            self._sample(len(way.forks), results)
            fork.following.append(following)
        read_guards = operator.itemgetter(*guards or [slice(0)])
        fork.routes.append(_Route(read_guards, read_guards(self._tape.values), emitted, following))
        return emitted, following

    def _describe(self, part: Part, way: _Way) -> tuple[Emitted, _Fork]:
        """Lower a part on plain numbers, and put those into the slots of symbols."""
        fork, slots = way.forks[-1], self._tape.values
        with self._tape.recording({}):  # it may compare the size of an earlier buffer
            b, written = self._lowered(part, way, has_symbols=False)
        following, results = self._follow_plain(fork, len(way.forks), written)
        emitted = Emitted.of(b, _moved(results, following))
        frame, rest = emitted.taken_apart(self._buffers)
        if (mould := fork.moulds.get(frame)) is None:
            self._take_room()
            start, symbolic = len(slots), emitted.changed(self._tape.variable, self._buffers)
            mould = fork.moulds[frame] = symbolic, slice(start, len(slots))
        slots[mould[1]] = values_of(rest)
        return mould[0], following

    def _lowered(
        self, part: Part, way: _Way, *, has_symbols: bool
    ) -> tuple[PlanBuilder, dict[Any, Any]]:
        while True:
            b = self._new_builder() if has_symbols else way.shared_builder()
            b.made = view = View(way.values(), has_symbols=has_symbols)
            part(b, view)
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
                for index in following.variables:
                    self._tape.values[fillings[index].slot] = results.fillings[index]
                if are_equal(fillings, results.fillings):
                    return following, results
        self._take_room()
        fork.following.insert(0, self._new_fork(results, self._sample(position, results)))
        return fork.following[0], results

    def _sample(self, position: int, results: Results) -> list[int]:
        """Return which fillings have been seen to differ at this position in the script."""
        now = values_of(results.fillings)
        sample = self._samples.setdefault((position, len(now)), now)
        for index, (earlier, filling) in enumerate(zip(sample, now, strict=True)):
            if earlier is not _VARIES and not is_equal(earlier, filling):
                sample[index] = _VARIES
        return [index for index, filling in enumerate(sample) if filling is _VARIES]

    def _new_fork(self, results: Results, variables: list[int]) -> _Fork:
        fillings = results.fillings.copy()
        for index in variables:
            fillings[index] = self._tape.variable(fillings[index])
        results = results._replace(fillings=fillings)
        self._buffers.update(results.buffers)
        return _Fork(results, variables, results.values())

    def _take_room(self) -> None:
        if self._room <= 0:
            raise _NoRoomError
        self._room -= 1


def _follow_recorded(fork: _Fork, results: Results) -> _Fork | None:
    """Return a fork that has these results already, under the guard that they are equal."""
    for following in fork.following:
        frame, fillings, _ = following.results
        if frame != results.frame or following.variables:
            continue
        pairs = zip(fillings, results.fillings, strict=True)
        if are_equal(fillings, results.fillings) and all(
            a == b for a, b in pairs if a is not b and (is_symbol(a) or is_symbol(b))
        ):
            return following
    return None


def _moved(results: Results, fork: _Fork) -> dict[Buffer, Buffer]:
    return dict(zip(results.buffers, fork.results.buffers, strict=True))


def _taken_from(b: PlanBuilder) -> Iterator[object]:
    """Yield the numbers and constants that a plan takes from a builder's steps."""
    for step in b.steps:
        yield step.result.buffer.nbytes
        for call in step.calls:
            hash((call.kernel, *call.callees, call.work.claims))  # these may hold no symbols
            yield from (*call.words, call.work.tasks, call.work.cycles, call.work.scratch_bytes)
            for _, buffer in call.buffers:
                if isinstance(buffer, Varying):
                    yield buffer.symbol
                else:
                    yield buffer if buffer.is_constant else buffer.nbytes
    yield from (check.size for check in b.index_checks)


def _make_constants(items: Iterable[Any]) -> None:
    """Make them while recording, so that one which depends on a symbol escapes."""
    for item in items:
        if type(item) is Buffer:
            item.contents()


def _with_new_buffers(inputs: Mapping[Any, Any]) -> dict[Any, Any]:
    """A fork gives its buffers symbols for sizes, but these inputs may be described again."""
    return {
        name: x._replace(buffer=Buffer(x.buffer.nbytes)) if type(x) is Tensor else x
        for name, x in inputs.items()
    }

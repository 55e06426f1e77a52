"""Generated code that repeats the recorded arithmetic, and follows the routes whose guards hold.

A run leaves the caches cold, and Python would then take ten times as long.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from convolt.codegen import FLOAT64, Bool, Builder, Int, Pointer, Variable, Vec, runnable_targets
from convolt.runtime import Routine
from convolt.symbols import BOUND, Operation, Operator, OutOfBoundsError, Tape

_OPERATION_WORDS = len(Operation._fields)


class Route(NamedTuple):
    """What a part does under some guards."""

    emitted: int
    following: int
    """These two number a recorder's lists. They are -1 if the part cannot be recorded."""
    guards: Sequence[int]
    """Twice the slot of each, plus 1 if it must be true."""


class Walker:
    """Holds the forks as words: for each its operations, and then its routes."""

    def __init__(self, tape: Tape, parts: int) -> None:
        self._tape, self._words, self._starts = tape, array("i"), array("i")
        self.trail = array("i", [0]) * 2 * (parts + 1)
        """For each position in the script, what the part before it emitted, and the fork."""

    def store(self, fork: int, operations: Sequence[Operation], routes: Sequence[Route]) -> None:
        """Add the next fork, or replace one."""
        words = [len(operations), *(word for operation in operations for word in operation)]
        words.append(len(routes))
        for emitted, following, guards in routes:
            words += emitted, following, len(guards), *guards
        start = len(self._words)
        self._words.extend(words)
        self._starts[fork : fork + 1] = array("i", [start])

    def walk(self, position: int) -> tuple[int, bool]:
        """Extend the trail from a position, as far as the recorded routes lead.

        Return the position that it has reached, and whether a route holds there all the same.
        """
        arrays = self._words, self._starts, self._tape.numbers, self.trail
        answer = _WALK.run(_TARGET, *[x.buffer_info()[0] for x in arrays], position)
        if answer < 0:
            raise OutOfBoundsError
        return answer // 2, bool(answer % 2)


def _walk(k: Builder, words: Int, starts: Int, slots: Int, trail: Int, start: Int) -> Int:
    numbers, steps = k.pointer(slots, FLOAT64), k.pointer(trail, "int32")
    position, answer = Variable(start), Variable(k.integer(0))
    is_moving = Variable(start >= 0)
    with k.while_(is_moving.get):
        fork = (steps + 2 * position.get() + 1).read()
        block = k.pointer(words, "int32") + (k.pointer(starts, "int32") + fork).read()
        is_bounded = _compute(k, block + 1, block.read(), numbers)
        routes = block + 1 + block.read() * _OPERATION_WORDS
        route, is_found = _first_that_holds(k, routes + 1, routes.read(), k.pointer(slots))
        answer.set(is_bounded.select(2 * position.get() + is_found.as_int(), k.integer(-1)))
        is_moving.set(is_bounded & is_found)
        with k.when(is_moving.get()):
            is_moving.set(route.read() >= 0)
        with k.when(is_moving.get()):
            position.set(position.get() + 1)
            for word in range(2):
                (steps + 2 * position.get() + word).write((route + word).read())
    return answer.get()


def _compute(k: Builder, operations: Pointer, count: Int, numbers: Pointer) -> Bool:
    """Return whether all results are within the bound, which one of a division by 0 is not."""
    is_bounded = Variable(count >= 0)
    for index in k.range(count):
        operation = operations + index * _OPERATION_WORDS
        function, result, *operands = ((operation + i).read() for i in range(_OPERATION_WORDS))
        x, y = ((numbers + slot).broadcast() for slot in operands)
        value, one, zero = Variable(x), x.like(1), x.like(0)
        candidates: dict[Operator, Vec] = {
            Operator.MUL: x * y,
            Operator.ADD: x + y,
            Operator.SUB: x - y,
            Operator.FLOOR_DIV: (x / y).intrinsic("floor"),
            Operator.LESS: (x < y).select(one, zero),
            Operator.EQUAL: x.equals(y).select(one, zero),
            Operator.LESS_OR_EQUAL: (x <= y).select(one, zero),
            Operator.DIV: x / y,
            Operator.MIN: x.at_most(y),
            Operator.MAX: x.at_least(y),
        }
        for number, candidate in candidates.items():
            value.set(function.equals(int(number)).select(candidate, value.get()))
        (numbers + result).store_first(value.get())
        is_bounded.set(is_bounded.get() & (abs(value.get()) < float(BOUND)).any())
    return is_bounded.get()


def _first_that_holds(
    k: Builder, first: Pointer, count: Int, bits: Pointer
) -> tuple[Pointer, Bool]:
    route, left, is_found = Variable(first), Variable(count), Variable(count < 0)
    with k.while_(lambda: (left.get() > 0) & ~is_found.get()):
        guards, length = route.get() + 3, (route.get() + 2).read()
        is_found.set(length >= 0)
        for index in k.range(length):
            guard = (guards + index).read()
            is_true = ~(bits + guard // 2).read().equals(0)
            is_found.set(is_found.get() & is_true.as_int().equals(guard % 2))
        route.set(is_found.get().select(route.get(), guards + length))
        left.set(left.get() - 1)
    return route.get(), is_found.get()


_WALK, _TARGET = Routine(_walk, words=5, floats=0), runnable_targets()[-1]

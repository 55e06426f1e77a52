"""A list of calls as one table of words, which holds no address until it is linked."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import Code
from convolt.runtime import arena
from convolt.runtime.driver import Entry
from convolt.runtime.kernel import Call, Variant
from convolt.runtime.tensor import Buffer, Varying, address_of
from convolt.symbols import Numbers

ABSOLUTE_BASE, ARENA_BASE, FIRST_PORT_BASE = range(3)

_CLAIMS_PER_THREAD = 8
_SMALLEST_CLAIM_CYCLES = 8_000
_LARGEST_CLAIM_CYCLES = 10_000_000
_WORTH_WAKING_CYCLES = 100_000
_TEAM_READINESS = 3.3  # OpenMP's threads are awake already, so less arithmetic is worth sharing
_CYCLES_PER_PORT_BYTE = 0.25  # estimates assume the cache, but ports come from beyond it


class Blueprint(NamedTuple):
    """Ports are the buffers that each run supplies. Others lie in the arena, or are constants."""

    table: NDArray[np.int64]
    """The entries of all calls, followed by their arguments."""
    kernels: list[tuple[int, Variant | Code]]
    """The words of the table that stand for the address of code."""
    constants: list[tuple[int, Buffer]]
    """The words to which the address of a constant is to be added."""
    calls: int
    threads: int
    port_bytes: list[int]
    scratch_bytes: int
    arena_bytes: int

    @staticmethod
    def of(
        calls: Sequence[Call],
        ports: Sequence[Buffer],
        threads: int,
        claims: int | None = None,
        *,
        has_team: bool = False,
    ) -> Blueprint:
        return Stencil(calls, ports, claims).filled(threads, has_team=has_team)

    def self_contained(self) -> Blueprint:
        """Return it with machine code for its kernels, so that no module of theirs is needed."""
        assert all(buffer.contents().flags.forc for _, buffer in self.constants), (
            "a pickle moves it"
        )
        return self._replace(kernels=[(w, Code.at(kernel.address())) for w, kernel in self.kernels])

    def linked(self) -> NDArray[np.int64]:
        """Return the table with its addresses. What is not yet compiled or packed is now."""
        addresses = [(word, kernel.address()) for word, kernel in self.kernels]
        addresses += [(word, address_of(buffer.contents())) for word, buffer in self.constants]
        words, summands = np.array(addresses, np.int64).reshape(-1, 2).T
        table = self.table.copy()
        table[words] += summands
        return table


class Stencil:
    """All of a blueprint that no size changes. The numbers in its calls may be symbols."""

    def __init__(
        self, calls: Sequence[Call], ports: Sequence[Buffer], claims: int | None = None
    ) -> None:
        bases = {buffer: FIRST_PORT_BASE + index for index, buffer in enumerate(ports)}
        uses = [[b for _, b in c.buffers if not b.is_constant and b not in bases] for c in calls]
        homes = arena.homes(uses, [[c.buffers[i][1] for i in c.overwritable] for c in calls])
        lives = arena.lifetimes([[homes[buffer] for buffer in buffers] for buffers in uses])
        numbers = {buffer: number for number, buffer in enumerate(lives)}
        words, placed = [0] * (len(calls) * len(Entry)), []
        self._kernels: list[tuple[int, Variant | Code]] = []
        self._constants: list[tuple[int, Buffer]] = []
        self._varying: list[tuple[int, Varying]] = []
        self._addresses: NDArray[np.int64] | None = None
        for number, call in enumerate(calls):
            entry, start = number * len(Entry), len(words)
            words[entry + Entry.ARGUMENTS], words[entry + Entry.TASKS] = start, call.work.tasks
            words += call.words
            self._kernels.append((entry + Entry.ADDRESS, call.kernel))
            self._kernels += [(start + index, callee) for index, callee in call.callees]
            for index, buffer in call.buffers:
                if buffer in bases:
                    words[start + index] = bases[buffer]
                elif isinstance(buffer, Varying):
                    words[start + index] = ABSOLUTE_BASE
                    self._varying.append((start + index + 1, buffer))
                elif buffer.is_constant:
                    words[start + index] = ABSOLUTE_BASE
                    self._constants.append((start + index + 1, buffer))
                else:
                    words[start + index] = ARENA_BASE
                    placed.append((start + index + 1, numbers[homes[buffer]]))
        self._words, self._deaths = Numbers(words, np.int64), list(lives.values())
        self._claims = [claims or call.work.claims or _CLAIMS_PER_THREAD for call in calls]
        self._works = Numbers([number for call in calls for number in call.work[:3]], np.float64)
        self._bytes = Numbers([buffer.nbytes for buffer in (*ports, *lives)], np.int64)
        # Each of these words gets a number added: a buffer's offset, or one of the `_paces`.
        entries = range(0, len(calls) * len(Entry), len(Entry))
        paced = [entry + word for entry in entries for word in (Entry.GRAIN, Entry.TASK_CYCLES)]
        placed += zip(paced, itertools.count(len(lives)))
        self._late_words, self._late_sources = np.array(placed, np.intp).reshape(-1, 2).T.copy()

    def filled(self, threads: int, *, has_team: bool = False) -> Blueprint:
        """Return the blueprint for the values that the symbols have now."""
        table, works, nbytes = (
            self._words.now(),
            self._works.now().tolist(),
            self._bytes.now().tolist(),
        )
        tasks, cycles, scratch_bytes = works[::3], works[1::3], works[2::3]
        ports = len(nbytes) - len(self._deaths)
        work = sum(cycles) * (_TEAM_READINESS if has_team else 1)
        if _CYCLES_PER_PORT_BYTE * sum(nbytes[:ports]) + work <= _WORTH_WAKING_CYCLES:
            threads = 1
        late, arena_bytes = arena.lay_out(nbytes[ports:], self._deaths)
        late += _paces(tasks, cycles, self._claims, threads)
        table[self._late_words] += np.array(late, np.int64)[self._late_sources]
        for _, buffer in self._varying[:1]:
            buffer.symbol.tape.check_finished()
        varying = [(word, buffer.now()) for word, buffer in self._varying]
        return Blueprint(
            table=table,
            kernels=self._kernels,
            constants=self._constants + varying if varying else self._constants,
            calls=len(cycles),
            threads=threads,
            port_bytes=nbytes[:ports],
            scratch_bytes=int(max(scratch_bytes, default=0)),
            arena_bytes=arena_bytes,
        )

    def linked(self, blueprint: Blueprint) -> NDArray[np.int64]:
        """Link one of its blueprints. The addresses that they share are looked up only once."""
        if self._addresses is None:
            empty = np.zeros_like(blueprint.table)
            self._addresses = blueprint._replace(table=empty, constants=self._constants).linked()
        table = blueprint.table + self._addresses
        for word, buffer in blueprint.constants[len(self._constants) :]:
            table[word] += address_of(buffer.contents())
        return table


def _paces(
    tasks: Sequence[float], cycles: Sequence[float], claims: Sequence[int], threads: int
) -> list[int]:
    """Return each call's grain and cycles per task. A thread claims a grain of tasks at a time."""
    paces: list[int] = []
    for count, total, pieces in zip(tasks, cycles, claims, strict=True):
        # Conditions take a third of the time of min and max, and each new size comes here.
        claimed = total / (threads * pieces) if threads > 1 else total
        claimed = claimed if claimed > _SMALLEST_CLAIM_CYCLES else _SMALLEST_CLAIM_CYCLES
        claimed = claimed if claimed < _LARGEST_CLAIM_CYCLES else _LARGEST_CLAIM_CYCLES
        grain = round(count * claimed / total) if claimed < total else int(count)
        each = total / (count or 1)
        paces += grain or 1, int(1 + each) if each < 2**40 else 2**40
    return paces

"""A list of calls as one table of words, which holds no address until it is linked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import Code
from convolt.runtime import arena
from convolt.runtime.driver import Entry
from convolt.runtime.kernel import Call, Variant, Work
from convolt.runtime.tensor import Buffer, address_of

ABSOLUTE_BASE, ARENA_BASE, FIRST_PORT_BASE = range(3)

_CLAIMS_PER_THREAD = 8
_SMALLEST_CLAIM_CYCLES = 8_000
_LARGEST_CLAIM_CYCLES = 10_000_000
_WORTH_WAKING_CYCLES = 100_000
_WORTH_A_TEAM_CYCLES = 30_000  # OpenMP's threads are awake already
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
        traffic = _CYCLES_PER_PORT_BYTE * sum(port.nbytes for port in ports)
        worth = _WORTH_A_TEAM_CYCLES if has_team else _WORTH_WAKING_CYCLES
        if traffic + sum(call.work.cycles for call in calls) <= worth:
            threads = 1
        bases = {buffer: FIRST_PORT_BASE + index for index, buffer in enumerate(ports)}
        offsets, arena_bytes = arena.place(
            [[b for _, b in call.buffers if not b.is_constant and b not in bases] for call in calls]
        )
        words, constants = [0] * (len(calls) * len(Entry)), []
        kernels: list[tuple[int, Variant | Code]] = []
        for number, call in enumerate(calls):
            entry, start = number * len(Entry), len(words)
            words[entry : entry + len(Entry)] = _entry(call.work, start, threads, claims)
            words += call.words
            kernels.append((entry + Entry.ADDRESS, call.kernel))
            kernels += [(start + index, callee) for index, callee in call.callees]
            for index, buffer in call.buffers:
                if buffer in bases:
                    words[start + index] = bases[buffer]
                elif buffer.is_constant:
                    words[start + index] = ABSOLUTE_BASE
                    constants.append((start + index + 1, buffer))
                else:
                    words[start + index] = ARENA_BASE
                    words[start + index + 1] += offsets[buffer]
        return Blueprint(
            table=np.array(words, np.int64),
            kernels=kernels,
            constants=constants,
            calls=len(calls),
            threads=threads,
            port_bytes=[port.nbytes for port in ports],
            scratch_bytes=max((call.work.scratch_bytes for call in calls), default=0),
            arena_bytes=arena_bytes,
        )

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


def _entry(work: Work, arguments: int, threads: int, claims: int | None) -> list[int]:
    """Return the words of an `Entry`. A thread claims its share of the tasks a grain at a time."""
    claims = claims or work.claims or _CLAIMS_PER_THREAD
    fair = work.cycles / (threads * claims) if threads > 1 else work.cycles
    cycles = min(max(fair, _SMALLEST_CLAIM_CYCLES), _LARGEST_CLAIM_CYCLES)
    grain = max(1, min(work.tasks, round(work.tasks * cycles / max(work.cycles, 1))))
    return [0, arguments, work.tasks, grain, int(min(1 + work.cycles / max(1, work.tasks), 2**40))]

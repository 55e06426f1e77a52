"""A list of calls linked into one table that native code walks."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import CACHE_LINE
from convolt.limits import check_memory
from convolt.runtime import arena
from convolt.runtime.driver import Entry, Job, counter_words, join_address
from convolt.runtime.kernel import Call, Work
from convolt.runtime.tensor import Buffer, address_of, aligned_empty
from convolt.runtime.workers import prepare_threads, run_job

_ABSOLUTE_BASE, _ARENA_BASE, _FIRST_PORT_BASE = range(3)
_PAGE = 4096

_CLAIMS_PER_THREAD = 8
_SMALLEST_CLAIM_CYCLES = 8_000
_LARGEST_CLAIM_CYCLES = 10_000_000
_WORTH_WAKING_CYCLES = 100_000


class Workspace:
    """The memory of one run at a time. It grows to fit the largest program that it has run."""

    def __init__(self) -> None:
        self._grow(_PAGE)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.words.nbytes:
            self._grow(nbytes)

    def _grow(self, nbytes: int) -> None:
        self.words: NDArray[np.int64] = aligned_empty((-(-nbytes // 8),), np.int64)
        self.address = self.words.ctypes.data


class Executable:
    """Calls to run in order. It never changes, so threads may share it.

    Ports are the buffers that each run supplies: inputs and outputs. Other buffers that hold no
    array are placed in the arena.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        ports: Sequence[Buffer],
        threads: int,
        *,
        team: int = 0,
        claims: int | None = None,
    ) -> None:
        """Team is the address of `GOMP_parallel`, to run on OpenMP's threads instead of workers."""
        is_heavy = sum(call.work.cycles for call in calls) > _WORTH_WAKING_CYCLES
        self.threads = threads if is_heavy else 1
        self._team = team if self.threads > 1 else 0
        self._workers = 1 if self._team else self.threads
        prepare_threads(self._workers)
        # The table holds only their addresses.
        self._constants = [
            b.array for call in calls for _, b in call.buffers if b.array is not None
        ]
        bases = {buffer: _FIRST_PORT_BASE + index for index, buffer in enumerate(ports)}
        offsets, self.arena_bytes = arena.place(
            [[b for _, b in call.buffers if b.array is None and b not in bases] for call in calls]
        )

        # A workspace holds the job, its counters, each thread's scratch, and the arena.
        largest_scratch = max((call.work.scratch_bytes for call in calls), default=0)
        self._scratch_bytes = _round_up(CACHE_LINE + largest_scratch, _PAGE)
        self._counters = _round_up(8 * (Job.BASES + _FIRST_PORT_BASE + len(ports)), CACHE_LINE)
        self._scratch = self._counters + 8 * counter_words(len(calls), self.threads)
        self._arena = self._scratch + self.threads * self._scratch_bytes
        check_memory(
            "the plan", self._arena + self.arena_bytes + sum(port.nbytes for port in ports)
        )
        self._table = _link(calls, bases, offsets, self.threads, claims)
        self._header = header = [0] * Job.BASES
        header[Job.ENTRIES], header[Job.CALLS] = address_of(self._table), len(calls)
        header[Job.THREADS], header[Job.POSITION] = self.threads, -1
        header[Job.SCRATCH], header[Job.SCRATCH_BYTES] = self._scratch, self._scratch_bytes
        header[Job.COUNTERS] = self._counters
        header[Job.TEAM], header[Job.MEMBER] = self._team, self._team and join_address()
        self._format = struct.Struct(f"{Job.BASES + _FIRST_PORT_BASE + len(ports)}q")

    def run(
        self,
        workspace: Workspace,
        ports: Sequence[NDArray[Any]],
        stamps: NDArray[np.int64] | None = None,
    ) -> bool:
        """Run on arrays that match the ports. Return False if a kernel doubted its result.

        Stamps receives the nanosecond of the start and of the end of each call.
        """
        workspace.reserve(self._arena + self.arena_bytes)
        job, start = workspace.words, workspace.address
        words = self._header.copy()
        words[Job.SCRATCH] += start
        words[Job.COUNTERS] += start
        words[Job.STAMPS] = 0 if stamps is None else address_of(stamps)
        self._format.pack_into(job.data, 0, *words, 0, start + self._arena, *map(address_of, ports))
        run_job(job, start, self._workers)
        return not job[Job.DOUBTED]


def _link(
    calls: Sequence[Call],
    bases: dict[Buffer, int],
    offsets: dict[Buffer, int],
    threads: int,
    claims: int | None,
) -> NDArray[np.int64]:
    """Return the entries of all calls, followed by their arguments with buffers resolved."""
    entries: list[int] = []
    arguments: list[int] = []
    for call in calls:
        start, work = len(arguments), call.work
        task_cycles = int(min(1 + work.cycles / max(1, work.tasks), 2**40))
        position = len(calls) * len(Entry) + start
        entries += (call.address, position, work.tasks, _grain(work, threads, claims), task_cycles)
        arguments += call.words
        for index, buffer in call.buffers:
            if buffer in bases:
                base, offset = bases[buffer], 0
            elif buffer.array is None:
                base, offset = _ARENA_BASE, offsets[buffer]
            else:
                base, offset = _ABSOLUTE_BASE, buffer.address
            arguments[start + index] = base
            arguments[start + index + 1] += offset
    return np.array(entries + arguments, np.int64)


def _grain(work: Work, threads: int, claims: int | None) -> int:
    """Return how many tasks a thread claims at once."""
    claims = claims or work.claims or _CLAIMS_PER_THREAD
    fair = work.cycles / (threads * claims) if threads > 1 else work.cycles
    cycles = min(max(fair, _SMALLEST_CLAIM_CYCLES), _LARGEST_CLAIM_CYCLES)
    return max(1, min(work.tasks, round(work.tasks * cycles / max(work.cycles, 1))))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

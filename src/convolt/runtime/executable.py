"""A blueprint that is linked, and the memory that it runs in."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import CACHE_LINE
from convolt.limits import check_memory
from convolt.runtime.blueprint import FIRST_PORT_BASE, Blueprint
from convolt.runtime.driver import Job, counter_words, join_address
from convolt.runtime.kernel import Call
from convolt.runtime.tensor import address_of, aligned_empty
from convolt.runtime.workers import prepare_threads, run_job

_PAGE = 4096


class Workspace:
    """The memory of one run at a time. It grows to fit the largest program that it has run."""

    def __init__(self) -> None:
        self.poll: Callable[[], None] | None = None
        """Called every few tens of milliseconds in a run, which it may end by raising."""
        self._grow(_PAGE)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.words.nbytes:
            self._grow(nbytes)

    def _grow(self, nbytes: int) -> None:
        self.words: NDArray[np.int64] = aligned_empty((-(-nbytes // 8),), np.int64)
        self.address = self.words.ctypes.data


class Executable:
    """Calls to run in order. It never changes, so threads may share it."""

    def __init__(self, blueprint: Blueprint, team: int = 0) -> None:
        """Team is the address of `GOMP_parallel`, to run on OpenMP's threads instead of workers."""
        threads, bases = blueprint.threads, FIRST_PORT_BASE + len(blueprint.port_bytes)
        team = team if threads > 1 else 0

        # A workspace holds the job, its counters, each thread's scratch, and the arena.
        scratch_bytes = _round_up(CACHE_LINE + blueprint.scratch_bytes, _PAGE)
        counters = _round_up(8 * (Job.BASES + bases), CACHE_LINE)
        scratch = counters + 8 * counter_words(blueprint.calls, threads)
        self._arena = scratch + threads * scratch_bytes
        self._bytes = self._arena + blueprint.arena_bytes
        check_memory("the plan", self._bytes + sum(blueprint.port_bytes))

        self._workers = 1 if team else threads
        prepare_threads(self._workers)
        self._table = blueprint.linked()
        self._constants = blueprint.constants  # the table holds only their addresses
        self._header = header = [0] * Job.BASES
        header[Job.ENTRIES], header[Job.CALLS] = address_of(self._table), blueprint.calls
        header[Job.THREADS], header[Job.POSITION] = threads, -1
        header[Job.SCRATCH], header[Job.SCRATCH_BYTES] = scratch, scratch_bytes
        header[Job.COUNTERS] = counters
        header[Job.TEAM], header[Job.MEMBER] = team, team and join_address()
        self._format = struct.Struct(f"{Job.BASES + bases}q")

    def run(
        self,
        workspace: Workspace,
        ports: Sequence[NDArray[Any]],
        stamps: NDArray[np.int64] | None = None,
    ) -> int:
        """Run on arrays that match the ports, and return the `Status`.

        Stamps receives the clock's tick of the start and of the end of each call.
        """
        return self.run_at(workspace, map(address_of, ports), stamps)

    def run_at(
        self, workspace: Workspace, ports: Iterable[int], stamps: NDArray[np.int64] | None = None
    ) -> int:
        """Run on the ports' addresses."""
        workspace.reserve(self._bytes)
        job, start = workspace.words, workspace.address
        words = self._header.copy()
        words[Job.SCRATCH] += start
        words[Job.COUNTERS] += start
        words[Job.STAMPS] = 0 if stamps is None else address_of(stamps)
        self._format.pack_into(job.data, 0, *words, 0, start + self._arena, *ports)
        run_job(job, start, self._workers, workspace.poll)
        return job.item(Job.STATUS)


def run_once(*calls: Call, threads: int = 1) -> int:
    """Run calls whose results are arrays that exist already, and return the `Status`."""
    return Executable(Blueprint.of(calls, [], threads)).run(Workspace(), [])


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

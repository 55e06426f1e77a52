"""A blueprint that is linked, and the memory that it runs in."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import CACHE_LINE
from convolt.limits import check_memory
from convolt.runtime.blueprint import FIRST_PORT_BASE, Blueprint, Stencil
from convolt.runtime.driver import Job, counter_words, join_address
from convolt.runtime.kernel import Call
from convolt.runtime.tensor import address_of, aligned_empty
from convolt.runtime.workers import prepare_threads, run_job

_PAGE = 4096
_STATUS = int(Job.STATUS)  # looking up a member takes as long as a small kernel


class Workspace:
    """The memory of one run at a time. It grows to fit the largest program that it has run."""

    def __init__(self) -> None:
        self.poll: Callable[[], None] | None = None
        """Called every few tens of milliseconds in a run, which it may end by raising."""
        self.grow(_PAGE)

    def grow(self, nbytes: int) -> None:
        words = aligned_empty((-(-nbytes // 8),), np.int64)
        self.words, self.address, self.nbytes = words.data, address_of(words), words.nbytes


class Executable:
    """Calls to run in order. It never changes, so threads may share it."""

    def __init__(self, blueprint: Blueprint, team: int = 0, stencil: Stencil | None = None) -> None:
        """Team lists the `TEAM_FUNCTIONS`, to run on OpenMP's threads instead of workers.

        A stencil that has made other blueprints links this one faster.
        """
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
        self._table = stencil.linked(blueprint) if stencil else blueprint.linked()
        self._constants = blueprint.constants  # the table holds only their addresses
        header = [0] * Job.BASES
        header[Job.ENTRIES], header[Job.CALLS] = address_of(self._table), blueprint.calls
        header[Job.THREADS], header[Job.POSITION] = threads, -1
        header[Job.SCRATCH], header[Job.SCRATCH_BYTES] = scratch, scratch_bytes
        header[Job.COUNTERS] = counters
        header[Job.TEAM], header[Job.MEMBER] = team, team and join_address()
        self._header = struct.pack(f"{Job.BASES}q", *header)
        self._write_job = struct.Struct(f"{len(self._header)}s{bases}q").pack_into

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
        if self._bytes > workspace.nbytes:
            workspace.grow(self._bytes)
        job, start = workspace.words, workspace.address
        self._write_job(job, 0, self._header, 0, start + self._arena, *ports)
        if stamps is not None:
            job[Job.STAMPS] = address_of(stamps)
        run_job(job, start, self._workers, workspace.poll)
        return job[_STATUS]


def run_once(*calls: Call, threads: int = 1) -> int:
    """Run calls whose results are arrays that exist already, and return the `Status`."""
    return Executable(Blueprint.of(calls, [], threads)).run(Workspace(), [])


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

"""The process's one pool of worker threads, which all programs share."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from queue import SimpleQueue

import numpy as np

from convolt import system
from convolt.errors import InputError
from convolt.runtime import driver
from convolt.runtime.driver import Job, Mailbox
from convolt.runtime.tensor import aligned_zeros

MOST_THREADS = 1024

_Poll = Callable[[], None] | None

lent_team = ContextVar("lent_team", default=0)
"""Where the `TEAM_FUNCTIONS` are listed, while models are to be planned for OpenMP's threads."""


@contextmanager
def lending(team: int) -> Iterator[None]:
    token = lent_team.set(team)
    try:
        yield
    finally:
        lent_team.reset(token)


class _Pool:
    """Workers that help with one job at a time."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._mailbox = aligned_zeros((Mailbox.SIZE,), np.int64)
        self.mailbox = self._mailbox.ctypes.data
        self._bells: list[SimpleQueue[None]] = []

    def wake(self, count: int) -> None:
        """Make count workers look for a job, starting any that do not exist yet."""
        while len(self._bells) < count:
            bell: SimpleQueue[None] = SimpleQueue()
            arguments = (bell, len(self._bells) + 1)
            threading.Thread(target=self._work, args=arguments, name="convolt", daemon=True).start()
            self._bells.append(bell)
        for bell in self._bells[:count]:
            if bell.empty():
                bell.put(None)

    def _work(self, bell: SimpleQueue[None], thread: int) -> None:
        while True:
            bell.get()
            driver.serve()(self.mailbox, thread)


_pool = _Pool()
_unwatched = aligned_zeros((Mailbox.SIZE,), np.int64)  # the mailbox of jobs that run alone
_UNWATCHED = _unwatched.ctypes.data


def thread_count(requested: int | None) -> int:
    """Return the threads to use: by default one per core that affinity and CPU quotas allow."""
    if requested is None:
        return _usable_cores()
    if not isinstance(requested, numbers.Integral) or not 1 <= requested <= MOST_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, got {requested!r}"
        )
    return int(requested)


def _usable_cores() -> int:
    import joblib  # slow to import, and not needed when threads are given

    return int(joblib.cpu_count(only_physical_cores=True))


def prepare_threads(threads: int) -> None:
    """Compile the loops that a run on these threads needs, so that the first is not slow."""
    driver.lead()
    if threads > 1:
        driver.serve()


def run_job(job: memoryview, address: int, threads: int, poll: _Poll = None) -> None:
    """Run a job to its end. While another caller has the workers, this thread works alone."""
    pool = _pool
    if threads == 1 or not pool.in_use.acquire(blocking=False):
        _lead(job, address, _UNWATCHED, poll)
        return
    try:
        pool.wake(threads - 1)
        _lead(job, address, pool.mailbox, poll)
    finally:
        pool.in_use.release()


def _lead(job: memoryview, address: int, mailbox: int, poll: _Poll) -> None:
    lead = driver.lead()
    try:
        while not lead(address, mailbox):
            if poll is not None:
                poll()
    except BaseException:
        # Ctrl-C, or the poll. The workers must leave before the job's memory is released.
        job[Job.CANCELLED] = 1
        lead(address, mailbox)
        raise


def _forget_parents_workers() -> None:
    global _pool
    _pool = _Pool()


system.around_fork(after_in_child=_forget_parents_workers)

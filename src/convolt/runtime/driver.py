"""The generated loops that walk a list of calls, on the calling thread and on workers.

Each thread owns an equal share of a call's tasks, and claims them from its own counter, so a core
tends to read the rows that it wrote. It then helps where much is left. A call is over
when all its tasks are done, whoever did them: nobody waits for a worker that has not arrived.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from convolt.codegen import (
    CACHE_LINE,
    FLOAT32,
    Bool,
    Builder,
    Int,
    Pointer,
    Variable,
    compile_function,
    runnable_targets,
)

LINE_WORDS = CACHE_LINE // 8
TEAM_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num")
"""A team is the address of a list of these functions' addresses."""

_SLICE_CYCLES = 100_000_000  # the caller returns to Python this often, so that Ctrl-C works
_WORTH_HELPING_CYCLES = 40_000  # for less, fetching another core's inputs takes longer
_SPINS_BEFORE_YIELD = 512
_SPINS_BEFORE_SLEEP = 2_000


class Entry(IntEnum):
    """The words that describe one call."""

    ADDRESS, ARGUMENTS, TASKS, GRAIN, TASK_CYCLES = range(5)


class Job(IntEnum):
    """The words that describe one run. The addresses of its memory blocks follow them."""

    ENTRIES, CALLS, THREADS, SCRATCH, SCRATCH_BYTES, COUNTERS, CANCELLED, STATUS = range(8)
    """Scratch and counters are given in bytes from the job's own address."""
    POSITION = 8
    """The call at which the caller resumes, or -1 before it has begun."""
    STAMPS = 9
    """If not 0, where the caller notes the time at the start and after each call."""
    TEAM, MEMBER = 10, 11
    """If not 0, where the `TEAM_FUNCTIONS` are listed, and what OpenMP's threads call."""
    BASES = 2 * LINE_WORDS


class Mailbox(IntEnum):
    """The words through which workers find a job."""

    JOB, TICKET = range(2)
    VISITORS = LINE_WORDS
    SIZE = 2 * LINE_WORDS


def counter_words(calls: int, threads: int) -> int:
    """Return the size of a job's counters: per call, a line for each share and the total."""
    return calls * (threads + 1) * LINE_WORDS


@functools.cache
def lead() -> Callable[[int, int], int]:
    """Return `lead(job, mailbox)`, which works on a job for a while and says if it is over."""
    return _compiled(_lead)


@functools.cache
def serve() -> Callable[[int, int], int]:
    """Return `serve(mailbox, thread)`, which helps with jobs until none has come for a while."""
    return _compiled(_serve)


def _join(k: Builder) -> None:
    """Work as one thread of an OpenMP team."""
    job = k.pointer(k.parameters[0])
    # By order of arrival, shares would pass between cores from run to run, and leave their caches.
    thread = k.call_address(_team_function(k, job, "omp_get_thread_num"), []) & 0xFFFF_FFFF
    _walk(k, job, thread, k.integer(0), budget=2**62)
    k.finish(0)


def _team_function(k: Builder, job: Pointer, name: str) -> Int:
    return (k.pointer((job + Job.TEAM).read()) + TEAM_FUNCTIONS.index(name)).read()


@functools.cache
def join_address() -> int:
    return _address(_join)


def _lead(k: Builder) -> None:
    job, mailbox = map(k.pointer, k.parameters)
    calls, position = (job + Job.CALLS).read(), job + Job.POSITION
    with k.when(position.read() < 0):
        counters = k.pointer(job.address() + (job + Job.COUNTERS).read())
        for line in k.range(calls * ((job + Job.THREADS).read() + 1)):
            (counters + line * LINE_WORDS).write(0)
        position.write(0)
        _stamp(k, job, k.integer(0))
        team, threads = (job + Job.TEAM).read(), (job + Job.THREADS).read()
        with k.when(~team.equals(0)):
            k.call_address(
                _team_function(k, job, "GOMP_parallel"),
                [(job + Job.MEMBER).read(), job.address(), threads, 0],
            )
            position.write(calls)
        (mailbox + Mailbox.JOB).write_shared(job.address())
        (mailbox + Mailbox.TICKET).fetch_add(1)
    position.write(_walk(k, job, k.integer(0), position.read(), _SLICE_CYCLES))
    is_over = position.read().equals(calls) | ((job + Job.CANCELLED).read() > 0)
    with k.when(is_over):
        (mailbox + Mailbox.JOB).write_shared(0)
        with _spinning(k, lambda: (mailbox + Mailbox.VISITORS).read_shared() > 0):
            pass
    k.finish(is_over.select(k.integer(1), k.integer(0)))


def _serve(k: Builder) -> None:
    mailbox, thread = k.pointer(k.parameters[0]), k.parameters[1]
    served, idle = Variable(k.integer(-1)), Variable(k.integer(0))
    with _spinning(k, lambda: idle.get() < _SPINS_BEFORE_SLEEP):
        idle.set(idle.get() + 1)
        ticket = (mailbox + Mailbox.TICKET).read_shared()
        with k.when(~ticket.equals(served.get())):
            served.set(ticket)
            # The job is read after signing in, so its owner cannot free it under us.
            (mailbox + Mailbox.VISITORS).fetch_add(1)
            address = (mailbox + Mailbox.JOB).read_shared()
            job = k.pointer(address)
            with k.when(~address.equals(0)), k.when(thread < (job + Job.THREADS).read()):
                _walk(k, job, thread, k.integer(0), budget=2**62)
                idle.set(k.integer(0))
            (mailbox + Mailbox.VISITORS).fetch_add(-1)
    k.finish(0)


def _walk(k: Builder, job: Pointer, thread: Int, start: Int, budget: int) -> Int:
    """Work through the calls until they or the budget run out. Return the call to resume at."""
    entries, threads = k.pointer((job + Job.ENTRIES).read()), (job + Job.THREADS).read()
    counters = k.pointer(job.address() + (job + Job.COUNTERS).read())
    scratch = job.address() + (job + Job.SCRATCH).read() + thread * (job + Job.SCRATCH_BYTES).read()
    position, spent = Variable(start), Variable(k.integer(0))

    def may_go_on() -> Bool:
        return (spent.get() < budget) & (job + Job.CANCELLED).read_shared().equals(0)

    with (
        k.target.isa.flushing_denormals(k),
        k.while_(lambda: (position.get() < (job + Job.CALLS).read()) & may_go_on()),
    ):
        entry = entries + position.get() * len(Entry)
        address, arguments, tasks, grain, task_cycles = ((entry + word).read() for word in Entry)
        shares = counters + position.get() * (threads + 1) * LINE_WORDS
        total = shares + threads * LINE_WORDS
        (total + (1 + thread) * LINE_WORDS).prefetch(to_write=True)  # the next call's counter
        k.pointer(scratch).write(-1)
        turn, finished = Variable(k.integer(0)), Variable(k.integer(0))
        with k.while_(lambda: (turn.get() < threads) & (finished.get() < tasks)):
            owner, done = (thread + turn.get()) % threads, Variable(k.integer(0))
            edges = [(tasks * edge + threads - 1) // threads for edge in (owner, owner + 1)]
            counter = shares + owner * LINE_WORDS
            # Whoever begins a share also ends it, though the caller may pause in between.
            taken = counter.read_shared()
            is_long = (edges[1] - edges[0] - taken) * task_cycles > _WORTH_HELPING_CYCLES
            with k.when(taken.equals(0) | is_long | position.get().equals(start)):
                for first, last in _claims(k, counter, edges, grain, may_go_on):
                    words, bases = (entries + arguments).address(), (job + Job.BASES).address()
                    status = k.call_address(address, [words, bases, scratch, first, last])
                    with k.when(status > 0):
                        (job + Job.STATUS).set_bits(status)
                    done.set(done.get() + last - first)
                    spent.set(spent.get() + (last - first) * task_cycles)
            with k.when(done.get() > 0):
                finished.set(total.fetch_add(done.get()) + done.get())
            turn.set(turn.get() + 1)
        with _spinning(k, lambda: (finished.get() < tasks) & may_go_on()):
            finished.set(total.read_shared())
        with k.when(finished.get().equals(tasks)):
            position.set(position.get() + 1)
            with k.when(thread.equals(0)):
                _stamp(k, job, position.get())
    return position.get()


def _claims(
    k: Builder, counter: Pointer, share: Sequence[Int], grain: Int, may_go_on: Callable[[], Bool]
) -> Iterator[tuple[Int, Int]]:
    """Loop over the ranges of a share's tasks that this thread wins."""
    start, stop = share
    last = Variable(start)
    with k.while_(lambda: (last.get() < stop) & may_go_on()):
        first = start + counter.fetch_add(grain)
        last.set((first + grain).at_most(stop))
        with k.when(first < stop):
            yield first, last.get()


def _stamp(k: Builder, job: Pointer, index: Int) -> None:
    stamps = (job + Job.STAMPS).read()
    with k.when(~stamps.equals(0)):
        (k.pointer(stamps) + index).write(k.clock())


@contextmanager
def _spinning(k: Builder, condition: Callable[[], Bool]) -> Iterator[None]:
    """Loop politely: the thread that we wait for may need this very core."""
    spins = Variable(k.integer(0))
    with k.while_(condition):
        for is_brief in k.either(spins.get() < _SPINS_BEFORE_YIELD):
            if is_brief:
                k.target.isa.pause(k)
            else:
                k.yield_thread()
        spins.set(spins.get() + 1)
        yield


def _compiled(emit: Callable[[Builder], None]) -> Callable[[int, int], int]:
    """Return a function of two words. Calling it through ctypes releases the GIL."""
    word = ctypes.c_void_p  # which ctypes converts sooner than an integer type
    return ctypes.CFUNCTYPE(ctypes.c_int64, word, word)(_address(emit))


def _address(emit: Callable[[Builder], None]) -> int:
    target = runnable_targets()[-1]

    def build() -> Builder:
        k = Builder(target, FLOAT32, parameters=2)
        emit(k)
        return k

    return compile_function(f"{__name__}.{emit.__name__}", target, build)

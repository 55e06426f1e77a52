"""Kernels compile side by side, for one plan and for several."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from convolt.codegen import FLOAT32, current_target, jit
from convolt.runtime import Kernel, Setup, Tensor, Work
from tests.support.graphs import Graph

PATIENCE = 60  # seconds, which pass only if a test fails
_slopes = (0.7654 + step for step in itertools.count())


@Kernel
def _idle(k, /, *, x):
    pass


def new_kernels(count):
    """Return a graph, and outputs whose kernels no process has compiled."""
    g = Graph()
    return g, [g.op("LeakyRelu", g.input(3), alpha=next(_slopes)) for _ in range(count)]


@pytest.fixture
def before_emitting(monkeypatch):
    """Give a function that sets what a thread does before LLVM's code generator runs."""
    g, outputs = new_kernels(1)
    g.session(*outputs, threads=2)  # for the driver's code
    emit = jit._emit_object
    return lambda do: monkeypatch.setattr(jit, "_emit_object", lambda *a: (do(), emit(*a))[1])


def apart(monkeypatch):
    """Give each function a lock of its own, as all but 1 in 256 pairs have."""
    numbers = itertools.count()
    monkeypatch.setattr(jit, "hash", lambda key: next(numbers), raising=False)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_plan_compiles_on_the_sessions_threads(before_emitting, monkeypatch, threads):
    apart(monkeypatch)
    meeting, seen = threading.Barrier(threads, timeout=PATIENCE), []
    before_emitting(lambda: (meeting.wait(), seen.append(threading.current_thread())))
    g, outputs = new_kernels(4)
    g.session(*outputs, threads=threads)
    assert (len(seen), len(set(seen))) == (4, threads)
    assert [thread for thread in set(seen) if thread.is_alive()] == [threading.current_thread()]
    g.check(*outputs)


def test_a_session_does_not_wait_for_anothers_kernels(before_emitting, monkeypatch):
    apart(monkeypatch)
    meeting = threading.Barrier(2, timeout=PATIENCE)
    before_emitting(meeting.wait)
    with ThreadPoolExecutor(2) as callers:
        graphs = [new_kernels(1), new_kernels(1)]
        assert all(callers.map(lambda made: made[0].session(*made[1], threads=1), graphs))


def test_sessions_that_need_one_kernel_compile_it_once(before_emitting):
    emitted = []
    before_emitting(lambda: emitted.append(1))
    g, outputs = new_kernels(6)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: g.session(*outputs, threads=2), range(4)))
    assert len(emitted) == 6


def test_a_stated_byte_order_does_not_change_the_cache_key(before_emitting, monkeypatch):
    emitted, setup = [], Setup(current_target())
    before_emitting(lambda: emitted.append(1))
    for dtype in (FLOAT32, FLOAT32.newbyteorder("<")):
        monkeypatch.setattr(_idle, "addresses", {})  # as in a new process
        _idle.call(setup, Work(1, 1), x=Tensor.empty((1,), dtype)).kernel.address()
    assert len(emitted) == 1


def test_a_helpers_failure_reaches_the_caller(before_emitting):
    def fail():
        raise RuntimeError("LLVM gave up")

    before_emitting(fail)
    g, outputs = new_kernels(4)
    with pytest.raises(RuntimeError, match="LLVM gave up"):
        g.session(*outputs, threads=2)


def test_the_caller_compiles_alone_if_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    g, outputs = new_kernels(2)
    assert g.session(*outputs, threads=2).run(None, g.feeds)[0].shape == (3,)

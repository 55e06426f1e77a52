"""Living in a process: threads, fork, pickles, signals, memory and the code cache."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import convolt
from convolt import system
from convolt.codegen import cache, jit
from convolt.testing import floats
from tests.support.graphs import Graph, dynamic_network, parsed

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
from tests.support.graphs import Graph, dynamic_network
g, y = dynamic_network()
session = g.session(y, threads=2)
feeds = {"x0": g.random(1, 3, 90, 70)}
expected = session.run(None, feeds)[0]
"""


def in_new_process(script, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    root, variables = Path(__file__).parents[2], os.environ | environment
    return subprocess.check_output(command, text=True, timeout=120, cwd=root, env=variables).strip()


def test_the_same_bits_at_any_thread_count_and_after_any_history(target):
    g, y = dynamic_network()
    pooled = g.op("Softmax", g.op("Flatten", g.op("GlobalAveragePool", y)))
    feeds, results = {"x0": g.random(2, 3, 56, 84)}, set()
    for threads in (1, 2, 3, 7):
        session = g.session(y, pooled, threads=threads)
        if threads % 2:
            session.run(None, g.feeds)
        results.add(b"".join(output.tobytes() for output in session.run(None, feeds)))
    assert len(results) == 1


def test_many_threads_share_a_session():
    """For a soak test, set CONVOLT_SOAK_RUNS."""
    g, y = dynamic_network()
    session, alone = g.session(y, threads=2), g.session(y, threads=1)
    inputs = [{"x0": g.random(1, 3, 20 + size, 50 - size)} for size in range(0, 40, 3)]
    expected = [alone.run(None, feeds)[0] for feeds in inputs]
    runs = int(os.environ.get("CONVOLT_SOAK_RUNS", "2000"))

    def count_wrong(seed):
        picks = np.random.default_rng(seed).integers(0, len(inputs), runs // 8)
        return sum(not np.array_equal(session.run(None, inputs[i])[0], expected[i]) for i in picks)

    with ThreadPoolExecutor(8) as callers:
        assert sum(callers.map(count_wrong, range(8))) == 0
    assert len(session._engine._idle_workspaces) <= 8


def test_models_share_the_workers():
    script = """
    for _ in range(5):
        g.session(y, threads=2).run(None, feeds)
    print(threading.active_count())"""
    assert in_new_process(script) == "2"


def test_fork_while_another_thread_runs_and_plans():
    script = """
    def keep_busy():
        for size in range(10**6):
            session.run(None, {"x0": g.random(1, 3, 50 + size % 97, 60)})
    threading.Thread(target=keep_busy, daemon=True).start()
    statuses = []
    for _ in range(10):
        time.sleep(0.01)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            session.run(None, {"x0": np.ones((1, 3, 33, 41), np.float32)})
            os._exit(int(not np.array_equal(session.run(None, feeds)[0], expected)))
        statuses.append(os.waitpid(child, 0)[1])
    print(set(statuses))"""
    assert in_new_process(script) == "{0}"


def test_ctrl_c_stops_a_run_that_would_take_minutes():
    script = """
    slow = Graph()
    x = slow.input(1, 16, 4, 4)
    endless = slow.op("AveragePool", x, kernel_shape=(1000, 1000), pads=(999,) * 4)
    slow_session = slow.session(endless, threads=2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        slow_session.run(None, slow.feeds)
    except KeyboardInterrupt:
        print(np.array_equal(session.run(None, feeds)[0], expected))"""
    assert in_new_process(script) == "True"


@pytest.fixture
def alarm():
    """Give a function that sends a signal, whose handler raises TimeoutError."""

    def handler(number, frame):
        raise TimeoutError("too slow")

    previous = signal.signal(signal.SIGUSR1, handler)
    yield lambda *_, **__: signal.raise_signal(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, previous) is handler


@pytest.mark.parametrize(
    "place",
    [
        "convolt.codegen.cache._path",
        "convolt.system.make_private",
        "onnx.load_model_from_string",
        "onnx.shape_inference.infer_node_outputs",
    ],
)
def test_a_signal_handlers_exception_is_not_taken_for_a_failure(alarm, place, monkeypatch):
    g = Graph()
    y = g.op("LeakyRelu", g.input(3), alpha=sum(place.encode()) + 0.321)
    model = g.model(y).SerializeToString()
    with monkeypatch.context() as patch:
        patch.setattr(place, alarm)
        with pytest.raises(TimeoutError, match="too slow"):
            convolt.InferenceSession(model)
    g.check(y)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_handlers_exception_survives_a_finalizer(alarm, monkeypatch):
    load, doomed = jit._load, type("Doomed", (), {"__del__": alarm})
    monkeypatch.setattr(jit, "_load", lambda code: (doomed(), load(code))[1])
    g = Graph()
    session = g.session(g.op("LeakyRelu", g.input(3, dynamic=[0]), alpha=0.4321))
    with pytest.raises(TimeoutError, match="too slow"):
        session.run(None, g.feeds)


def test_compiling_leaves_the_systems_handlers_alone():
    script = """
    import faulthandler
    faulthandler.register(signal.SIGINT, sys.stdout)  # behind Python's back
    g.session(y)
    signal.raise_signal(signal.SIGINT)"""
    assert "most recent call first" in in_new_process(script)


def test_idle_workers_sleep():
    script = """
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(1)
    print(time.process_time() - before)"""
    assert float(in_new_process(script)) < 0.01


def test_the_default_thread_count_follows_affinity():
    script = """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(g.session(y).threads)"""
    assert in_new_process(script) == "1"


def test_denormals_are_flushed_inside_only():
    tiny = floats(1e-40)
    session = convolt.InferenceSession(parsed("g (float[1] x) => (float[1] y) { y = Add(x, x) }"))
    assert session.run(None, {"x": tiny})[0].tobytes() == bytes(4)
    assert (tiny + tiny).tobytes() != bytes(4)


def test_a_pickle_outlives_the_file(tmp_path):
    g = Graph()
    x = g.regroup(
        g.conv(g.input(1, 3, 8, 8), 6, 3, 1, 1), (1, 2, 3, 8, 8), (0, 2, 1, 3, 4), (1, 6, 8, 8)
    )
    for outputs in ([x], [g.op("Mul", x, g.feed(floats(2), name=g.const(floats(3))))]):
        path = tmp_path / "model.onnx"
        path.write_bytes(g.model(*outputs).SerializeToString())
        session = convolt.InferenceSession(path, threads=3)
        path.unlink()
        twin = pickle.loads(pickle.dumps(session))
        assert (twin.threads, twin.get_inputs(), twin.get_outputs()) == (
            3,
            session.get_inputs(),
            session.get_outputs(),
        )
        np.testing.assert_array_equal(twin.run(None, g.feeds), session.run(None, g.feeds))


def test_a_pickle_is_not_rewritten_again(monkeypatch):
    g = Graph()
    x = g.conv(g.input(1, 8, 9, 9), 40, 8, 3, 3)
    turned = g.op("Transpose", g.random(1, 7, 7, 40), perm=(0, 3, 1, 2))  # folds into a view
    y = g.op("GlobalAveragePool", g.op("Mul", g.op("Mul", x, g.op("Sigmoid", x)), turned))
    session = g.session(
        y,
        g.op("Floor", y),
        g.op("Identity", g.random(0, 2)),
        g.op("Identity", np.array(["a"], object)),
    )

    def described(session):
        graph = session._engine.model.graph
        arrays = [value.const_value.numpy() for value in graph.initializers.values()]
        nodes = [(node.domain, node.op_type, dict(node.outputs[0].meta)) for node in graph]
        results = [result.tolist() for result in session.run(None, g.feeds)]
        return nodes, [x.strides for x in arrays if x.size > 1], session.decisions, results

    monkeypatch.setattr(sys.modules["convolt.graph.rewrite"]._Editor, "replace", None)
    twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(session))))
    assert described(twin) == described(session)


def test_dropping_a_model_frees_it_without_the_garbage_collector():
    g, y = dynamic_network()
    session = g.session(y)
    for side in (8, 10, 12, 14):  # the last is replayed
        session.run(None, {"x0": g.random(1, 3, side, side)})
    stage = session._engine._runner.stages[0]
    plan = list(stage.planner.plans.values())[-1]
    constants = [buffer for _, buffer in plan.plan.blueprint.constants]
    arrays = [buffer.array for buffer in constants if buffer.name]
    arrays += [weight.buffer.array for weight in stage._lowering.script.weights.values()]
    arrays.append(session._engine._idle_workspaces[0].words.obj)
    watched = [weakref.ref(array) for array in arrays if array is not None]
    gc.disable()
    try:
        del session, stage, plan, constants, arrays
        assert len(watched) > 8
        assert not any(alive() is not None for alive in watched)
    finally:
        gc.enable()


COUNT_COMPILES = """
import convolt.codegen.cache as cache
print(cache._writes, expected.sum())"""


def test_a_second_process_compiles_nothing_and_damage_costs_a_recompile(tmp_path):
    folder = tmp_path / "code"
    compiled, answer = in_new_process(COUNT_COMPILES, CONVOLT_CACHE=str(folder)).split()
    entries = sorted(folder.iterdir())
    assert len(entries) == int(compiled) > 4
    assert {path.stat().st_mode & 0o777 for path in (folder, *entries)} == {0o700, 0o600}
    assert in_new_process(COUNT_COMPILES, CONVOLT_CACHE=str(folder)) == f"0 {answer}"

    entries[0].write_bytes(b"")
    entries[1].write_bytes(entries[1].read_bytes()[:-1] + b"?")
    entries[2].write_bytes(entries[3].read_bytes())
    entries[3].chmod(0o666)
    assert in_new_process(COUNT_COMPILES, CONVOLT_CACHE=str(folder)) == f"4 {answer}"
    assert (
        in_new_process(COUNT_COMPILES, CONVOLT_CACHE=str(entries[0] / "unwritable"))
        == f"{compiled} {answer}"
    )


def test_processes_may_race_for_the_cache(tmp_path):
    with ThreadPoolExecutor(2) as racers:
        results = racers.map(
            lambda _: in_new_process("print(expected.sum())", CONVOLT_CACHE=str(tmp_path)), range(2)
        )
    assert len(set(results)) == 1


def test_the_cache_is_bounded_and_survives_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 1)
    for number in range(9):
        cache.write(str(number), bytes(1000))
        time.sleep(0.02)
    assert [cache.read(str(number)) is not None for number in range(9)] == [False] * 6 + [True] * 3

    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(system, "make_private", fail)
    cache.write("more", b"code")
    assert len(list(tmp_path.iterdir())) == 3

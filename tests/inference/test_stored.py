"""Models that are stored in the cache, by CONVOLT_STORE or by `convolt warm`."""

import contextlib
import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import convolt
from convolt import system
from convolt.accuracy import compare
from convolt.bench.model_engines import open_onnxruntime
from convolt.cli.app import main
from convolt.codegen import cache
from convolt.inference import archive
from convolt.inference.stored import StoredModel
from convolt.runtime import Executable
from tests.support.graphs import Graph

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="a mapped file is locked there")


@pytest.fixture(autouse=True)
def _storing(monkeypatch):
    monkeypatch.setenv("CONVOLT_STORE", "1")
    yield
    if sys.platform == "win32":
        gc.collect()  # a caught exception keeps its test's sessions, which lock their entries
    cache.clear(archive.SUFFIX)


def network(seed=0):
    g = Graph(seed=seed)
    x = g.conv(g.input(1, 32, 24, 24, dynamic=[3]), 32, 32, 3, 3, pads=[1] * 4)
    return g.model(g.op("Relu", x), g.conv(x, 8, 32, 1, 1)), g.feeds


@pytest.fixture
def feeds():
    return network()[1]


@pytest.fixture
def path(tmp_path, feeds):
    """That of a model which has been stored."""
    onnx.save(network()[0], path := tmp_path / "model.onnx")
    convolt.InferenceSession(path).run(None, feeds)
    return path


def entry():
    (found,) = cache.entries(archive.SUFFIX)
    return found


def writable_entry():
    entry().chmod(0o600)
    return entry()


def is_stored(session):
    return isinstance(session._compiled, StoredModel)


def check(session, feeds, seed=0):
    expected = open_onnxruntime(network(seed)[0].SerializeToString(), feeds, 1)(feeds)
    for result, reference in zip(session.run(None, feeds), expected, strict=True):
        assert compare(result, reference).problem is None


def test_a_new_process_gives_the_same_bits_without_onnx_or_the_planner(path, feeds, tmp_path):
    np.save(tmp_path / "x.npy", feeds["x0"])
    script = """import sys, numpy, convolt
session = convolt.InferenceSession("model.onnx")
numpy.save("y.npy", session.run(None, {session.get_inputs()[0].name: numpy.load("x.npy")})[1])
print(sorted({"onnx", "ml_dtypes", "convolt.plan", "convolt.kernels"} & sys.modules.keys()))"""
    environment = os.environ | {"CONVOLT_STORE": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.strip() == b"[]"
    cache.clear(archive.SUFFIX)
    expected = convolt.InferenceSession(path).run(None, feeds)[1]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


def test_no_weights_are_written_unasked(monkeypatch, feeds):
    monkeypatch.delenv("CONVOLT_STORE")
    convolt.InferenceSession(network()[0].SerializeToString()).run(None, feeds)
    assert not cache.entries(archive.SUFFIX)
    monkeypatch.setenv("CONVOLT_STORE", "yes")
    with pytest.raises(convolt.InputError, match="CONVOLT_STORE must be 0 or 1"):
        convolt.InferenceSession(network()[0].SerializeToString())


@on_posix
def test_all_else_works_after_model_and_entry_are_removed(path, feeds):
    session = convolt.InferenceSession(path)
    path.unlink()
    entry().unlink()
    check(session, feeds)
    assert session._compiled._whole is None
    spoilt = feeds["x0"].copy()
    spoilt[0, 0, 9, 9] = np.nan
    assert np.isnan(session.run(None, {"x0": spoilt})[1]).sum() == 8 * 3 * 3
    check(session, {"x0": feeds["x0"][..., :17]})
    check(pickle.loads(pickle.dumps(session)), feeds)
    assert len(session.trace(feeds).steps) >= 2
    with pytest.raises(convolt.InputError, match="differs on axis 1"):
        session.run(None, {"x0": feeds["x0"][:, :3]})


def test_the_key_covers_contents_and_options(path, feeds):
    assert is_stored(convolt.InferenceSession(path.read_bytes()))
    fixed, given = convolt.SessionOptions(), convolt.SessionOptions()
    fixed.add_free_dimension_override_by_name("x0_3", 24)
    given.add_initializer("c1", convolt.OrtValue.ortvalue_from_numpy(np.ones(32, np.float32)))
    others = [{"sess_options": fixed}, {"sess_options": given}, {"threads": 997}]
    for keywords in (*others, {"disabled_optimizers": ["winograd"]}, {"precision": "fast"}):
        assert not is_stored(convolt.InferenceSession(path, **keywords))
    before = path.stat()
    onnx.save(network(seed=1)[0], path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    check(convolt.InferenceSession(path), feeds, seed=1)


def test_changed_external_data_is_noticed(tmp_path, feeds):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    for seed in range(2):
        data.unlink(missing_ok=True)
        onnx.save(
            network(seed)[0], path, save_as_external_data=True, location="weights", size_threshold=0
        )
        for is_second in (False, True):
            check(session := convolt.InferenceSession(path), feeds, seed)
            assert is_stored(session) == is_second
    data.unlink()
    with pytest.raises(convolt.ModelError, match="external data"):
        convolt.InferenceSession(path)


@pytest.mark.parametrize("position", [0, 50_000, -5_000, -32, -24, -16, -8])
def test_damage_costs_a_load(path, feeds, position):
    data = bytearray(entry().read_bytes())
    data[position] ^= 0x41
    writable_entry().write_bytes(data)
    check(session := convolt.InferenceSession(path), feeds)
    check(session, {"x0": feeds["x0"][..., :17]})


@on_posix
@pytest.mark.parametrize("size", [0, 20_000])
def test_truncation_before_or_between_runs(path, feeds, size):
    by_path, by_bytes = convolt.InferenceSession(path), convolt.InferenceSession(path.read_bytes())
    os.truncate(writable_entry(), size)
    assert not is_stored(convolt.InferenceSession(path))
    check(by_path, feeds)
    with pytest.raises(convolt.ModelError, match="is damaged"):
        by_bytes.run(None, feeds)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can make a writer wait")
@pytest.mark.parametrize(
    "damage", ["os.truncate(entry, 0)", "open(entry, 'r+b').write(bytes(99999))"]
)
def test_a_writer_waits_for_the_run_that_has_begun(path, feeds, tmp_path, damage):
    """In a process of its own, since a failure is SIGBUS."""
    np.save(tmp_path / "x.npy", feeds["x0"])
    script = f"""import os, sys, threading, numpy, convolt
from convolt.runtime import Executable
entry, feeds = sys.argv[1], {{"x0": numpy.load("x.npy")}}
session = convolt.InferenceSession("model.onnx")
expected, run = session.run(None, feeds)[1], Executable.run
writer = threading.Thread(target=lambda: {damage})
def run_beside_writer(*arguments):
    Executable.run = run
    writer.start()
    writer.join(0.2)
    print(writer.is_alive())
    return run(*arguments)
Executable.run = run_beside_writer
for _ in range(2):
    print(numpy.array_equal(session.run(None, feeds)[1], expected), not session._compiled._whole)
    writer.join()"""
    command = [sys.executable, "-c", script, writable_entry()]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=40)
    assert printed.split() == ["True", "True", "True", "True", "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of a writer")
def test_an_entry_that_is_open_for_writing_is_left_alone_meanwhile(path, feeds, monkeypatch):
    session = convolt.InferenceSession(path.read_bytes())
    with writable_entry().open("r+b"):
        check(session, feeds)
    assert session._compiled._whole is not None
    monkeypatch.setattr(session._compiled, "whole", None)
    check(session, feeds)


def test_where_writers_cannot_wait_a_spoilt_run_is_repeated(path, feeds, monkeypatch):
    monkeypatch.setattr(system, "delaying_writers", lambda _: contextlib.nullcontext(False))
    os.utime(entry(), (0, 0))
    session, run = convolt.InferenceSession(path.read_bytes()), Executable.run

    def run_on_zeros(*arguments):
        monkeypatch.setattr(Executable, "run", run)
        with writable_entry().open("r+b") as file:
            file.write(bytes(99999))
        return run(*arguments)

    monkeypatch.setattr(Executable, "run", run_on_zeros)
    check(session, feeds)
    assert session._compiled._whole is not None


@on_posix
def test_an_entry_is_private_and_one_that_others_can_write_is_ignored(path):
    assert entry().stat().st_mode & 0o777 == 0o400
    entry().chmod(0o660)
    assert not is_stored(convolt.InferenceSession(path))


def test_the_store_is_bounded(path, feeds, monkeypatch):
    first = entry()
    abandoned, unfinished = (first.with_name(f".{digit * 32}.part") for digit in "ab")
    for file in (abandoned, unfinished):
        file.touch()
    for file in (first, abandoned):
        os.utime(file, (0, 0))
    monkeypatch.setattr(archive, "MOST_BYTES", first.stat().st_size * 3 // 2)
    check(convolt.InferenceSession(network(1)[0].SerializeToString()), feeds, 1)
    assert (second := entry()) != first
    assert (abandoned.exists(), unfinished.exists()) == (False, True)
    unfinished.unlink()
    monkeypatch.setattr(archive, "MOST_BYTES", 1000)
    check(convolt.InferenceSession(path), feeds)
    assert entry() == second


def test_warm_adds_sizes(path, feeds):
    with pytest.raises(SystemExit, match="0"):
        main(["warm", str(path), "--shape", "1,32,24,17"])
    session = convolt.InferenceSession(path)
    for width in (24, 17):
        check(session, {"x0": feeds["x0"][..., :width]})
    assert session._compiled._whole is None


def test_warm_compiles_for_sizes_that_it_was_not_given(tmp_path):
    g = Graph()
    x = g.conv(g.input(1, 3, 32, 32, dynamic=[0, 2, 3]), 32, 3, 3, 3, strides=[2, 2])
    x = g.conv(x, 32, 1, 3, 3, group=32, pads=[1] * 4)
    x = g.op("GlobalAveragePool", g.op("LeakyRelu", x, alpha=0.8765))
    model = g.model(g.op("LeakyRelu", g.conv(x, 32, 32, 1, 1), alpha=0.8765))
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["warm", str(path), "--shape", "1,3,32,32"])
    compiled, session = len(cache.entries()), convolt.InferenceSession(path)
    for shape in [(1, 3, 43, 43), (4, 3, 50, 70), (1, 3, 90, 41)]:
        feeds = {"x0": g.random(*shape)}
        (expected,) = open_onnxruntime(path, feeds, 1)(feeds)
        assert compare(session.run(None, feeds)[0], expected).problem is None
    assert is_stored(session)
    assert len(cache.entries()) == compiled


def test_warm_accepts_a_model_that_takes_no_other_size(tmp_path):
    g = Graph()
    onnx.save(
        g.model(g.op("MatMul", g.input(2, 3, dynamic=[1]), g.const(g.random(3, 4)))),
        path := tmp_path / "m.onnx",
    )
    with pytest.raises(SystemExit, match="0"):
        main(["warm", str(path), "--shape", "2,3"])
    assert is_stored(convolt.InferenceSession(path))


def test_a_model_with_a_host_node_is_not_stored():
    g = Graph()
    model = g.model(g.op("Det", g.op("Relu", g.input(2, 2)))).SerializeToString()
    (result,) = convolt.InferenceSession(model).run(None, {"x0": np.eye(2, dtype=np.float32) * 3})
    assert result == pytest.approx(9)
    assert not cache.entries(archive.SUFFIX)

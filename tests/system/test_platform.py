"""What differs between systems and CPUs, in few kernels: `.ci/platforms` emulates this file."""

import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import convolt
from convolt import system
from convolt.accuracy import compare
from convolt.codegen import FLOAT32, Builder, cache, compile_function, current_target
from convolt.files import writing
from convolt.runtime.results import new_result
from convolt.testing import floats, on_onnxruntime
from tests.support import oracles
from tests.support.graphs import Graph, parsed

MODELS = [Path(path) for path in os.environ.get("CONVOLT_TEST_MODELS", "").splitlines()]


def on_one_and_two_threads(model, feeds):
    """Return the session of two threads, and the outputs, which must have the same bits."""
    sessions = [convolt.InferenceSession(model, threads=threads) for threads in (1, 2)]
    alone, shared = (session.run(None, feeds) for session in sessions)
    assert [x.tobytes() for x in alone] == [x.tobytes() for x in shared]
    return sessions[1], shared


def test_a_network_is_right_on_any_threads():
    g = Graph()
    y = g.input(1, 3, 40, 40)
    expected = np.moveaxis(g.feeds[y], 1, -1)
    for filters, groups in [((18, 3, 3, 3), 1), ((18, 1, 3, 3), 18), ((7, 18, 1, 1), 1)]:
        weights, pads = g.random(*filters), [filters[-1] // 2] * 4
        y = g.op("Relu", g.op("Conv", y, weights, pads=pads, group=groups))
        expected = oracles.conv(expected, weights, (1, 1), (1, 1), pads, groups).clip(0)
    session, (actual,) = on_one_and_two_threads(g.model(y).SerializeToString(), g.feeds)
    assert compare(actual, np.moveaxis(expected, -1, 1).astype(np.float32)).problem is None
    assert sum(step.seconds for step in session.trace(g.feeds).steps) > 0


def test_a_product_of_bytes_is_exact(rng):
    g, weights = Graph(), rng.integers(-128, 128, (32, 20), np.int8)
    x = rng.integers(0, 256, (9, 32), np.uint8)
    y = g.op("MatMulInteger", g.feed(x), weights)
    (actual,) = g.session(y).run(None, g.feeds)
    np.testing.assert_array_equal(actual, x.astype(np.int32) @ weights.astype(np.int32))


def test_casts_halves_denormals_and_the_maths_library():
    model = parsed("""g (float[5] x) => (int32[5] whole, float16[5] half, float[5] y) {
        whole = Cast<to=6>(x)
        half = Cast<to=10>(x)
        doubled = Add(x, x)
        y = Atan(doubled)
    }""")
    x = floats(3e9, np.nan, -2.7, 0.1, 1e-40)
    whole, half, y = convolt.InferenceSession(model).run(None, {"x": x})
    assert whole.tolist() == [-(2**31), -(2**31), -2, 0, 0]
    np.testing.assert_array_equal(half, [np.inf, np.nan, -2.69921875, 0.0999755859375, 0])
    np.testing.assert_allclose(y, [np.pi / 2, np.nan, *np.arctan([-5.4, 0.2]), 0], rtol=1e-6)
    assert x[-1] + x[-1] != 0


def test_a_stack_frame_of_many_pages_links():
    """On Windows, such a function calls one of the system's to touch each page."""

    def build():
        k = Builder(current_target(), FLOAT32, parameters=1)
        k.finish(k.local(2**14).address())
        return k

    assert compile_function("a large frame", current_target(), build)


def test_ctrl_c_stops_a_run():
    g = Graph()
    endless = g.op("AveragePool", g.input(1, 16, 4, 4), kernel_shape=(1000, 1000), pads=(999,) * 4)
    session = g.session(endless, threads=2)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
    try:
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(None, g.feeds)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_the_cache_ignores_what_others_may_write(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path / "ein Ordner für Code"))
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    (entry,) = cache.entries()
    if sys.platform == "win32":
        system.access_lists.grant(str(entry), "S-1-1-0")  # everybody
    else:
        entry.chmod(0o666)
    assert entry.read_bytes().endswith(b"code")
    assert cache.read("key") is None


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "résultat 1.bin"
    for contents in (b"first", b"second\r\n\n"):
        with writing(path) as file:
            file.write(contents)
    with pytest.raises(OSError, match="full"), writing(path):
        raise OSError(28, "full")
    assert [found.read_bytes() for found in tmp_path.iterdir()] == [b"second\r\n\n"]


def test_a_large_results_memory_is_used_again():
    address = new_result((2**23 + 5,), FLOAT32).ctypes.data
    again = new_result((2**23 + 5,), FLOAT32)
    again[::1024] = 1
    assert (again.ctypes.data, again[::1024].sum()) == (address, 2**13 + 1)


def test_the_systems_sizes_are_plausible():
    assert 2**28 <= system.physical_memory() <= 2**46
    assert 2**16 <= current_target().l2_bytes <= 2**26


@pytest.mark.parametrize("path", MODELS, ids=[path.stem for path in MODELS])
def test_a_real_model(path, rng):
    """Name the files in CONVOLT_TEST_MODELS, one on a line. Their inputs must be fixed floats."""
    ports = convolt.InferenceSession(path).get_inputs()
    feeds = {port.name: rng.standard_normal(port.shape, np.float32) for port in ports}
    _, outputs = on_one_and_two_threads(path, feeds)
    for actual, expected in zip(outputs, on_onnxruntime().run(path, feeds), strict=True):
        assert compare(actual, expected).problem is None

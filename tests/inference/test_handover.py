"""Sessions that go to the installed ONNX Runtime. Only these tests allow that."""

import queue
import threading

import numpy as np
import onnxruntime
import pytest

import convolt
from convolt.inference import installed
from convolt.inference.compiled import CompiledModel
from tests.support.graphs import parsed

REAL = onnxruntime.InferenceSession
PLAIN = parsed("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }")
FOREIGN = parsed(
    """g (float[N, 2] x) => (float[N, 2] y) <float[1] w = {1}> {
        a = com.microsoft.Inverse(x)  y = Mul(a, w) }""",
    '"": 17, "com.microsoft": 1',
)
X = np.diag(np.float32([2, 4]))
INVERSE = np.diag([0.5, 0.25])
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"

pytestmark = pytest.mark.filterwarnings("error::convolt.FallbackWarning")


def handed_over(*arguments, reason="Inverse", make=convolt.InferenceSession):
    with pytest.warns(convolt.FallbackWarning, match=reason) as warnings:
        session = make(*arguments)
    assert [warning.filename for warning in warnings] == [__file__]
    return session


def test_nothing_is_handed_over_unless_allowed(replace):
    for prepare in (lambda: None, lambda: (replace(), replace(fallback=False))):
        prepare()
        with pytest.raises(convolt.ModelError, match="Inverse"):
            convolt.InferenceSession(FOREIGN)


def test_a_model_that_convolt_serves_stays(replace):
    replace()
    session = onnxruntime.InferenceSession(PLAIN, providers=onnxruntime.get_available_providers())
    assert (type(session), session.fallback_reason) == (convolt.InferenceSession, None)


def test_a_custom_operator_goes_with_its_options(replace):
    class Subclass(convolt.InferenceSession):
        pass

    replace()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_free_dimension_override_by_name("N", 2)
    options.add_initializer("w", onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([3])))
    session = handed_over(FOREIGN, options, make=Subclass)
    options.initializers.clear()
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 3 * INVERSE)
    theirs = session._peer.get_session_options()
    assert (theirs.intra_op_num_threads, int(theirs.graph_optimization_level)) == (1, 1)
    assert (session.get_inputs()[0].shape, session.get_tuning_results()) == ([2, 2], [])


def test_every_way_to_run(replace):
    replace()
    session, value = handed_over(FOREIGN), onnxruntime.OrtValue.ortvalue_from_numpy(X)
    binding, buffer, calls = onnxruntime.IOBinding(session), np.zeros_like(X), queue.SimpleQueue()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(buffer))
    session.run_with_iobinding(binding, onnxruntime.RunOptions())
    session.run_async(["y"], {"x": value}, lambda results, *_: calls.put(results[0]), None)
    (result,) = session.run_with_ort_values(None, {"x": value})
    assert isinstance(result, onnxruntime.OrtValue)
    results = [buffer, *binding.copy_outputs_to_cpu(), calls.get(timeout=30), result.numpy()]
    np.testing.assert_array_equal(results, [INVERSE] * 4)


def test_terminate_reaches_it(replace):
    replace()
    endless = parsed(
        """g (float[2, 2] x, int64 n) => (float[2, 2] y) <bool yes = {1}> { y = Loop<body = b (
            int64 i, bool c, float[2, 2] a) => (bool d, float[2, 2] z) {
            d = Identity(c)  z = com.microsoft.Inverse(a) }>(n, yes, x) }""",
        '"": 17, "com.microsoft": 1',
    )
    session, options = handed_over(endless), onnxruntime.RunOptions(log_severity_level=4)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate"):
        session.run(None, {"x": X, "n": np.array(10**7)}, options)


def test_its_optimised_files_are_written_and_read(replace, tmp_path):
    replace()
    options = onnxruntime.SessionOptions(log_severity_level=3)
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    handed_over(PLAIN, options, reason="optimised file")
    session = handed_over(tmp_path / "model.ort", reason="model.ort")
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], -X)


@pytest.mark.parametrize(
    ("providers", "starts", "goes"),
    [([CUDA, CPU], True, True), ([(CUDA, {})], False, False), ([CPU, CUDA], True, False)],
)
@pytest.mark.filterwarnings("ignore:convolt runs on the CPU")
def test_a_gpu_provider_only_if_it_would_run(replace, monkeypatch, providers, starts, goes):
    class GpuBuild(REAL):
        def __init__(self, source, *_, **__):
            super().__init__(source)

        def get_providers(self):
            return [CUDA, CPU] if starts else [CPU]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    replace()
    installed.original.InferenceSession = GpuBuild
    assert onnxruntime.get_available_providers() == [CUDA, CPU]
    later = convolt.InferenceSession(PLAIN)
    if goes:
        session = handed_over(PLAIN, None, providers, reason=CUDA)
        handed_over(providers, reason=CUDA, make=later.set_providers)
    else:
        session = convolt.InferenceSession(PLAIN, None, providers)
        later.set_providers(providers)
    assert session._providers == later.get_providers() == ([CUDA, CPU] if goes else [CPU])
    replace(fallback=False)
    assert onnxruntime.get_available_providers() == [CPU]


def test_a_refusal_in_the_first_run(replace, monkeypatch):
    def refuse(*_):
        raise convolt.ModelError("not for these sizes")

    replace()
    monkeypatch.setattr(CompiledModel, "run", refuse)
    session, y = convolt.InferenceSession(PLAIN), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    with pytest.warns(convolt.FallbackWarning, match="not for these sizes"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal([y, *binding.copy_outputs_to_cpu()], [-X, -X])
    y[:] = 0
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, -X)


def test_what_neither_can_load_is_convolts_error(replace):
    replace()
    with pytest.raises(convolt.ModelError, match="Frob") as raised:
        convolt.InferenceSession(parsed("g (float[1] x) => (float[1] y) { y = Frob(x) }"))
    assert "ONNX Runtime fails too" in raised.value.__notes__[0]


def test_a_memory_limit_that_was_set_is_not_evaded(replace, monkeypatch):
    replace()
    monkeypatch.setenv("CONVOLT_MAX_MEMORY", "1000000")
    with pytest.raises(convolt.LimitError):
        convolt.InferenceSession(PLAIN).run(None, {"x": np.zeros((10**6, 2), np.float32)})

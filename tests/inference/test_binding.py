"""OrtValue and IOBinding, beside ONNX Runtime's where it has the same behaviour."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import convolt
from tests.support.graphs import parsed

MODEL = parsed("g (float[N, 2] x) => (float[N, 2] y, float[N, 2] z) { y = Neg(x)  z = Add(x, x) }")
X = np.arange(6, dtype=np.float32).reshape(3, 2)

both = pytest.mark.parametrize("ort", [convolt, onnxruntime], ids=lambda module: module.__name__)


@both
def test_io_binding(ort):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_output("z")
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    binding.copy_outputs_to_cpu()[0][:] = 0
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [2 * X, -X])
    assert [value.shape() for value in binding.get_outputs()] == [[3, 2]] * 2


@both
@pytest.mark.parametrize("kind", [np.float32, onnx.TensorProto.FLOAT])
def test_each_run_reads_and_writes_the_callers_memory(ort, kind):
    session, x, y = ort.InferenceSession(MODEL), X.copy(), np.full(7, np.nan, np.float32)
    binding, z = ort.IOBinding(session), ort.OrtValue.ortvalue_from_shape_and_type([3, 2], kind)
    binding.bind_input("x", "cpu", 0, kind, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, kind, x.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", z)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, [*-x.ravel(), np.nan])
        np.testing.assert_array_equal(z.numpy(), 2 * x)
    assert [value.data_ptr() for value in binding.get_outputs()] == [y.ctypes.data, z.data_ptr()]


def test_an_output_may_overwrite_its_input():
    session, state = convolt.InferenceSession(MODEL), convolt.OrtValue.ortvalue_from_numpy(X.copy())
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-X, 2 * X])


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (np.zeros((2, 2), np.float32), r"'z' holds float32 of shape \[2, 2\].*\[3, 2\]"),
        (np.zeros((3, 2)), "'z' holds float64"),
        (np.frombuffer(bytes(24), np.float32).reshape(3, 2), "'z' is read-only"),
    ],
)
def test_a_buffer_that_does_not_fit_leaves_all_untouched(buffer, message):
    session, y = convolt.InferenceSession(MODEL), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    for name, array in (("y", y), ("z", buffer)):
        binding.bind_ortvalue_output(name, convolt.OrtValue.ortvalue_from_numpy(array))
    with pytest.raises(convolt.InputError, match=message):
        session.run_with_iobinding(binding)
    assert not y.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, b: b.bind_cpu_input("q", X), "unknown input 'q'"),
        (lambda s, b: b.bind_output("x"), "unknown output 'x'"),
        (lambda s, b: b.bind_output("y", "cuda"), "not on 'cuda'"),
        (lambda s, b: b.bind_output("y", buffer_ptr=X.ctypes.data), "element_type and shape"),
        (lambda s, b: b.bind_input("x", "cpu", 0, np.float32, [3, 2], 0), "address"),
        (lambda s, b: b.bind_input("x", "cpu", 0, np.float32, ["N", 2], 8), "whole numbers"),
        (lambda s, b: b.bind_input("x", "cpu", 0, object, [1], 8), "element type"),
        (lambda s, b: b.bind_ortvalue_input("x", X), "must be an OrtValue, got ndarray"),
        (lambda s, b: s.run_with_iobinding(b), "no output is bound"),
        (lambda s, b: convolt.InferenceSession(MODEL).run_with_iobinding(b), "another session"),
        (lambda s, b: convolt.OrtValue.ortvalue_from_numpy(X, "cuda"), "on the CPU, got 'cuda'"),
        (lambda s, b: convolt.OrtValue.from_dlpack(X.T), "contiguous"),
    ],
)
def test_bad_binding(call, message):
    session = convolt.InferenceSession(MODEL)
    with pytest.raises(convolt.InputError, match=message):
        call(session, session.io_binding())


def test_values_describe_themselves_as_onnxruntimes_do():
    methods = """data_ptr data_type device_name element_type has_value is_sparse_tensor is_tensor
        is_tensor_sequence shape tensor_size_in_bytes""".split()  # noqa: SIM905
    for array in (X, X.astype(np.float64), X > 1, np.array(3)):
        values = [ort.OrtValue.ortvalue_from_numpy(array) for ort in (convolt, onnxruntime)]
        ours, theirs = ([getattr(value, name)() for name in methods] for value in values)
        assert ours == theirs


@both
def test_values_share_memory(ort):
    x = X.copy()
    value = ort.OrtValue.from_dlpack(x)
    value.update_inplace(X + 1)
    np.testing.assert_array_equal([x, np.asarray(value), np.from_dlpack(value)], [X + 1] * 3)
    session = ort.InferenceSession(MODEL)
    np.testing.assert_array_equal(session.run(["y"], {"x": value})[0], -x)
    np.testing.assert_array_equal(session.run_with_ort_values(["y"], {"x": value})[0].numpy(), -x)


def test_bits_as_another_type():
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    value = convolt.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.data_type(), value.numpy().tolist()) == ("tensor(bfloat16)", X.tolist())

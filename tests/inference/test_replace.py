"""`replace_onnxruntime`, with the real package and without it."""

import pickle
import subprocess
import sys

import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import convolt
from convolt.testing import floats
from tests.support.graphs import parsed

MODEL = parsed("g (float[N] x) => (float[N] y) <float[2] w = {2, 3}> { y = Mul(x, w) }")

LEFT_OUT = {
    "onnxruntime": {
        "devices and their providers": """OrtDeviceMemoryType OrtDeviceVendorId OrtEpAssignedNode
            OrtEpAssignedSubgraph OrtEpDevice OrtExecutionProviderDevicePolicy OrtHardwareDevice
            OrtHardwareDeviceType OrtSyncStream copy_tensors get_ep_devices has_collective_ops
            register_execution_provider_library unregister_execution_provider_library""",
        "allocators and thread pools": """OrtAllocatorType OrtArenaCfg OrtMemType OrtMemoryInfo
            OrtMemoryInfoDeviceType create_and_register_allocator create_and_register_allocator_v2
            set_global_thread_pool_sizes""",
        "its own file formats": """AdapterFormat LoraAdapter ModelCompiler ModelPackage
            ModelPackageComponentContext ModelPackageContext ModelPackageOptions
            ModelPackageWriteMode OrtCompileApiFlags OrtEpContextData OrtEpContextDataBuffer
            OrtExternalInitializerInfo""",
        "sparse tensors": "OrtSparseFormat SparseTensor",
        "its log and its insides": "SessionIOBinding print_debug_info set_default_logger_callback",
    },
    "InferenceSession": {
        "devices and their providers": """create_ortvalue_from_shape_and_type get_input_epdevices
            get_input_memory_infos get_output_memory_infos get_provider_graph_assignment_info
            get_tuning_results release_captured_graph set_ep_dynamic_options set_tuning_results""",
        "for training": "run_with_ortvaluevector",
    },
    "SessionOptions": {
        "its own file formats": "clear_ep_context_data_read_func set_ep_context_data_read_func",
        "Ctrl-C and signals stop a load": "set_load_cancellation_flag",
    },
    "RunOptions": {"its own file formats": "add_active_adapter"},
    "IOBinding": {"for training": "get_outputs_as_ortvaluevector"},
    "OrtValue": {"sparse tensors": "as_sparse_tensor ort_value_from_sparse_tensor"},
    "OrtDevice": {},
    "NodeArg": {},
    "ModelMetadata": {},
    "GraphOptimizationLevel": {},
    "ExecutionMode": {},
    "ExecutionOrder": {},
}


@pytest.mark.parametrize("owner", LEFT_OUT)
def test_the_surface_is_onnxruntimes_but_for_what_is_listed(owner):
    if owner == "onnxruntime":
        ours, theirs = convolt, [n for n, x in vars(onnxruntime).items() if callable(x)]
    else:
        ours, theirs = getattr(convolt, owner), dir(getattr(onnxruntime, owner))
    offered = {*dir(ours), *getattr(ours, "__dataclass_fields__", ()), "name", "value"}
    missing = {name for name in theirs if not name.startswith("_")} - offered
    assert missing == set(" ".join(LEFT_OUT[owner].values()).split())


def test_private_names_that_libraries_read(replace, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(MODEL)
    names = ("_model_path", "_model_bytes", "_providers", "_provider_options")
    wanted = [[getattr(onnxruntime.InferenceSession(m), n) for n in names] for m in (path, MODEL)]
    replace(fallback=False)
    assert [
        [getattr(convolt.InferenceSession(m), n) for n in names] for m in (path, MODEL)
    ] == wanted


def test_its_telemetry_can_still_be_turned_off(replace):
    switch = onnxruntime.disable_telemetry_events
    replace(fallback=False)
    assert onnxruntime.disable_telemetry_events is switch


def test_a_misspelt_keyword_does_not_stop_an_application(replace):
    replace(fallback=False)
    with pytest.warns(UserWarning, match="'provider'"):
        onnxruntime.InferenceSession(MODEL, provider=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ort: ort.InferenceSession("absent.onnx"),
        lambda ort: ort.InferenceSession(b"not a model at all"),
        lambda ort: ort.InferenceSession(parsed("g (float[1] x) => (float[1] y) { y = Frob(x) }")),
        lambda ort: ort.InferenceSession(MODEL).run(None, {"x": floats(1).astype(float)}),
        lambda ort: ort.InferenceSession(MODEL).run(None, {"x": floats(1, 2, 3)}),
        lambda ort: ort.InferenceSession(MODEL).run(["q"], {"x": floats(1)}),
    ],
)
def test_the_class_that_it_raises_catches_our_error(mistake):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        mistake(onnxruntime)
    with pytest.raises(theirs.type) as ours:
        mistake(convolt)
    assert isinstance(ours.value, convolt.ConvoltError)
    assert isinstance(ours.value, errors.NoSuchFile) == (theirs.type is errors.NoSuchFile)
    assert type(pickle.loads(pickle.dumps(ours.value))) is ours.type


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


_ABSENT = """
from importlib.machinery import PathFinder
find = PathFinder.find_distributions
PathFinder.find_distributions = lambda *a: (d for d in find(*a) if d.name != "onnxruntime")
sys.modules["onnxruntime"] = None
"""


@pytest.mark.parametrize("before", ["", _ABSENT], ids=["installed", "absent"])
def test_what_libraries_import(before):
    run(f"""import sys, convolt, importlib.metadata, importlib.util
{before}
convolt.replace_onnxruntime(fallback=False)
convolt.replace_onnxruntime(fallback=False)
import onnxruntime
from onnxruntime import GraphOptimizationLevel, IOBinding, OrtValue, SessionOptions, preload_dlls
from onnxruntime.capi import _pybind_state, build_and_package_info
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf

assert onnxruntime.InferenceSession is InferenceSession is convolt.InferenceSession
assert importlib.util.find_spec("onnxruntime") and onnxruntime.__file__
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert build_and_package_info.package_name == "onnxruntime"
_pybind_state.set_default_logger_severity(3)
assert not convolt.inference.environment.shows_warnings(-1)
try:
    InferenceSession(b"not a model at all")
except InvalidProtobuf:
    sys.exit(0)
sys.exit(1)""")


def test_its_tools_work(tmp_path):
    (tmp_path / "model.onnx").write_bytes(
        parsed("""g (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            v = Neg(w)  y = MatMul(x, v) }""")
    )
    run(
        """import os, sys, convolt, numpy as np
os.chdir(sys.argv[1])
convolt.replace_onnxruntime(fallback=False)
from onnxruntime import InferenceSession, quantization
from onnxruntime.transformers.optimizer import optimize_model

feeds = {"x": np.float32([[1, 2]])}
reader = type("Reader", (), {"get_next": lambda _, left=[None, feeds]: left.pop()})
quantization.quant_pre_process("model.onnx", "ready.onnx")
quantization.quantize_static("ready.onnx", "small.onnx", reader())
optimize_model("model.onnx", opt_level=1).save_model_to_file("fused.onnx")
for name in ("small.onnx", "fused.onnx"):
    (y,) = InferenceSession(name).run(None, feeds)
    np.testing.assert_allclose(y, [[-7, -10]], atol=0.1)""",
        tmp_path,
    )

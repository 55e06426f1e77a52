"""What the options do: weights, profiles, optimised files, seeds and runs in the background."""

import gc
import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import convolt
from convolt.host import random
from convolt.testing import floats
from tests.support.graphs import parsed

MODEL = parsed("""g (float[N] x) => (float[N] y) <float[2] w = {2, 3}> {
    v = Neg(w)  [scale] y = Mul(x, v) }""")
FEEDS = {"x": floats(1, 10)}

both = pytest.mark.parametrize("ort", [convolt, onnxruntime], ids=lambda module: module.__name__)


def with_external_weights():
    model = onnx.load_from_string(MODEL)
    (weights,) = model.graph.initializer
    weights.CopyFrom(onnx.numpy_helper.from_array(floats(2, 3), "w"))
    onnx.external_data_helper.set_external_data(weights, "weights.bin", 4, 8)
    weights.ClearField("raw_data")
    return model.SerializeToString()


def test_add_initializer():
    options = convolt.SessionOptions()
    for name in ("w", "of another model"):
        options.add_initializer(name, convolt.OrtValue.ortvalue_from_numpy(floats(5, 7)))
    assert convolt.InferenceSession(MODEL, options).run(None, FEEDS)[0].tolist() == [-5, -70]
    options.add_initializer("w", convolt.OrtValue.ortvalue_from_numpy(floats(5)))
    with pytest.raises(convolt.InputError, match=r"'w': expected float32 of shape \[2\], got"):
        convolt.InferenceSession(MODEL, options)


@both
def test_external_weights_from_memory(ort):
    by_name, by_file, data = ort.SessionOptions(), ort.SessionOptions(), floats(0, 5, 7).tobytes()
    value = ort.OrtValue.ortvalue_from_numpy(floats(5, 7))
    by_name.add_external_initializers(["w"], [value])
    by_file.add_external_initializers_from_files_in_memory(["weights.bin"], [data], [len(data)])
    for options in (by_name, by_file):
        session = ort.InferenceSession(with_external_weights(), options)
        assert session.run(None, FEEDS)[0].tolist() == [-5, -70]


@both
def test_a_size_by_its_denotation(ort):
    model, options = onnx.load_from_string(MODEL), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_denotation("data_batch", 2)
    assert ort.InferenceSession(model.SerializeToString(), options).get_inputs()[0].shape == [2]
    with pytest.raises(RuntimeError, match="absent"):
        options.get_session_config_entry("absent")


@both
def test_profile(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(MODEL, options)
    for _ in range(3):
        session.run(None, FEEDS)
    events = json.loads(Path(session.end_profiling()).read_text())
    runs = [event for event in events if event["name"] == "model_run"]
    nodes = [event for event in events if event["name"] == "scale_kernel_time"]
    assert [(node["cat"], node["args"]["op_name"]) for node in nodes] == [("Node", "Mul")] * 3
    for run, node in zip(runs, nodes, strict=True):
        assert run["ts"] <= node["ts"] <= run["ts"] + run["dur"]
    assert session.get_profiling_start_time_ns() > 0
    assert session.end_profiling() == ort.InferenceSession(MODEL).end_profiling() == ""


def test_a_dropped_session_writes_its_profile(tmp_path):
    options = convolt.SessionOptions(enable_profiling=True, profile_file_prefix=f"{tmp_path}/p")
    convolt.InferenceSession(MODEL, options).run(None, FEEDS)
    gc.collect()
    assert ["model_run" in path.read_text() for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize(("level", "operators"), [(0, ["Neg", "Mul"]), (1, ["Mul"])])
def test_optimised_file(tmp_path, level, operators):
    path = str(tmp_path / "small.onnx")
    options = convolt.SessionOptions(optimized_model_filepath=path, graph_optimization_level=level)
    for key, value in (("file_name", "small.data"), ("min_size_in_bytes", "8")):
        options.add_session_config_entry(
            f"session.optimized_model_external_initializers_{key}", value
        )
    session = convolt.InferenceSession(MODEL, options)
    assert [node.op_type for node in onnx.load(path).graph.node] == operators
    assert (tmp_path / "small.data").stat().st_size == 8
    for runner in (session, onnxruntime.InferenceSession(path)):
        assert runner.run(None, FEEDS)[0].tolist() == [-2, -30]


def test_the_ort_format_is_not_faked(tmp_path):
    options = convolt.SessionOptions(optimized_model_filepath=str(tmp_path / "model.ort"))
    with pytest.warns(UserWarning, match=r"\.ort format"):
        convolt.InferenceSession(MODEL, options)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
def test_set_seed(monkeypatch):
    monkeypatch.setattr(random, "_seeds", None)
    model = parsed("g (float[N] x) => (y, z) { y = RandomNormalLike(x)  z = RandomNormalLike(x) }")

    def draws(seed):
        convolt.set_seed(seed)
        return [y.tolist() for y in convolt.InferenceSession(model).run(None, FEEDS)]

    assert draws(1) == draws(1) != draws(-1)
    assert draws(1)[0] != draws(1)[1]


def test_run_async():
    session, calls = convolt.InferenceSession(MODEL), queue.SimpleQueue()
    session.run_async(None, FEEDS, lambda *arguments: calls.put(arguments), "mine")
    (result,), *rest = calls.get(timeout=30)
    assert (result.tolist(), rest) == ([-2, -30], ["mine", ""])
    session.run_async(None, {"x": floats(1, 2, 3)}, lambda *arguments: calls.put(arguments), None)
    results, _, message = calls.get(timeout=30)
    assert (results, "Mul node" in message) == ([], True)
    with pytest.raises(convolt.InputError, match="'x' is missing"):
        session.run_async(None, {}, print, None)


def classifier(labels, last="y = Identity(m)"):
    return parsed(
        f"""g (float[N, 2] x) => (seq(map({"string" if '"' in labels else "int64"}, float[])) y) {{
            s = Softmax(x)  m = ai.onnx.ml.ZipMap<{labels}>(s)  {last} }}""",
        '"": 17, "ai.onnx.ml": 1',
    )


@pytest.mark.parametrize(
    "labels", ["classlabels_int64s = [7, 3]", 'classlabels_strings = ["b", "a"]']
)
def test_zipmap(labels, tmp_path):
    model = onnx.load_from_string(classifier(labels, "y = Identity(m)"))
    del model.graph.node[-1]
    model.graph.node[-1].output[0] = "y"
    options = convolt.SessionOptions(optimized_model_filepath=str(tmp_path / "small.onnx"))
    theirs, feeds = (
        onnxruntime.InferenceSession(model.SerializeToString()),
        {"x": np.eye(3, 2, dtype="f")},
    )
    (wanted,) = theirs.run(None, feeds)
    for session in (
        convolt.InferenceSession(model.SerializeToString(), options),
        onnxruntime.InferenceSession(options.optimized_model_filepath),
        pickle.loads(pickle.dumps(convolt.InferenceSession(classifier(labels)))),
    ):
        assert session.run(["y"], feeds)[0] == [pytest.approx(row) for row in wanted]
        assert session.get_outputs()[0].type == theirs.get_outputs()[0].type


def test_bad_zipmap():
    with pytest.raises(convolt.ShapeError, match="rows of 3 scores"):
        convolt.InferenceSession(classifier("classlabels_int64s = [1, 2, 3]")).run(
            None, {"x": [[1, 2]]}
        )
    with pytest.raises(convolt.ModelError, match="only where it gives an output"):
        convolt.InferenceSession(classifier("classlabels_int64s = [1, 2]", "y = SequenceErase(m)"))

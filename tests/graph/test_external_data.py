"""Where weights outside a model's file may lie."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import convolt
from tests.support.graphs import parsed

W = np.float32([1, 2, 3])
ENTRY = "session.model_external_initializers_file_folder_path"
_CONSTANT = "Constant<value = float[3] {0, 0, 0}>()"
_BRANCHES = """y = If<then_branch = t () => (float[3] a) %s,
    else_branch = e () => (float[3] b) { b = Neg(x) }>(c)"""
PLACES = {
    "initializer": ("<float[3] w = {0, 0, 0}> { y = Add(x, w) }", lambda m: m.graph.initializer[0]),
    "attribute": (
        f"{{ w = {_CONSTANT}  y = Add(x, w) }}",
        lambda m: m.graph.node[0].attribute[0].t,
    ),
    "branch initializer": (
        "{" + _BRANCHES % "<float[3] w = {0, 0, 0}> { a = Add(x, w) }" + "}",
        lambda m: m.graph.node[0].attribute[0].g.initializer[0],
    ),
    "branch attribute": (
        "{" + _BRANCHES % f"{{ w = {_CONSTANT}  a = Add(x, w) }}" + "}",
        lambda m: m.graph.node[0].attribute[0].g.node[0].attribute[0].t,
    ),
    "function default": (
        """{ y = own.F(x) } <domain: "own", opset_import: ["": 17]>
        F<v: tensor = float[3] {0, 0, 0}>(p) => (q) {
            w = Constant<value: tensor = @v>()  q = Add(p, w) }""",
        lambda m: m.functions[0].attribute_proto[0].t,
    ),
}


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("model", "model2", "blobs"):
        Path(folder).mkdir()
        W.tofile(f"{folder}/w")


def save(location, place="initializer", path="model/m.onnx", **fields):
    text, find = PLACES[place]
    model = onnx.load_from_string(
        parsed(f"g (float[3] x, bool c) => (float[3] y) {text}", '"": 17, "own": 1')
    )
    tensor = find(model)
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    Path(path).write_bytes(model.SerializeToString())
    return Path(path)


def run(source, folder=None, engine=convolt):
    options = engine.SessionOptions()
    if folder is not None:
        options.add_session_config_entry(ENTRY, folder)
    session = engine.InferenceSession(source, options)
    return session.run(None, {"x": 0 * W, "c": np.array(True)})[0].tolist()


def both_run(source, folder=None):
    assert run(source, folder) == run(source, folder, onnxruntime) == W.tolist()


@pytest.mark.parametrize("place", PLACES)
def test_tensors_anywhere_in_a_model(place, monkeypatch):
    path = save("w", place)
    assert run(path) == run(path.read_bytes(), "model") == W.tolist()
    with pytest.raises(convolt.ModelError, match="outside the folder"):
        run(save("../model2/w", place, "model/bad.onnx"))
    data = path.read_bytes()
    monkeypatch.chdir("model")
    with pytest.raises(convolt.ModelError, match="loaded by path"):
        run(data)


def test_a_hub_cache():
    save("linked", path="blobs/0")
    Path("model/m.onnx").symlink_to("../blobs/0")
    Path("model/linked").symlink_to("../blobs/w")
    both_run("model/m.onnx")


def test_links_inside_the_folder():
    os.link("blobs/w", "model/hard")
    Path("model/soft").symlink_to("w")
    Path("alias").symlink_to("model")
    for location in ("hard", "soft", "../model/w"):
        save(location)
        both_run("alias/m.onnx")


def test_the_configured_folder_outranks_the_models():
    (2 * W).tofile("model/w")
    both_run(save("w").read_bytes(), "blobs")
    both_run("model/m.onnx", "blobs")


def test_an_offset_without_a_length():
    np.float32([9, *W, 9]).tofile("model/w")
    both_run(save("w", offset=4))


@pytest.mark.parametrize(
    ("location", "fields", "words"),
    [
        ("../blobs/w", {}, "outside the folder"),
        ("link", {}, "outside the folder"),
        ("way/w", {}, "outside the folder"),
        ("loop/../link", {}, "symbolic links"),
        ("{cwd}/model/w", {}, "relative path"),
        ("", {}, "relative path"),
        ("absent", {}, "No such file"),
        (".", {}, "not a regular file"),
        ("pipe", {}, "not a regular file"),
        ("w", {"offset": 4}, "the file has 12"),
        ("w", {"offset": -4}, "from -4 on"),
        ("w", {"length": 8}, "its length is 8"),
        ("w", {"offset": "x"}, "'x'"),
    ],
)
def test_refusals(location, fields, words):
    for name, target in (("link", "../blobs/w"), ("way", "../blobs"), ("loop", "loop")):
        Path("model", name).symlink_to(target)
    os.mkfifo("model/pipe")
    path = save(location.format(cwd=Path.cwd()), **fields)
    for arguments in ([path], [path.read_bytes(), "model"]):
        with pytest.raises(convolt.ModelError, match=f"external data of 'w'.*{words}"):
            run(*arguments)

"""What loading a model imports, and that it leaves other packages whole."""

import subprocess
import sys

from convolt.imports import postponing
from tests.support.graphs import dynamic_network


def test_a_session_needs_no_sympy_and_leaves_it_to_others(tmp_path):
    g, y = dynamic_network()
    (path := tmp_path / "model.onnx").write_bytes(g.model(y).SerializeToString())
    script = """import sys, numpy, convolt
convolt.InferenceSession(sys.argv[1]).run(None, {"x0": numpy.ones((1, 3, 20, 20), "f")})
print("sympy" in sys.modules)
import onnx_ir, sympy
print((onnx_ir.SymbolicDim("max(n, 2)") + 1).evaluate({"n": 5}), type(sympy) is type(sys))
print(onnx_ir.SymbolicDim(sympy.Symbol("m") * 2).value)"""
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.split() == ["False", "6", "True", "2*m"]


def test_the_command_needs_no_sympy():
    script = "import sys, convolt.cli; print('onnx_ir' in sys.modules, 'sympy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"True", b"False"]


def test_a_module_that_is_used_after_all_is_loaded_once(tmp_path, monkeypatch):
    (tmp_path / "sluggish").mkdir()
    (tmp_path / "sluggish/__init__.py").write_text("token = object()")
    (tmp_path / "sluggish/part.py").write_text("from sluggish import token")
    monkeypatch.syspath_prepend(tmp_path)
    with postponing("sluggish", "sys"):
        import sluggish as placeholder

        assert "token" not in vars(placeholder)
        from sluggish.part import token
    assert token is placeholder.token is sys.modules.pop("sluggish").token
    assert sys.modules["sys"] is sys

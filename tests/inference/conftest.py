import sys

import onnxruntime  # noqa: F401 (so that there is something to put back)
import pytest

import convolt
from convolt.inference import environment, installed


@pytest.fixture
def replace():
    """`replace_onnxruntime`, undone after the test, so that other tests keep their oracle."""
    modules = [m for name, m in sys.modules.items() if name.startswith("onnxruntime")]
    saved = {module: dict(vars(module)) for module in (*modules, installed, environment)}
    yield convolt.replace_onnxruntime
    for module, names in saved.items():
        vars(module).update(names)

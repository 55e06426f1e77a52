"""The node tests that ship with onnx. Run this module to count where those that pass run."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from convolt import backend
from convolt.graph import load
from convolt.graph.borrowed import BORROWED

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}

KNOWN_FAILURES = {
    r"bernoulli.*": "expects one particular random draw",
    r"logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?": (
        "the expanded graph itself loses a probability of 3e-8"
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "expects the overhang in the divisor; ONNX Runtime agrees with convolt"
    ),
    r"loop16_seq_none": "onnx's comparison cannot take a scalar in a sequence",
}


def marks(name):
    return [
        pytest.mark.xfail(reason=why, run="random" not in why)
        for pattern, why in KNOWN_FAILURES.items()
        if re.fullmatch(pattern, name)
    ]


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in CASES])
def test_node(name):
    case = CASES[name]
    prepared = backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        Runner.assert_similar_outputs(
            arrays(outputs), prepared.run(arrays(inputs)), case.rtol, case.atol
        )


def test_run_node():
    (y,) = backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [np.float32([-1, 2])])
    assert y.tolist() == [0, 2]


def slowest_path(case):
    """Say the furthest from the kernels that any node of a test runs."""
    session = backend.prepare(case.model, threads=1).session
    names, inputs = [port.name for port in session.get_inputs()], arrays(case.data_sets[0][0])
    feeds = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
    steps = session.trace(dict(zip(names, feeds, strict=True))).steps
    # A node that was folded leaves no step.
    nodes = load(case.model.SerializeToString()).graph.all_nodes()
    if any((node.domain, node.op_type) in BORROWED for node in nodes):
        return "use onnx.reference"
    if any(step.algorithm == "host" for step in steps):
        return "use host operators"
    return "run wholly in kernels" if steps else "need no step, only shapes and constants"


def test_paths_are_told_apart():
    paths = [slowest_path(CASES[name]) for name in ("relu", "shape", "det_2d", "melweightmatrix")]
    assert len(set(paths)) == 4


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    paths = Counter("fail" if marks(name) else slowest_path(case) for name, case in CASES.items())
    for path, count in paths.most_common():
        print(f"{count:5,} {path}")

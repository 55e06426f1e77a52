"""Random networks, with all rewrites, against ONNX Runtime."""

import os

from convolt.codegen import runnable_targets
from convolt.testing import networks, on_convolt, on_onnxruntime, scan


def test_random_networks():
    """For a long scan, set CONVOLT_SCAN_EXAMPLES and perhaps CONVOLT_SCAN_SEED."""
    examples, seed = (
        int(os.environ.get("CONVOLT_SCAN_EXAMPLES", "60")),
        int(os.environ.get("CONVOLT_SCAN_SEED", "0")),
    )
    targets = runnable_targets()
    engine = on_convolt(threads=2, target=targets[seed % len(targets)].name, rewrites=True)
    scan(
        networks(),
        [],
        engines=[engine],
        baseline=on_onnxruntime(),
        examples=examples,
        min_valid=examples * 9 // 10,
        seed=seed,
    )

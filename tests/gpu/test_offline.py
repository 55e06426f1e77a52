"""Every kernel compiles for an H100, into wide and coalesced accesses."""

import json
import os
import subprocess
import sys
from pathlib import Path

# The bytes in each thread's widest load and in all its stores, pass by pass.
WIDTHS = {
    "bilinear": [(4, 4)],
    "bilinear gradient": [(4, 4), (4, 4)],
    "bilinear, 19 channels last": [(4, 4)],
    "bilinear, channels last": [(16, 16)],
    "bilinear gradient, channels last": [(16, 16)],
    "bilinear, height only": [(16, 16)],
    "bilinear gradient with gaps": [(8, 8)],
    "bicubic": [(4, 2)],
    "antialiased": [(8, 16), (4, 2)],
    "nearest, channels last": [(16, 16)],
    "nearest, huge planes": [(4, 4)],
    "shuffle": [(16, 16)],
    "shuffle, channels last": [(4, 4)],
    "shuffle, tiny": [(4, 1)],
    "unfold": [(4, 4)],
    "unfold, channels last": [(16, 16)],
    "unfold, huge image": [(2, 2)],
    "unfold, fractal": [(16, 16)],
    "fold": [(4, 4)],
    "fold, huge image": [(8, 2)],
    "fold, fractal": [(16, 16)],
}


def test_machine_code_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.offline"],
        cwd=Path(__file__).parents[2],
        env=environment,
        text=True,
    )
    kernels, widths = [json.loads(line) for line in printed.splitlines()], {}
    assert {kernel["kernel"] for kernel in kernels} == {"_resample", "_unfold", "_fold"}
    for kernel in kernels:
        assert kernel["target"].startswith("sm_90"), kernel
        assert (kernel["atomics"], kernel["stack"]) == (0, 0), kernel
        pair = max(map(int, kernel["loads"])), min(map(int, kernel["stores"]))
        widths.setdefault(kernel["case"], []).append(pair)
        if kernel["case"] not in ("unfold, channels last", "shuffle, tiny"):
            # A warp's 32 threads lie along the slots, and exchange nothing.
            assert (kernel["threads_along_slots"], kernel["shared"]) == ([32], 0), kernel
    assert widths == WIDTHS

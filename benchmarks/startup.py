"""Time from load to first result, and peak memory, each in a new process with imports aside."""

from __future__ import annotations

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tables
import workloads

from convolt.bench.models import installed_engines

THREADS, REPEATS = 2, 3
COLUMNS = {  # in this order: the third run fills the cache for the fourth
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "convolt, empty cache": "convolt",
    "convolt, warm cache": "convolt",
}


def memory(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def start(engine: str, model: str, name: str, shape: str) -> None:
    sys.modules["openvino_telemetry"] = None
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    importlib.import_module(engine)
    feeds = {name: np.ones([int(size) for size in shape.split("x")], np.float32)}
    before, began = memory("VmRSS"), time.perf_counter()
    installed_engines()[engine](workloads.path_of(model), feeds, THREADS)(feeds)
    print(time.perf_counter() - began, memory("VmHWM") - before)


def in_new_process(engine: str, model: str, feed: Sequence[str], cache: str) -> list[float]:
    command = [sys.executable, __file__, "--child", engine, model, *feed]
    printed = subprocess.check_output(command, env=os.environ | {"CONVOLT_CACHE": cache})
    return [float(number) for number in printed.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=workloads.SUITE)
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        start(*options.child)
        return
    workloads.fetch(options.models)
    caption = f"Seconds from load to first result, and peak MiB, {tables.on_threads(THREADS)}"
    tables.start(caption, "model", *COLUMNS)
    for model in options.models:
        ((name, sample),) = workloads.samples(model)[0].items()
        feed, rounds = (name, "x".join(map(str, sample.shape))), []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as cache:
                engines = COLUMNS.values()
                rounds.append([in_new_process(engine, model, feed, cache) for engine in engines])
        medians = [
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
        ]
        tables.row(model, *(f"{seconds:.2f} s, {peak:.0f} MiB" for seconds, peak in medians))


if __name__ == "__main__":
    main()

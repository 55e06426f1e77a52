"""Time from a new process to its first result, imports included, and the process's peak memory."""

from __future__ import annotations

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tables
import workloads

import convolt

THREADS = 2
COLUMNS = ("ONNX Runtime", "after `warm`", "cached code alone", "empty cache")

# An application: it imports nothing else, and the two engines share every line of it.
APPLICATION = """
import importlib, sys, time
import numpy
engine, path, threads, *shape = sys.argv[1:]
engine = importlib.import_module(engine)
options = engine.SessionOptions()
options.intra_op_num_threads = int(threads)
session = engine.InferenceSession(path, options)
session.run(None, {session.get_inputs()[0].name: numpy.ones(list(map(int, shape)), "float32")})
print(time.time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def start(engine: str, model: Path, shape: list[str], **settings: str) -> tuple[float, float]:
    """Return the seconds to the first result, and the peak MiB."""
    command = [sys.executable, "-c", APPLICATION, engine, str(model), str(THREADS), *shape]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "CONVOLT_STORE": "0"} | settings
    began = time.time()
    ended, peak = map(float, subprocess.check_output(command, env=environment).split())
    return ended - began, peak / 1024


def measure(model: Path, shape: list[str], repeats: int) -> list[tuple[float, ...]]:
    """Return the medians for each column. An empty cache is tried once."""
    with tempfile.TemporaryDirectory() as cache:
        empty = start("convolt", model, shape, CONVOLT_CACHE=cache)
        cached = [start("convolt", model, shape, CONVOLT_CACHE=cache) for _ in range(repeats)]
        start("convolt", model, shape, CONVOLT_CACHE=cache, CONVOLT_STORE="1")
        engines = ("onnxruntime", "convolt") * 3
        turns = [start(engine, model, shape, CONVOLT_CACHE=cache) for engine in engines]
    columns = turns[::2], turns[1::2], cached, [empty]
    return [tuple(map(statistics.median, zip(*runs, strict=True))) for runs in columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=workloads.SUITE + workloads.OTHERS)
    parser.add_argument("--repeats", type=int, default=3, help="of the run with cached code")
    options = parser.parse_args()
    workloads.fetch(options.models)
    compileall.compile_dir(Path(convolt.__file__).parent, quiet=1)  # as installing it would
    caption = (
        f"Seconds from a new process to its result, and peak MiB, {tables.on_threads(THREADS)}"
    )
    tables.start(caption, "model", *COLUMNS)
    ratios = []
    for model in options.models:
        (sample,) = workloads.samples(model)[0].values()
        row = measure(workloads.path_of(model), list(map(str, sample.shape)), options.repeats)
        tables.row(model, *(f"{seconds:.2f} s, {peak:.0f} MiB" for seconds, peak in row))
        ratios.append([seconds / row[0][0] for seconds, _ in row])
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    tables.row("time, geometric mean", *(f"{mean:.2f}x" for mean in means))


if __name__ == "__main__":
    main()

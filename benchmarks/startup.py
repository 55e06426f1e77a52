"""Time from load to first result, and peak memory, each in a new process with imports aside."""

from __future__ import annotations

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads

from convolt.bench.models import installed_engines

MODELS = ["resnet50", "resnet18", "mobilenet_v2", "unet"]
THREADS, REPEATS = 2, 3


def memory(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def start(engine: str, model: str, shape: str) -> None:
    sys.modules["openvino_telemetry"] = None
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    importlib.import_module(engine)
    feeds = {"input": np.ones([int(size) for size in shape.split("x")], np.float32)}
    before, began = memory("VmRSS"), time.perf_counter()
    installed_engines()[engine](workloads.path_of(model), feeds, THREADS)(feeds)
    print(time.perf_counter() - began, memory("VmHWM") - before)


def in_new_process(engine: str, model: str, shape: str, cache: str) -> list[float]:
    command = [sys.executable, __file__, engine, model, shape]
    printed = subprocess.check_output(command, env=os.environ | {"CONVOLT_CACHE": cache})
    return [float(number) for number in printed.split()]


def main() -> None:
    workloads.fetch(MODELS)
    print("| model | onnxruntime | openvino | convolt, empty cache | convolt, warm cache |")
    print(f"| --- |{' ---: |' * 4}")
    for model in MODELS:
        shape, rounds = "x".join(map(str, workloads.samples(model)[0]["input"].shape)), []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as cache:
                engines = ("onnxruntime", "openvino", "convolt", "convolt")
                rounds.append([in_new_process(engine, model, shape, cache) for engine in engines])
        medians = [
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
        ]
        print(
            f"| {model} | {' | '.join('{:.2f} s, {:.0f} MiB'.format(*pair) for pair in medians)} |"
        )


if __name__ == "__main__":
    start(*sys.argv[1:]) if sys.argv[1:] else main()

"""Race precision="fast" against OpenVINO's default, bfloat16, and compare their errors.

An error is the norm of the difference from ONNX Runtime's float32 result, over that result's norm,
for all the photos and outputs together.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics

import numpy as np
import tables
import workloads

from convolt.bench.model_engines import open_convolt, open_onnxruntime, open_openvino
from convolt.bench.timing import race

ENGINES = {
    "float32": functools.partial(open_convolt, precision="float32"),
    "openvino bf16": functools.partial(open_openvino, precision=None),
    "fast": functools.partial(open_convolt, precision="fast"),
}


def _results(run, samples) -> np.ndarray:
    return np.concatenate([np.ravel(output) for feeds in samples for output in run(feeds)])


def _measure(name: str, threads: int, rounds: int) -> tuple[list[float], list[float]]:
    """Return each engine's milliseconds, and then each one's error."""
    model, samples = workloads.path_of(name), workloads.samples(name)
    expected = _results(open_onnxruntime(model, samples[0], threads), samples).astype(np.float64)
    runners = {engine: opener(model, samples[0], threads) for engine, opener in ENGINES.items()}
    errors = [
        math.sqrt(np.square(_results(run, samples) - expected).sum() / np.square(expected).sum())
        for run in runners.values()
    ]
    rotating = {
        engine: lambda count, run=run: run(samples[count % len(samples)])
        for engine, run in runners.items()
    }
    return [timing.ms for timing in race(rotating, rounds=rounds).values()], errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["suite"], help="names, or groups of them")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    names = [name for given in options.models for name in workloads.GROUPS.get(given, [given])]
    workloads.fetch(names)
    for threads in options.threads:
        caption = f"Milliseconds {tables.on_threads(threads)}"
        columns = "over float32", "over bf16", "error", "bf16's error", "times smaller"
        tables.start(caption, "model", *ENGINES, *columns)
        gains = []
        for name in names:
            times, (_, rival, own) = _measure(name, threads, options.rounds)
            gains.append((times[0] / times[2], times[1] / times[2], rival / own))
            speeds = (f"{gain:.2f}x" for gain in gains[-1][:2])
            errors = f"{own:.1e}", f"{rival:.1e}", f"{rival / own:.0f}"
            tables.row(name, *(f"{ms:.2f}" for ms in times), *speeds, *errors)
        full, half, smaller = map(statistics.geometric_mean, zip(*gains, strict=True))
        means = f"**{full:.2f}x**", f"**{half:.2f}x**", "", "", f"**{smaller:.0f}**"
        tables.row("**geometric mean**", *[""] * len(ENGINES), *means)


if __name__ == "__main__":
    main()

"""Race convolt against ONNX Runtime on detectors with their post-processing, photo by photo.

A photo decides the number of boxes, and so the work: the figure is the mean over the photos.
A result that `convolt verify` would fail fails the run.
"""

from __future__ import annotations

import argparse
import statistics
import sys

import tables
import workloads

from convolt.bench.model_engines import open_convolt, open_onnxruntime, witnesses_of
from convolt.bench.timing import race
from convolt.graph import load
from convolt.verdicts import Judge, kind_of

_OPENERS = {"onnxruntime": open_onnxruntime, "convolt": open_convolt}
_WARM_RUNS = 2  # over all photos: a row count's plan is a draft at first


def measure(name: str, threads: int, rounds: int) -> tuple[str, list[float], list[str]]:
    """Return the range of box counts, each engine's milliseconds, and convolt's wrong results."""
    model, samples = workloads.path_of(name), workloads.samples(name)
    runners = {engine: opener(model, samples[0], threads) for engine, opener in _OPENERS.items()}
    peer, own = runners.values()
    judge = Judge(kind_of(load(model)), witnesses_of(open_onnxruntime, peer, model, threads))
    for feeds in samples * _WARM_RUNS:
        own(feeds)
    counts, timings, problems = [], [], []
    for feeds in samples:
        results = own(feeds)
        counts.append(results[0].shape[-2])
        problems += [v.problem for v in judge.verdicts(feeds, results, peer(feeds)) if v.problem]
        turns = {engine: lambda _, run=run, x=feeds: run(x) for engine, run in runners.items()}
        timings.append(race(turns, rounds=rounds, seconds=0.15))
    means = [statistics.mean(timing[engine].ms for timing in timings) for engine in runners]
    return " to ".join(map(str, sorted({min(counts), max(counts)}))), means, problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=workloads.DETECTORS)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=1, help="for each photo")
    options = parser.parse_args()
    workloads.fetch(options.models)
    status = 0
    for threads in options.threads:
        caption = f"Milliseconds {tables.on_threads(threads)}"
        tables.start(caption, "model", "boxes", *_OPENERS, "speed-up")
        ratios = []
        for name in options.models:
            boxes, (theirs, ours), problems = measure(name, threads, options.rounds)
            ratios.append(theirs / ours)
            tables.row(name, boxes, f"{theirs:.0f}", f"{ours:.0f}", f"{ratios[-1]:.2f}x")
            for problem in dict.fromkeys(problems):
                print(f"{name}: {problem}", file=sys.stderr)
                status = 1
        mean = statistics.geometric_mean(ratios)
        tables.row("**geometric mean**", "", "", "", f"**{mean:.2f}x**")
    return status


if __name__ == "__main__":
    sys.exit(main())

"""Compare quantised files with their float originals: the distance of results, time and memory.

A distance is the norm of the difference from the original's result, over that result's norm, for
all the photos together. `suite.py int8` races the files against the peers.
"""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tables
import workloads

from convolt.bench.model_engines import open_convolt, open_onnxruntime
from convolt.bench.timing import race


def _peak_mib(name: str, feeds) -> float:
    """Load and run a model, and return the most memory that this Linux process has held."""
    open_convolt(workloads.path_of(name), feeds, 2)(feeds)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _row(name: str, threads: int) -> list[str]:
    original, samples = workloads.ORIGINALS[name], workloads.samples(name)
    full, ours, peer = (
        opener(workloads.path_of(model), samples[0], threads)
        for opener, model in (
            (open_convolt, original),
            (open_convolt, name),
            (open_onnxruntime, name),
        )
    )
    expected, *results = (
        np.stack([run(feeds)[0] for feeds in samples]) for run in (full, ours, peer)
    )
    own, theirs = (np.linalg.norm(y - expected) / np.linalg.norm(expected) for y in results)
    best, peers_best = (y.argmax(axis=2) for y in results)
    is_classifier = expected.ndim == 3
    timings = race(
        {"full": lambda _: full(samples[0]), "ours": lambda _: ours(samples[0])}, rounds=3
    )
    peaks = (_in_new_process(_peak_mib, model, samples[0]) for model in (name, original))
    return [
        f"{own:.3f}",
        f"{theirs:.3f}",
        f"{(best == peers_best).sum()} of {best.size}" if is_classifier else "",
        f"{timings['full'].ms / timings['ours'].ms:.2f}x",
        "{:.0f} / {:.0f}".format(*peaks),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["int8"], help="names, or groups of them")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    names = [name for given in options.models for name in workloads.GROUPS.get(given, [given])]
    workloads.fetch(names)
    tables.start(
        f"Against the float original, {tables.on_threads(options.threads)}",
        *("model", "distance", "ONNX Runtime's distance", "same top class as it"),
        *("speed-up", "peak MiB, quantised / float"),
    )
    for name in names:
        tables.row(name, *_row(name, options.threads))


if __name__ == "__main__":
    main()

"""Time this checkout against another, in turns within one run, and print a Markdown table.

Each checkout runs in a process of its own, which waits while the other is timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import operator
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import workloads

import convolt
from convolt.bench.timing import race

_loaded = []


def _load(path: Path, threads: int, samples: list) -> None:
    _loaded[:] = convolt.InferenceSession(path, threads=threads), samples


def _time() -> float:
    """Return the mean seconds of a run over the samples, after one that wakes the threads."""
    session, samples = _loaded
    session.run(None, samples[-1])
    start = time.perf_counter()
    for feeds in samples:
        session.run(None, feeds)
    return (time.perf_counter() - start) / len(samples)


def _worker(checkout: Path) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # A spawned process takes over this list.
    with mock.patch("sys.path", [os.fspath(checkout.resolve() / "src"), *sys.path]):
        pool.submit(int).result()
    return pool


def _letterboxed(feeds, fill: float):
    """Paint over a fifth of the photo at both ends of its height, or else of its width."""
    ((name, photo),) = feeds.items()
    boxed = photo.copy()
    view = boxed if photo.sum() > 0 else boxed.swapaxes(-1, -2)
    bar = view.shape[-2] // 5
    view[..., :bar, :] = view[..., -bar:, :] = fill
    return {name: boxed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("models", nargs="*", default=["suite"], help="names, or groups of them")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--letterbox", type=float, help="give this checkout bars of this value")
    options = parser.parse_args()
    names = [name for given in options.models for name in workloads.GROUPS.get(given, [given])]
    workloads.fetch(names)
    with _worker(options.other) as other, _worker(Path(__file__).parents[1]) as this:
        for threads in options.threads:
            print(f"\n{threads} thread(s), milliseconds:\n")
            print("| model | other | this | speed-up |\n| --- | ---: | ---: | ---: |")
            ratios = []
            for name in names:
                own = samples = workloads.samples(name)
                if options.letterbox is not None:
                    own = [_letterboxed(feeds, options.letterbox) for feeds in samples]
                for pool, given in ((other, samples), (this, own)):
                    pool.submit(_load, workloads.path_of(name), threads, given).result()
                timings = race(
                    {
                        "other": lambda _: other.submit(_time).result(),
                        "this": lambda _: this.submit(_time).result(),
                    },
                    rounds=options.rounds,
                    seconds=0.04,
                    stopwatch=operator.call,
                )
                before, after = (timing.ms for timing in timings.values())
                ratios.append(before / after)
                print(f"| {name} | {before:.2f} | {after:.2f} | {ratios[-1]:.3f}x |", flush=True)
            print(f"| **geometric mean** | | | **{statistics.geometric_mean(ratios):.3f}x** |")


if __name__ == "__main__":
    main()

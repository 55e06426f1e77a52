"""Race the files that ONNX Runtime's optimisers saved against their originals, both in convolt."""

from __future__ import annotations

import argparse
import sys

import tables
import workloads

from convolt.bench.model_engines import Feeds, Model, Runner, open_convolt
from convolt.bench.models import race_model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=workloads.SAVED)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    workloads.fetch(options.models)
    status = 0
    for threads in options.threads:
        caption = f"Milliseconds {tables.on_threads(threads)}"
        tables.start(caption, "model", "original", "saved", "ratio")
        for name in options.models:

            def open_original(_: Model, feeds: Feeds, threads: int, name: str = name) -> Runner:
                return open_convolt(workloads.path_of(workloads.ORIGINALS[name]), feeds, threads)

            original, saved = race_model(
                workloads.path_of(name),
                workloads.samples(name),
                threads,
                {"original": open_original, "convolt": open_convolt},
                rounds=options.rounds,
                on_skip=print,
            )
            times = original.timing.ms, saved.timing.ms
            tables.row(name, *(f"{ms:.2f}" for ms in times), f"{times[1] / times[0]:.3f}")
            if saved.problem:
                print(f"{name}: {saved.problem}", file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())

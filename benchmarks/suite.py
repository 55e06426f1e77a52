"""Race convolt against ONNX Runtime and OpenVINO, and print a Markdown table.

Models are fetched on first use. A result that breaks the accuracy contract fails the run.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys

import workloads

from convolt.bench.model_engines import PEERS, open_openvino
from convolt.bench.models import installed_engines, race_model

BF16 = "openvino bf16"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["suite"], help="names, or suite, others, variants"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--bf16", action="store_true", help="add OpenVINO's default precision, which is no rival"
    )
    options = parser.parse_args()
    names = [name for given in options.models for name in workloads.GROUPS.get(given, [given])]
    workloads.fetch(names)
    engines = installed_engines()
    if missing := set(PEERS) - set(engines):
        parser.error(f"install the bench extra: {', '.join(missing)} missing")
    if options.bf16:
        engines[BF16] = functools.partial(open_openvino, precision=None)

    status = 0
    for threads in options.threads:
        print(f"\n{threads} thread(s), milliseconds:\n")
        print(
            f"| model | {' | '.join(engines)} | speed-up |\n| --- |{' ---: |' * (len(engines) + 1)}"
        )
        ratios = []
        for name in names:
            skip = functools.partial(print, name, file=sys.stderr)
            results = race_model(
                workloads.path_of(name),
                workloads.samples(name),
                threads,
                engines,
                rounds=options.rounds,
                on_skip=skip,
            )
            times = {result.engine: result.timing.ms for result in results}
            ratios.append(min(times[peer] for peer in PEERS if peer in times) / times["convolt"])
            cells = " | ".join(
                f"{times[engine]:.2f}" if engine in times else "-" for engine in engines
            )
            print(f"| {name} | {cells} | {ratios[-1]:.2f}x |", flush=True)
            for result in results:
                if result.problem and result.engine != BF16:
                    print(f"{name}: {result.engine}: {result.problem}", file=sys.stderr)
                    status |= result.engine == "convolt"
        print(
            f"| **geometric mean** |{' |' * len(engines)} "
            f"**{statistics.geometric_mean(ratios):.2f}x** |"
        )
    return status


if __name__ == "__main__":
    sys.exit(main())

"""Race convolt against ONNX Runtime and OpenVINO, and print a Markdown table.

Models are fetched on first use. A result that `convolt verify` would fail fails the run.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys

import tables
import workloads

from convolt.bench.model_engines import PEERS, open_openvino
from convolt.bench.models import installed_engines, race_model
from convolt.bench.roofline import Roofline

BF16 = "openvino bf16"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["suite"], help=f"names, or {', '.join(workloads.GROUPS)}"
    )
    parser.add_argument("--batch", type=int, default=1, help="for the resizable models")
    parser.add_argument("--pixels", type=float, default=1, help="times the usual number, likewise")
    parser.add_argument(
        "--engines", nargs="+", choices=PEERS, default=list(PEERS), help="the peers"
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
    if missing := set(options.engines) - set(engines):
        parser.error(f"install the bench extra: {', '.join(missing)} missing")
    engines = {name: engines[name] for name in (*options.engines, "convolt")}
    if options.bf16:
        engines[BF16] = functools.partial(open_openvino, precision=None)

    status, flops = 0, {}
    for threads in options.threads:
        caption = f"Milliseconds {tables.on_threads(threads)}"
        tables.start(caption, "model", "floor", *engines, "speed-up")
        ratios, roofline = [], Roofline(threads)
        for name in names:
            samples = workloads.samples(name, options.batch, options.pixels)
            is_usual = options.batch == options.pixels == 1
            model = workloads.path_of(name) if is_usual else workloads.fitted(name, samples[0])
            skip = functools.partial(print, name, file=sys.stderr)
            results = race_model(
                model, samples, threads, engines, rounds=options.rounds, on_skip=skip
            )
            times = {result.engine: result.timing.ms for result in results}
            ratios.append(min(times[peer] for peer in PEERS if peer in times) / times["convolt"])
            if name not in flops:
                # Fused and integer nodes do the arithmetic of the original's.
                original = workloads.fitted(workloads.ORIGINALS.get(name, name), samples[0])
                flops[name] = workloads.product_flops(original, samples[0])
            floor = (
                flops[name]
                / roofline.peak(
                    "int8" if name in workloads.INT8 + workloads.OTHER_INT8 else "float32"
                )
                / 1e6
            )
            cells = [f"{times[engine]:.2f}" if engine in times else "-" for engine in engines]
            tables.row(name, f"{floor:.2f}", *cells, f"{ratios[-1]:.2f}x")
            for result in results:
                if result.problem and result.engine != BF16:
                    print(f"{name}: {result.engine}: {result.problem}", file=sys.stderr)
                    status |= result.engine == "convolt"
        mean = statistics.geometric_mean(ratios)
        tables.row("**geometric mean**", *[""] * (len(engines) + 1), f"**{mean:.2f}x**")
    return status


if __name__ == "__main__":
    sys.exit(main())

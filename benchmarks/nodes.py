"""Time each operator alone, small and large, against ONNX Runtime. The worst come first.

A time is that of a whole `run`, so a small case shows its fixed cost. A result that differs from
ONNX Runtime's fails the run, and so does a case that is slower than the limit.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import tables
from node_cases import CASES, SIZES, Case

import convolt
from convolt.accuracy import compare
from convolt.bench.model_engines import open_convolt, open_onnxruntime
from convolt.bench.timing import race


class Row(NamedTuple):
    ratio: float
    label: str
    size: str
    theirs: float
    ours: float
    problem: str | None


def measure(label: str, size: str, options: argparse.Namespace) -> Row:
    g = Case(*SIZES[size])
    model = g.model(*CASES[label](g)).SerializeToString()
    engines = [open_(model, g.feeds, options.threads) for open_ in (open_onnxruntime, open_convolt)]
    pairs = zip(*(run(g.feeds) for run in engines), strict=True)
    problem = next(filter(None, itertools.starmap(_difference, pairs)), None)
    runners = {str(n): lambda _, run=run: run(g.feeds) for n, run in enumerate(engines)}
    timings = race(runners, rounds=options.rounds, seconds=options.seconds)
    theirs, ours = (1e3 * timing.ms for timing in timings.values())
    return Row(ours / theirs, label, size, theirs, ours, problem)


def _difference(expected: Any, actual: Any) -> str | None:
    """Quantised results may differ by one step."""
    if expected.dtype == actual.dtype == np.uint8 and expected.shape == actual.shape:
        actual = np.where(abs(actual.astype(int) - expected) <= 1, expected, actual)
    return compare(actual, expected).problem


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="by default all")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.012, help="of each engine's turn")
    parser.add_argument("--rows", type=int, help="print only so many")
    parser.add_argument("--limit", type=float, default=3, help="on the ratio of the times")
    options = parser.parse_args()
    op_types = {label: label.partition(",")[0] for label in CASES}
    if unknown := set(options.operators) - set(op_types.values()):
        parser.error(f"there is no case for {', '.join(sorted(unknown))}")
    labels = [x for x in CASES if not options.operators or op_types[x] in options.operators]
    warnings.simplefilter("ignore", convolt.SlowOperatorWarning)
    rows = [measure(label, size, options) for label in labels for size in options.sizes]
    rows.sort(key=lambda row: -row.ratio)

    caption = f"Microseconds {tables.on_threads(options.threads)}"
    tables.start(caption, "node", "size", "onnxruntime", "convolt", "times as long")
    for row in rows[: options.rows]:
        tables.row(row.label, row.size, f"{row.theirs:.1f}", f"{row.ours:.1f}", f"{row.ratio:.2f}")
    print()
    for size in options.sizes:
        ratios = [row.ratio for row in rows if row.size == size]
        print(
            f"{len(ratios)} {size} cases: geometric mean {statistics.geometric_mean(ratios):.2f}, "
            f"{sum(ratio > options.limit for ratio in ratios)} above {options.limit:g}."
        )
    for row in rows:
        if row.problem:
            print(f"{row.label}, {row.size}: {row.problem}", file=sys.stderr)
    return any(row.problem or row.ratio > options.limit for row in rows)


if __name__ == "__main__":
    sys.exit(main())

"""The long sweep: random nodes of every operator, against ONNX Runtime."""

import argparse
import sys
from collections import Counter, defaultdict

import onnx

from tests.sweep.check import Outcome, check
from tests.sweep.draw import Draw, versions


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OP", help="such as Resize or Resize-11")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=20, help="for each version of an operator")
    parser.add_argument("--only", type=int, metavar="INDEX", help="show this one draw in full")
    parser.add_argument("--verbose", action="store_true", help="list all that did not agree")
    options = parser.parse_args(arguments)
    names = {version: {version.schema.name, str(version)} for version in versions()}
    if unknown := set(options.operators).difference(*names.values()):
        parser.error(f"unknown operators: {', '.join(sorted(unknown))}")
    chosen = [v for v in names if not options.operators or names[v] & set(options.operators)]

    counts = defaultdict(Counter)
    for version in chosen:
        for index in range(options.draws) if options.only is None else [options.only]:
            d = Draw(version, options.seed, index)
            verdict = check(d) if options.only is None else check(d, show=_show)
            counts[verdict.outcome][d.op] += 1
            is_listed = options.verbose or options.only is not None
            if verdict.outcome == Outcome.DISAGREED or (is_listed and verdict.detail):
                print(f"{d.command}  # {verdict.outcome.value}: {verdict.detail}", flush=True)

    print(f"\n{sum(c.total() for c in counts.values())} draws of {len(chosen)} operator versions")
    for outcome in Outcome:
        by_operator = ", ".join(f"{op} {count}" for op, count in counts[outcome].most_common())
        listed = f" ({by_operator})" if by_operator and outcome != Outcome.AGREED else ""
        print(f"{outcome.value}: {counts[outcome].total()}{listed}")
    return int(bool(counts[Outcome.DISAGREED]))


def _show(label, placed, results) -> None:
    print(f"--- {label}")
    if placed:
        print(onnx.printer.to_text(placed.model), f"feeds: {placed.feeds}", sep="\n")
    print(f"results: {results}")


if __name__ == "__main__":
    sys.exit(main())

"""`convolt profile`."""

from __future__ import annotations

import itertools
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from convolt.bench.roofline import Roofline
from convolt.cli.feeds import given_or_random
from convolt.cli.image_options import ImageOptions, taking_images
from convolt.cli.inspect import origin, shapes
from convolt.cli.options import ModelPath, Precision, Samples, Shapes, Threads, open_session
from convolt.cli.terminal import progress, say, show_table
from convolt.files import writing
from convolt.inference import InferenceSession
from convolt.plan import StepReport


@taking_images
def profile(
    model: ModelPath,
    inputs: Samples = None,
    shape: Shapes = None,
    threads: Threads = None,
    precision: Precision = None,
    runs: Annotated[
        int, typer.Option(min=1, help="How many runs the medians are taken over.")
    ] = 21,
    trace: Annotated[
        Path | None, typer.Option(help="Write the steps as a JSON file for Perfetto.")
    ] = None,
    *,
    images: ImageOptions,
) -> None:
    """Show each step's time, algorithm and distance from its roof, worst first, then totals."""
    session = open_session(model, threads, precision)
    feeds = given_or_random(session, inputs, shape, images)[0]
    with progress("Measuring"):
        steps, roofline = median_steps(session, feeds, runs), Roofline(session.threads)
        roofs = [roofline.seconds(step.flops, step.bytes, step.precision) for step in steps]
    rows = [
        (
            number,
            step.algorithm,
            step.precision,
            shapes([step.shape]),
            f"{1e6 * step.seconds:.1f}",
            f"{1e6 * (step.seconds - roof):.1f}",
            f"{roof / step.seconds:.0%}",
            origin(step),
        )
        for number, step, roof in sorted(
            zip(itertools.count(1), steps, roofs), key=lambda row: row[2] - row[1].seconds
        )
    ]
    show_table(
        (
            ">#",
            "algorithm",
            "precision",
            "output",
            ">microseconds",
            ">above roof",
            ">roofline",
            "nodes",
        ),
        rows,
    )
    total = sum(step.seconds for step in steps)
    _show_totals(steps, total)
    say(
        f"{len(steps)} steps in {1e3 * total:.2f} ms on {session.threads} thread(s); "
        f"their roofs add up to {1e3 * sum(roofs):.2f} ms."
    )
    if trace is not None:
        with writing(trace) as file:
            file.write(json.dumps({"traceEvents": _events(steps)}).encode())


def median_steps(
    session: InferenceSession, feeds: dict[str, object], runs: int
) -> list[StepReport]:
    """Return the steps of a warm run, each with its median time."""
    session.run(None, feeds)
    traces = [session.trace(feeds).steps for _ in range(runs)]
    return [
        replace(same[0], seconds=max(1e-9, statistics.median(step.seconds for step in same)))
        for same in zip(*traces, strict=True)
    ]


def _show_totals(steps: Sequence[StepReport], total: float) -> None:
    counts, times = Counter(step.algorithm for step in steps), defaultdict[str, float](float)
    for step in steps:
        times[step.algorithm] += step.seconds
    rows = [
        (name, counts[name], f"{1e6 * seconds:.1f}", f"{seconds / total:.1%}")
        for name, seconds in sorted(times.items(), key=lambda pair: -pair[1])
    ]
    say("")
    show_table(("total by algorithm", ">steps", ">microseconds", ">share"), rows)


def _events(steps: Sequence[StepReport]) -> list[dict[str, object]]:
    """Return complete events of the Trace Event Format, whose times are microseconds."""
    starts = itertools.accumulate((1e6 * step.seconds for step in steps), initial=0.0)
    return [
        {
            "name": step.algorithm,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": start,
            "dur": 1e6 * step.seconds,
            "args": {"nodes": step.nodes, "shape": step.shape, "flops": step.flops},
        }
        for start, step in zip(starts, steps, strict=False)
    ]

"""`convolt inspect`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from convolt.cli.feeds import random_feeds
from convolt.cli.options import AsJson, Disabled, ModelPath, Precision, Shapes, open_session
from convolt.cli.terminal import say, show_table
from convolt.graph import Decision
from convolt.plan import StepReport


def inspect(
    model: ModelPath,
    shape: Shapes = None,
    as_json: AsJson = False,
    disable: Disabled = None,
    precision: Precision = None,
) -> None:
    """Show the steps that a model runs as, and the rewrites that were made and declined."""
    session = open_session(model, None, precision, disable)
    trace = session.trace(random_feeds(session, shape), outline=True)
    if as_json:
        steps = [{k: v for k, v in asdict(step).items() if k != "seconds"} for step in trace.steps]
        report = {
            "steps": steps,
            "arena_bytes": trace.arena_bytes,
            "rewrites": list(map(asdict, session.decisions)),
        }
        print(json.dumps(report))
        return
    show_table(
        (">#", "algorithm", "precision", "input", "output", "layout", ">MFLOP", "nodes"),
        [
            (
                number,
                step.algorithm,
                step.precision,
                shapes(step.input_shapes[:2]),
                shapes([step.shape]),
                step.layout,
                f"{step.flops / 1e6:.1f}",
                origin(step),
            )
            for number, step in enumerate(trace.steps, 1)
        ],
    )
    slow = sum(not step.native for step in trace.steps)
    total = sum(step.flops for step in trace.steps)
    say(
        f"{len(trace.steps)} steps ({slow} outside the kernels), {total / 1e9:.3g} "
        f"GFLOP, arena {trace.arena_bytes / 2**20:.1f} MiB"
    )
    show_decisions(session.decisions)


def show_decisions(decisions: Sequence[Decision]) -> None:
    made = Counter(decision.rule for decision in decisions if decision.reason is None)
    say(f"Rewrites: {', '.join(f'{rule} x{count}' for rule, count in made.items()) or 'none'}")
    for decision in decisions:
        if decision.reason is not None:
            say(f"Declined {decision.rule} at {decision.node}: {decision.reason}")


def shapes(items: Sequence[Sequence[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in items)


def origin(step: StepReport) -> str:
    """Name a step's first node, and the kinds of those fused to it."""
    return " + ".join([*step.nodes[:1], *step.operators[1:]])

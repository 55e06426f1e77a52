"""Race engines on a whole model, after checking that they agree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from convolt.bench.model_engines import (
    PEERS,
    Feeds,
    Model,
    Opener,
    Runner,
    is_installed,
    open_convolt,
    open_openvino,
    witnesses_of,
)
from convolt.bench.timing import Timing, race
from convolt.graph import load
from convolt.precision import FULL
from convolt.verdicts import Judge, kind_of


@dataclass(frozen=True)
class ModelResult:
    engine: str
    timing: Timing
    problem: str | None
    """How its outputs differ from the reference engine's by more than is fair, if they do."""


def installed_engines(precision: str = FULL) -> dict[str, Opener]:
    """Return the engines to race. The first is the reference.

    The rival of the fast precision is OpenVINO at its default, which may be bfloat16.
    """
    peers = PEERS | (
        {} if precision == FULL else {"openvino": partial(open_openvino, precision=None)}
    )
    installed = {name: opener for name, opener in peers.items() if is_installed(name)}
    return installed | {"convolt": partial(open_convolt, precision=precision)}


def race_model(
    model: Model,
    samples: Sequence[Feeds],
    threads: int,
    engines: Mapping[str, Opener],
    *,
    precision: str = FULL,
    rounds: int = 5,
    seconds: float = 0.3,
    on_skip: Callable[[str, str], None],
    on_turn: Callable[[], None] = lambda: None,
) -> list[ModelResult]:
    """Time each engine on the samples in rotation. A peer that cannot run the model is skipped."""
    runners: dict[str, Runner] = {}
    problems: dict[str, str | None] = {}
    kind, judge, expected = kind_of(load(model), precision), None, []
    for name, opener in engines.items():
        try:
            runner = opener(model, samples[0], threads)
            results = [runner(sample) for sample in samples]
        except Exception as error:
            if name == "convolt":
                raise
            on_skip(name, str(error))
            continue
        runners[name] = runner
        if judge is None:
            judge = Judge(kind, witnesses_of(opener, runner, model, threads))
            expected = results
        verdicts = chain.from_iterable(map(judge.verdicts, samples, results, expected))
        problems[name] = next((verdict.problem for verdict in verdicts if verdict.problem), None)

    def rotating(runner: Runner) -> Callable[[int], object]:
        return lambda count: runner(samples[count % len(samples)])

    timings = race(
        {name: rotating(run) for name, run in runners.items()},
        rounds=rounds,
        seconds=seconds,
        on_turn=on_turn,
    )
    return [ModelResult(name, timing, problems[name]) for name, timing in timings.items()]

"""Measure one operator case: check every engine's results, and only then time them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convolt.accuracy import compare
from convolt.bench.config import Case
from convolt.bench.operator_engines import ENGINES, Arrays, Trial, on_convolt
from convolt.bench.operators import define
from convolt.bench.records import Record, records_of
from convolt.bench.roofline import Roofline
from convolt.bench.timing import Timing, race
from convolt.limits import check_memory
from convolt.runtime import Schedule

_COPIES = 4  # held at once: the reference's results, an engine's, and what engines convert
_CHUNK = 2**22  # elements compared at a time


def make_trial(case: Case, threads: int, *, backward: bool) -> Trial:
    problem, rng = define(case), np.random.default_rng(0)
    check_memory(
        "field 'x': the case",
        _COPIES * problem.counts(np.dtype(case.dtype).itemsize, backward=False)[1] * (1 + backward),
    )

    def random(shape: Sequence[int]) -> Any:
        numbers = rng.random(shape, np.float32)
        numbers -= 0.5
        return numbers.astype(case.dtype, copy=False)

    image, *others = problem.inputs
    inputs = [random(shape) for shape in (problem.stored(image), *others)]
    dy = random(problem.stored(problem.output)) if backward else None
    return Trial(problem, inputs, dy, threads)


def measure(
    case: Case,
    trial: Trial,
    engines: Sequence[str],
    roofline: Roofline,
    *,
    rounds: int,
    seconds: float,
    on_skip: Callable[[str, str], None],
) -> list[Record]:
    """Return one record for each engine that can run the case."""
    runners, problems = {}, dict[str, str | None]()
    expected: Arrays | None = None
    for name in engines:
        try:
            prepared = ENGINES[name][1](trial)
            results = prepared.as_arrays(prepared.run())
        except Exception as error:
            if name == "convolt":
                raise
            on_skip(name, str(error))
            continue
        expected = expected or results
        problems[name] = next(
            filter(None, map(_difference, results, expected, itertools.repeat(case.atol))), None
        )
        runners[name] = _ignoring_count(prepared.run)
    expected = results = ()
    flops, nbytes = trial.problem.counts(
        np.dtype(case.dtype).itemsize, backward=trial.dy is not None
    )
    timings = race(runners, rounds=rounds, seconds=seconds)
    records = records_of(timings, problems, flops, nbytes, roofline.seconds(flops, nbytes))
    return [record | (trial.problem.nominal if trial.dy is None else {}) for record in records]


def tune(trial: Trial, *, rounds: int, seconds: float) -> tuple[Timing, Schedule, Timing]:
    """Search one field at a time. Return the derived time, the best schedule, and its time."""
    derived = on_convolt(trial).run
    expected, best = derived(), Schedule()
    choices = {
        "tile_vectors": (1, 2, 3, 4),
        "tile_rows": (4, 5, 6, 7, 8, 10, 14),
        "claims": (1, 2, 32),
    }
    for field, values in choices.items():
        schedules = [best, *(Schedule(**vars(best) | {field: value}) for value in values)]
        runners = {
            str(index): on_convolt(trial, schedule).run for index, schedule in enumerate(schedules)
        }
        for schedule, run in zip(schedules, runners.values(), strict=True):
            if not all(map(np.array_equal, run(), expected)):
                raise RuntimeError(f"{schedule} changed the result; please report this")
        times = list(
            race(
                {name: _ignoring_count(run) for name, run in runners.items()},
                rounds=rounds,
                seconds=seconds,
            ).values()
        )
        fastest = min(range(len(times)), key=lambda index: times[index].ms)
        # Keep the derived choice unless another is better by more than the noise.
        if times[fastest].ms < times[0].ms * (0.98 - times[0].spread):
            best = schedules[fastest]
    # The winner of a search is flattered by it, so both are timed afresh.
    final = race(
        {"derived": _ignoring_count(derived), "best": _ignoring_count(on_convolt(trial, best).run)},
        rounds=rounds,
        seconds=seconds,
    )
    return final["derived"], best, final["best"]


def _ignoring_count(run: Callable[[], object]) -> Callable[[int], object]:
    return lambda _: run()


def _difference(actual: Any, expected: Any, atol: float | None) -> str | None:
    """Say why a result is neither within atol nor within the accuracy contract, if it is not."""
    if actual.shape == expected.shape and actual.dtype == expected.dtype:
        rows = max(1, _CHUNK // math.prod(actual.shape[1:]))
        parts = (
            np.abs(actual[i : i + rows] - expected[i : i + rows]).max()
            for i in range(0, len(actual), rows)
        )
        # The contract's two floors allow 1e-6 on every element.
        if all(error <= max(atol or 0, 1e-6) for error in parts):
            return None
    return compare(actual, expected).problem

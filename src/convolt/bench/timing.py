"""The project's one timing loop."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

_PAUSE_SECONDS = 0.15  # lets the last engine's threads stop spinning
_FEWEST_CALLS = 2


@dataclass(frozen=True)
class Timing:
    ms: float
    """The median over the rounds of each round's median."""
    spread: float
    """Half the distance between the rounds' quartiles, as a share of the median."""
    least_ms: float
    """The lowest of the rounds' medians, which a busy machine disturbs least."""


def _wall_seconds(run: Callable[[int], object], count: int) -> float:
    start = time.perf_counter()
    run(count)
    return time.perf_counter() - start


def race(
    runners: Mapping[str, Callable[[int], object]],
    *,
    rounds: int = 5,
    seconds: float = 0.3,
    on_turn: Callable[[], None] = lambda: None,
    stopwatch: Callable[[Callable[[int], object], int], float] = _wall_seconds,
) -> dict[str, Timing]:
    """Time the runners in turn, round after round. Each gets a count by which to vary its input."""
    medians: dict[str, list[float]] = {name: [] for name in runners}
    for _, (name, run) in itertools.product(range(rounds), runners.items()):
        time.sleep(min(_PAUSE_SECONDS, seconds))
        run(0)  # wakes its threads and refills the caches
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < _FEWEST_CALLS or time.perf_counter() < deadline:
            times.append(stopwatch(run, len(times) + 1))
        medians[name].append(1e3 * statistics.median(times))
        on_turn()
    return {name: _summary(values) for name, values in medians.items()}


def _summary(medians: list[float]) -> Timing:
    low, middle, high = (
        statistics.quantiles(medians, method="inclusive") if len(medians) > 1 else medians * 3
    )
    return Timing(middle, (high - low) / 2 / middle, min(medians))

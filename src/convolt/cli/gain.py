"""What the fast precision gains and loses against float32, on the user's own inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convolt.accuracy import Errors, is_floats, measure
from convolt.bench.model_engines import Feeds, Model
from convolt.bench.timing import race
from convolt.inference import InferenceSession
from convolt.precision import FULL


class Gain:
    def __init__(self, fast: InferenceSession, model: Model) -> None:
        self._fast = fast
        self._full = InferenceSession(model, threads=fast.threads, precision=FULL)
        self._feeds: Feeds = {}
        self._error = 0.0

    def take(self, feeds: Feeds, results: Sequence[Any]) -> None:
        """Compare the results of a fast run."""
        self._feeds = feeds
        for actual, expected in zip(results, self._full.run(None, feeds), strict=True):
            is_numbers = hasattr(expected, "dtype") and is_floats(expected)
            errors = measure(actual, expected) if is_numbers else None
            if isinstance(errors, Errors) and errors.reference_norm:
                self._error = max(self._error, errors.norm / errors.reference_norm)

    def summary(self) -> str:
        """Time both on the last input."""
        timings = race(
            {
                "full": lambda _: self._full.run(None, self._feeds),
                "fast": lambda _: self._fast.run(None, self._feeds),
            },
            rounds=3,
            seconds=0.1,
        )
        full, fast = (timing.ms for timing in timings.values())
        return (
            f"Against float32, the worst relative error is {self._error:.2g}, and the speed-up "
            f"{full / fast:.2f}x ({full:.3g} ms to {fast:.3g} ms)."
        )

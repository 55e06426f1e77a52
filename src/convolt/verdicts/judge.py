"""Try the rules that a model's kind allows, the strictest first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convolt.accuracy import Comparison, compare, is_alike, is_floats
from convolt.errors import InputError
from convolt.verdicts import spread
from convolt.verdicts.detections import problem_with_rows
from convolt.verdicts.kinds import FLOAT32, QUANTISED, Kind
from convolt.verdicts.rows import Array
from convolt.verdicts.witnesses import Feeds, Outputs, Witnesses


class Rule(NamedTuple):
    name: str
    phrase: str
    """What a result is within, for use in a sentence."""


_CONTRACT = Rule("contract", "the accuracy contract")
_UNOPTIMISED = Rule("contract, unoptimised", "the accuracy contract against its unoptimised run")
_LABELS = Rule("tied labels", "the share of labels that near ties explain")
_ROWS = Rule("matched rows", "a match of rows that allows for near ties")


@dataclass(frozen=True)
class Verdict:
    rule: Rule
    """The first that the output passes, or else the last that was tried."""
    comparison: Comparison

    @property
    def problem(self) -> str | None:
        return self.comparison.problem


class Judge:
    """Judges the runs of one model. Witnesses run only when the accuracy contract is broken."""

    def __init__(self, kind: Kind, witnesses: Witnesses, tolerance: float | None = None) -> None:
        """A tolerance replaces all bounds. It is a share of an output's largest value."""
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise InputError(f"the tolerance must be a number from 0 up, got {tolerance}")
        self._kind, self._witnesses, self._tolerance = kind, witnesses, tolerance

    def verdicts(self, feeds: Feeds, actual: Outputs, expected: Outputs) -> list[Verdict]:
        """Return one for each output."""
        if len(actual) != len(expected):
            return [Verdict(_CONTRACT, _compare_items(list(actual), list(expected)))]
        plain = functools.cache(lambda: self._witnesses.plain(feeds))
        others = functools.cache(
            lambda: plain() + self._witnesses.nudged(feeds, self._kind.arithmetic)
        )
        selected = [index for index in sorted(self._kind.selected) if _is_numbers(expected[index])]
        share = self._kind.arithmetic.row_error if self._tolerance is None else self._tolerance

        def by_rows(*runs: Outputs) -> Verdict:
            ours, *peers = ([run[i] for i in selected] for run in (actual, expected, *runs))
            return Verdict(_ROWS, Comparison(problem_with_rows(ours, peers, share, _batch(feeds))))

        alone, witnessed = functools.cache(by_rows), functools.cache(lambda: by_rows(*others()))

        def attempts(position: int) -> Iterator[Verdict]:
            pair = actual[position], expected[position]
            strict = self._strictest(position, *pair)
            yield strict
            if position in selected:
                yield alone()  # rows that only changed places need no further runs
            if self._tolerance is None and _are_comparable(*pair):
                yield self._with_witnesses(position, *pair, plain, others) or strict
            if position in selected:
                yield witnessed()

        return [_first_to_pass(attempts(position)) for position in range(len(expected))]

    def _strictest(self, position: int, actual: Any, expected: Any) -> Verdict:
        if self._tolerance is None or not _are_comparable(actual, expected):
            return Verdict(_CONTRACT, _compare_items(actual, expected))
        is_labels = self._is_labels(position, expected)
        within = spread.labels_within if is_labels else spread.within_tolerance
        rule = Rule("tolerance", f"a tolerance of {self._tolerance:g}")
        return Verdict(rule, within(actual, expected, self._tolerance))

    def _with_witnesses(
        self,
        position: int,
        actual: Array,
        expected: Array,
        plain: Callable[[], Sequence[Outputs]],
        others: Callable[[], Sequence[Outputs]],
    ) -> Verdict | None:
        """Return None if the model's kind allows no rule but the contract, and that fails."""
        for run in plain():
            if (found := compare(actual, run[position])).problem is None:
                return Verdict(_UNOPTIMISED, found)
        arithmetic, is_labels = self._kind.arithmetic, self._is_labels(position, expected)
        if arithmetic == FLOAT32 and not (is_labels and position in self._kind.labelled):
            return None
        runs = [run[position] for run in others()]
        if is_labels:
            found = spread.labels_within_spread(actual, expected, runs, arithmetic.noise)
            return Verdict(_LABELS, found)
        found = spread.within_spread(actual, expected, runs, arithmetic.noise)
        phrase = f"the spread of its own runs of this {arithmetic.name} model"
        return Verdict(Rule(f"{arithmetic.name} spread", phrase), found)

    def _is_labels(self, position: int, expected: Array) -> bool:
        """Integers name things, except for the bytes in which a quantised model gives amounts."""
        is_steps = self._kind.arithmetic == QUANTISED and expected.dtype.name in ("int8", "uint8")
        return not is_floats(expected) and (position in self._kind.labelled or not is_steps)


def _first_to_pass(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the last if none passes."""
    for verdict in verdicts:
        if verdict.problem is None:
            break
    return verdict


def _are_comparable(actual: Any, expected: Any) -> bool:
    return _is_numbers(actual) and _is_numbers(expected) and is_alike(actual, expected)


def _batch(feeds: Feeds) -> int:
    """Return the length of the largest feed. One of three axes is taken for a single image."""
    largest = max((x for x in feeds.values() if _is_numbers(x)), key=np.size, default=np.zeros(1))
    return len(largest) if largest.ndim not in (0, 3) else 1


def _is_numbers(output: Any) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind in "fiub"


def _compare_items(actual: Any, expected: Any) -> Comparison:
    """Apply the contract to a tensor, or to each item of a sequence or a map."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return Comparison("the keys differ")
        return compare([actual[key] for key in expected], list(expected.values()))
    if not (isinstance(actual, list) and isinstance(expected, list)):
        return compare(actual, expected)
    if len(actual) != len(expected):
        return Comparison(f"got {len(actual)} items, expected {len(expected)}")
    return max(
        map(_compare_items, actual, expected),
        key=lambda found: (found.problem is not None, found.share_of_bound),
        default=Comparison(None, 0, 0),
    )

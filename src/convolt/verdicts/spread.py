"""Judge one output by how far the peer's own runs of it lie apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.accuracy import Comparison, Errors, hold_to, measure

Array = NDArray[Any]

MARGIN = 2
"""A sound engine is one more such run, so its error is about as large as the spread."""

_PEAK_OVER_NORM = 2  # the largest error is a larger share than the norm's
_WIDEST = 0.5  # a peer that strays further proves nothing, and would let a result of zeros pass
_TIED_LABELS = 1e-4


def within_spread(
    actual: Array, expected: Array, others: Sequence[Array], noise: float
) -> Comparison:
    """Bound both errors by the spread, or by the share of noise if that is more."""
    errors = measure(actual, expected)
    if isinstance(errors, Comparison):
        return errors
    measured = (measure(other, expected) for other in others)
    spread = [found for found in measured if isinstance(found, Errors)]
    largest = MARGIN * max((found.largest for found in spread), default=0)
    norm = MARGIN * max((found.norm for found in spread), default=0)
    step = float(expected.dtype.kind in "iu")
    return hold_to(
        errors,
        max(largest, _PEAK_OVER_NORM * noise * errors.reference_largest, step),
        max(min(norm, _WIDEST * errors.reference_norm), noise * errors.reference_norm),
    )


def within_tolerance(actual: Array, expected: Array, tolerance: float) -> Comparison:
    errors = measure(actual, expected)
    if isinstance(errors, Comparison):
        return errors
    return hold_to(errors, tolerance * errors.reference_largest, math.inf)


def labels_within_spread(
    actual: Array, expected: Array, others: Sequence[Array], noise: float
) -> Comparison:
    """Labels have no distance, so count those that differ."""
    spread = [np.count_nonzero(x != expected) for x in others if x.shape == expected.shape]
    share = min(MARGIN * max(spread, default=0) / expected.size, _WIDEST)
    return labels_within(actual, expected, max(share, noise, _TIED_LABELS))


def labels_within(actual: Array, expected: Array, share: float) -> Comparison:
    wrong, allowed = np.count_nonzero(actual != expected), round(share * expected.size, 6)
    problem = f"{wrong} of {expected.size} values differ, above {math.floor(allowed)}"
    return Comparison(problem if wrong > allowed else None, math.nan, wrong / max(allowed, 1))

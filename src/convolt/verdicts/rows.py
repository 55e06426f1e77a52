"""Pair the rows of two results of a detector, in whatever order they come."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.accuracy import is_floats

Array = NDArray[Any]
Table = Sequence[Array]
"""Outputs with an entry per row along their first axis, such as boxes, labels and scores."""

_SMALLEST_REACH = 1e-5


class Matcher:
    """Two rows are the same if each number is within a share of its column's largest."""

    def __init__(self, reference: Table, share: float) -> None:
        self._reaches = [_reach(column, share) for column in reference]

    def pairs(self, first: Table, second: Table) -> dict[int, int]:
        """Return the row of second for each row of first that has one. The nearest go first."""
        parts = zip(map(_flat, first), map(_flat, second), self._reaches, strict=True)
        # Narrow outputs rule out most pairs before the masks are looked at.
        narrow_first = sorted(parts, key=lambda part: part[0].shape[1])
        found = []
        for row in range(len(first[0])):
            others, distances = np.arange(len(second[0])), np.zeros(len(second[0]))
            for left, right, reach in narrow_first:
                distances = np.maximum(distances, _distances(left[row], right[others], reach))
                others, distances = others[distances <= 1], distances[distances <= 1]
            found += [(far, row, int(other)) for far, other in zip(distances, others, strict=True)]
        pairs, taken = {}, set()
        for _, row, other in sorted(found):
            if row not in pairs and other not in taken:
                pairs[row] = other
                taken.add(other)
        return pairs

    def keeps_order(self, table: Table, runs: Sequence[Table]) -> bool:
        """Return whether the scores by which the peer always sorts its rows descend here too."""
        for index, (column, reach) in enumerate(zip(table, self._reaches, strict=True)):
            steps = np.concatenate([np.diff(_flat(run[index]), axis=0) for run in runs])
            is_sorted = (steps <= 0).all(axis=0) & (steps < 0).any(axis=0)
            numbers = _flat(column)
            rise = numbers - np.minimum.accumulate(numbers, axis=0)
            if is_floats(column) and column.ndim <= 2 and (rise > 2 * reach)[:, is_sorted].any():
                return False
        return True


def _flat(column: Array) -> Array:
    return column.reshape(len(column), math.prod(column.shape[1:])).astype(np.float64)


def _reach(column: Array, share: float) -> Array:
    """One output may hold pixels, scores and classes side by side, so each has its own size."""
    if not is_floats(column):
        return np.array(0.5)
    sizes = np.abs(np.nan_to_num(_flat(column), posinf=0, neginf=0))
    axis = 0 if column.ndim <= 2 else None
    reach = share * sizes.max(axis=axis, initial=0) + _SMALLEST_REACH
    is_classes = (sizes == sizes.round()).all(axis=axis)
    return np.asarray(np.where(is_classes, np.minimum(reach, 0.5), reach))


def _distances(row: Array, others: Array, reach: Array) -> Array:
    with np.errstate(invalid="ignore"):
        gaps = np.abs(others - row) / reach
    is_same = (others == row) | (np.isnan(others) & np.isnan(row))
    return np.asarray(np.where(is_same, 0, gaps).max(axis=1, initial=0))

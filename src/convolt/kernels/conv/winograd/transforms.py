"""The matrices of Winograd's F(m, r), built from interpolation points, and code that applies them.

With the points p and infinity: outputs = A @ ((G @ filter) * (B @ inputs)).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from convolt.codegen import Vec

Matrix = NDArray[np.float64]
_Points = dict[int, tuple[float, ...]]

# Those besides 0, by the size of the tile. All are exact in binary, and lie around 1 to keep the
# transforms' gain, and with it the rounding error, low.
_POINTS = {3: (1.0,), 4: (1.0, -1.0), 6: (0.625, -0.625, 1.5, -1.5)}
_WHOLE_POINTS = _POINTS | {6: (1.0, -1.0, 2.0, -2.0)}
_WHOLE_FILTER_GAIN = 12  # on both axes, that leaves room in int16 to add a weight to an input


class Transforms(NamedTuple):
    inputs: Matrix
    filters: Matrix
    outputs: Matrix
    multiple: int = 1
    """How many times too large the outputs come out."""


@functools.cache
def transforms(outputs: int, taps: int, stride: int = 1, is_whole: bool = False) -> Transforms:
    """Return B, G and A of F(outputs, taps), of whole numbers if that is asked for."""
    matrices = _transforms(outputs, taps, stride, _WHOLE_POINTS if is_whole else _POINTS)
    return _scaled_to_whole(matrices) if is_whole else matrices


def _scaled_to_whole(matrices: Transforms) -> Transforms:
    """Clear G's fractions. What would make one of its rows too large goes to A's column."""
    multiple = math.lcm(
        *(Fraction(x).limit_denominator().denominator for x in matrices.filters.flat)
    )
    filters = np.rint(matrices.filters * multiple).astype(int)
    common, gains = np.gcd.reduce(filters, 1), abs(filters).sum(1)
    moved = np.array(
        [
            next(
                n
                for n in range(1, most + 1)
                if most % n == 0 and (gain <= n * _WHOLE_FILTER_GAIN or n == most)
            )
            for most, gain in zip(common, gains, strict=True)
        ]
    )
    return Transforms(matrices.inputs, filters / moved[:, None], matrices.outputs * moved, multiple)


def _transforms(outputs: int, taps: int, stride: int, choices: _Points) -> Transforms:
    if outputs == 1 or taps == 1:
        return Transforms(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    if stride > 1:
        return _by_phases(outputs, taps, stride, choices)
    size = outputs + taps - 1
    points = [0.0, *choices[size]]
    spread, gains = np.zeros((size, size)), np.ones(size)
    for row, point in enumerate(points):
        others = polyfromroots([other for other in points if other != point])
        spread[row, :-1], gains[row] = others, polyval(point, others)
    spread[-1] = polyfromroots(points)

    def evaluation(length: int) -> Matrix:
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    return Transforms(spread, evaluation(taps) / gains[:, None], evaluation(outputs).T)


def _by_phases(outputs: int, taps: int, stride: int, choices: _Points) -> Transforms:
    """Every stride-th tap, on every stride-th input, is a shorter filter with stride 1."""
    inputs, filters = np.eye((outputs - 1) * stride + taps), np.eye(taps)
    phases = [
        _transforms(outputs, len(filters[first::stride]), 1, choices) for first in range(stride)
    ]
    return Transforms(
        np.vstack([phase.inputs @ inputs[first::stride] for first, phase in enumerate(phases)]),
        np.vstack([phase.filters @ filters[first::stride] for first, phase in enumerate(phases)]),
        np.hstack([phase.outputs for phase in phases]),
    )


def spread_inputs(matrix: Matrix, values: Sequence[Vec]) -> list[Vec]:
    """Apply B. In an even tile, the rows of p and -p differ in the sign of every other term."""
    if len(values) % 2:
        return [dot(row, values) for row in matrix]
    results = [dot(matrix[0], values)]
    for row in matrix[1:-1:2]:
        even, odd = dot(row[0::2], values[0::2]), row[1::2]
        # Every odd coefficient has the factor p, which a multiply-add applies for free.
        point = float(odd[np.flatnonzero(odd)[-1]])
        rest = dot(odd / point, values[1::2])
        results += [_add_multiple(even, point, rest), _add_multiple(even, -point, rest)]
    return [*results, dot(matrix[-1], values)]


def collect_outputs(matrix: Matrix, values: Sequence[Vec]) -> list[Vec]:
    """Apply A. Even rows need only the sum of the values at p and -p, odd rows the difference."""
    if len(values) % 2:
        return [dot(row, values) for row in matrix]
    first, *middle, last = values
    pairs = list(zip(middle[0::2], middle[1::2], strict=True))
    halves = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    return [
        dot([row[0], *row[1:-1:2], row[-1]], [first, *halves[power % 2], last])
        for power, row in enumerate(matrix)
    ]


def dot(factors: Sequence[float] | Matrix, values: Sequence[Vec]) -> Vec:
    terms = [
        (float(factor), value) for factor, value in zip(factors, values, strict=True) if factor
    ]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    if factor != 1:
        total *= factor
    for factor, value in rest:
        total = _add_multiple(total, factor, value)
    return total


def _add_multiple(total: Vec, factor: float, value: Vec) -> Vec:
    if abs(factor) == 1:
        return total + value if factor > 0 else total - value
    return value.fma(factor, total)

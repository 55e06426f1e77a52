"""The accuracy contract, by which every result is judged against a trusted reference."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@dataclass(frozen=True)
class Comparison:
    """How far a result is from its reference."""

    problem: str | None
    """Why the contract is broken, or None if it holds."""
    largest_error: float = math.nan
    share_of_bound: float = math.nan
    """The larger of the two errors over its bound. Up to 1 passes."""


class Errors(NamedTuple):
    """All that the bounds need to know of the differences, and of the reference."""

    largest: float
    norm: float
    reference_largest: float
    reference_norm: float
    elements: int


def compare(actual: ArrayLike, expected: ArrayLike) -> Comparison:
    """Check shapes, types, non-finite values and both error bounds. Other types must be equal."""
    result, reference = np.asarray(actual), np.asarray(expected)
    if is_floats(reference) or not is_alike(result, reference):
        errors = measure(result, reference)
        return errors if isinstance(errors, Comparison) else judge(errors, reference.dtype.name)
    wrong = np.count_nonzero(result != reference)
    if wrong:
        return Comparison(f"{wrong} of {reference.size} values differ")
    return Comparison(None, 0, 0)


def is_floats(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" or x.dtype.name in _ROUNDING


def is_alike(result: np.ndarray, reference: np.ndarray) -> bool:
    return result.shape == reference.shape and result.dtype == reference.dtype


def measure(result: np.ndarray, reference: np.ndarray) -> Errors | Comparison:
    """Return the errors of some numbers, or the outcome if no bound could change it."""
    if not is_alike(result, reference):
        return Comparison(
            f"got {result.dtype}{list(result.shape)}, expected "
            f"{reference.dtype}{list(reference.shape)}"
        )
    result, reference = result.astype(np.float64), reference.astype(np.float64)
    is_finite = np.isfinite(reference) & np.isfinite(result)
    if not np.array_equal(result[~is_finite], reference[~is_finite], equal_nan=True):
        return Comparison("NaN or infinity stands in other places")
    errors, sizes = np.abs(result[is_finite] - reference[is_finite]), np.abs(reference[is_finite])
    if not errors.any():
        return Comparison(None, 0, 0)
    return Errors(
        float(errors.max()), _norm(errors), float(sizes.max()), _norm(sizes), reference.size
    )


def judge(errors: Errors, dtype: str) -> Comparison:
    """Hold the finite errors of a result, whose type has this name, against both bounds."""
    # Both sides were rounded, perhaps in opposite directions.
    rounding = 2 * _ROUNDING.get(dtype, 0.0)
    return hold_to(
        errors,
        (1e-3 + rounding) * errors.reference_largest,
        (1e-4 + rounding) * errors.reference_norm,
    )


def hold_to(errors: Errors, largest_bound: float, norm_bound: float) -> Comparison:
    """Hold errors against two bounds, with a little room for results near zero."""
    largest, norm = errors.largest, errors.norm
    largest_bound += 1e-5
    norm_bound += 1e-6 * math.sqrt(errors.elements)
    problem = None
    if largest > largest_bound:
        problem = f"the largest error is {largest:.3g}, above {largest_bound:.3g}"
    elif norm > norm_bound:
        problem = f"the error's norm is {norm:.3g}, above {norm_bound:.3g}"
    return Comparison(problem, largest, max(largest / largest_bound, norm / norm_bound))


def _norm(values: np.ndarray) -> float:
    # np.linalg.norm would wake BLAS threads, which then spin during a benchmark.
    return math.sqrt(np.square(values).sum())

"""Judges take a result and what was expected, and return what is wrong, or None."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from convolt.accuracy import compare
from tests.sweep.values import is_exotic, is_float

Judge = Callable[[np.ndarray, np.ndarray], str | None]


def difference(actual, expected, judge: Judge) -> str | None:
    """Compare the structure of two results, and leave their tensors' contents to a judge."""
    if _form(actual) != _form(expected):
        return f"got {_form(actual)}, expected {_form(expected)}"
    if isinstance(expected, dict):
        actual, expected = (np.array([m[key] for key in expected]) for m in (actual, expected))
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=True)
        return next(filter(None, (difference(*pair, judge) for pair in pairs)), None)
    return None if expected is None else judge(actual, expected)


def exact(actual, expected):
    actual, expected = _plain(actual), _plain(expected)
    both_nan = (actual != actual) & (expected != expected)
    return _first_wrong(actual, expected, (actual == expected) | both_nan)


def contract(actual, expected):
    """The accuracy contract, whose bounds scale with the whole tensor."""
    if not is_float(expected.dtype) or expected.itemsize == 1:
        return exact(actual, expected)
    return compare(actual, expected).problem


def pointwise(actual, expected):
    """The accuracy contract for each element alone, so that a large one hides nothing."""
    if not is_float(expected.dtype):
        return exact(actual, expected)
    return close(1e-4 + float(ml_dtypes.finfo(expected.dtype).eps), 1e-5)(actual, expected)


def close(relative: float, absolute: float) -> Judge:
    def judge(actual, expected):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        is_right = np.isclose(actual, expected, relative, absolute, equal_nan=True)
        return _first_wrong(actual, expected, is_right)

    return judge


def one_step(actual, expected):
    """Quantised results may be one step off."""
    return (contract if is_float(expected.dtype) else close(0, 1))(actual, expected)


def within(low: float, high: float) -> Judge:
    """Return a judge for random results, which checks only their range."""

    def judge(actual, _):
        values = actual.astype(np.float64)
        is_right = np.all((low <= values) & (values <= high))
        return None if is_right else f"values lie outside [{low}, {high}]"

    return judge


def _form(value) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, dict):
        return f"a map with the keys {sorted(value)}"
    return f"a list of {len(value)}" if isinstance(value, list) else type(value).__name__


def _plain(array):
    return array.astype(np.float64) if is_exotic(array.dtype) else array


def _first_wrong(actual, expected, is_right):
    wrong = np.flatnonzero(~np.asarray(is_right))
    if not wrong.size:
        return None
    got, wanted = actual.item(wrong[0]), expected.item(wrong[0])
    return f"{wrong.size} of {actual.size} values differ: got {got!r}, expected {wanted!r}"

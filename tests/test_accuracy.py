import numpy as np
import pytest

from convolt.accuracy import compare

ONES = np.ones(10_000, np.float32)


def with_first(value):
    return np.concatenate([np.float32([value]), ONES[1:]])


@pytest.mark.parametrize(
    ("actual", "problem"),
    [
        (with_first(1.0009), None),
        (ONES * np.float32(1.00009), None),
        (with_first(1.0012), "largest error"),
        (ONES * np.float32(1.00012), "norm"),
        (with_first(np.nan), "NaN"),
        (ONES.astype(np.float64), "float64"),
        (ONES[1:], "9999"),
    ],
)
def test_each_clause_of_the_contract(actual, problem):
    found = compare(actual, ONES).problem
    assert found is None if problem is None else problem in found


def test_equal_non_finite_values_and_integers():
    assert compare(with_first(np.inf), with_first(np.inf)).problem is None
    assert compare(with_first(np.inf), with_first(-np.inf)).problem
    assert compare([10**9], [10**9 + 1]).problem

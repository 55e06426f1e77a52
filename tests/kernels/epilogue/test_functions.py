import math

import numpy as np
import pytest

from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.runtime import Tensor, run_once
from tests.support.guarded import Output, given

erf = np.vectorize(math.erf)

DEFINITIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Log1p": np.log1p,
    "Tanh": np.tanh,
    "Erf": erf,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Relu": lambda x: np.maximum(x, 0),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
}
SIZES = np.concatenate(
    [np.geomspace(1e-30, 3e38, 2000), np.linspace(0, 90, 4000), [np.inf, np.nan]]
)
POINTS = np.stack([SIZES, -SIZES]).astype(np.float32)


def evaluate(setup, formula, x):
    out = Output(*x.shape)
    return out.after(elementwise(setup, given(x), out.mapped(formula)))


@pytest.mark.parametrize("name", DEFINITIONS)
def test_function_over_the_whole_range(setup, name):
    with np.errstate(all="ignore"):
        expected = DEFINITIONS[name](POINTS.astype(np.float64)).astype(np.float32)
    tolerance = 1e-7 if name == "HardSigmoid" else 1e-36
    np.testing.assert_allclose(
        evaluate(setup, Formula().then(name), POINTS), expected, rtol=2e-6, atol=tolerance
    )


def test_gelu_over_the_whole_range(setup):
    with np.errstate(all="ignore"):
        expected = POINTS * (1 + erf(POINTS.astype(np.float64) / math.sqrt(2))) / 2
    actual = evaluate(setup, Formula().then("Gelu"), POINTS)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=3e-7)


def test_swish_over_the_whole_range(setup):
    with np.errstate(all="ignore"):
        expected = POINTS / (1 + np.exp(-POINTS.astype(np.float64)))
    actual = evaluate(setup, Formula().then("Swish"), POINTS)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-30)


def test_erf_reaches_exactly_one(setup):
    assert evaluate(setup, Formula().then("Erf"), np.float32([[3.93, 4, 1e9, -4]])).tolist() == [
        [1, 1, 1, -1]
    ]


def test_pow_with_special_bases_and_exponents(setup):
    values = np.array([0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 7.3, np.inf, -np.inf, np.nan], np.float32)
    bases, exponents = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = np.power(bases, exponents)
    actual = evaluate(setup, Formula().then("Pow", given(exponents)), bases)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_half_floats_convert_as_in_numpy(setup):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    np.testing.assert_array_equal(evaluate(setup, Formula(), halves), halves.astype(np.float32))


def test_floats_round_to_halves_as_in_numpy(setup):
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        ties = (exact[1:] + exact[:-1]) / 2
        x = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), POINTS.ravel()]
        )
        expected = x.astype(np.float16)
    out = np.zeros_like(expected)
    run_once(elementwise(setup, given(x), Formula().over(Tensor.wrap(out))))
    np.testing.assert_array_equal(out, expected)


def test_pow_is_rounded_once_over_the_whole_range(setup, rng):
    bases = np.exp(rng.standard_normal((8, 4000)) * np.geomspace(1e-6, 20, 8)[:, None])
    exponents = rng.uniform(-120, 120, bases.shape) / np.log(bases)
    bases, exponents = bases.astype(np.float32), exponents.astype(np.float32)
    with np.errstate(all="ignore"):
        expected = (bases.astype(np.float64) ** exponents).astype(np.float32)
    actual = evaluate(setup, Formula().then("Pow", given(exponents)), bases)
    np.testing.assert_allclose(actual, expected, rtol=1.2e-7, atol=1.2e-38)
    assert (actual != expected)[expected > 1.2e-38].mean() < 0.01


@pytest.mark.parametrize("name", ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan"])
def test_circular_functions_near_their_zeros_and_ends(setup, name):
    quarters = np.float32(np.arange(10**5) * np.pi / 2)
    sizes = np.concatenate([quarters, 1 - np.arange(999) / 2**24, np.linspace(0, 1, 9999)])
    x = np.float32([sizes, -sizes])
    with np.errstate(all="ignore"):
        expected = DEFINITIONS[name](x.astype(np.float64))
    actual = evaluate(setup, Formula().then(name), x)
    np.testing.assert_allclose(actual, expected, rtol=3e-7)
    assert np.signbit(actual[1, 0]) == np.signbit(expected[1, 0])


def test_the_remainder_of_floats_is_exact(setup):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 150), [0, 1, 3, 6, np.inf, np.nan]])
    x, y = np.meshgrid(*[np.float32([*sizes, *-sizes])] * 2)
    with np.errstate(all="ignore"):
        expected = np.fmod(x, y)
    np.testing.assert_array_equal(
        evaluate(setup, Formula().then("Mod", given(y), fmod=1), x), expected
    )

"""Vectors of every type, through the element-wise and reducing kernels."""

import itertools

import numpy as np
import pytest

from convolt.host.casting import converted
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.runtime import Tensor, run_once
from tests.support.graphs import Graph
from tests.support.guarded import given

INTEGERS = ["int8", "uint8", "int16", "uint32", "int32", "int64", "uint64"]
TYPES = ["bool", *INTEGERS, "float16", "float32", "float64"]


def applied(setup, formula, x, dtype):
    out = np.empty(x.shape, dtype)
    run_once(elementwise(setup, given(x), formula.over(Tensor.wrap(out))))
    return out


def extremes(rng, dtype):
    facts = np.iinfo(dtype)
    edges = np.array([facts.min, facts.max, 0, 1, facts.max - 1, -1 if facts.min else 2], dtype)
    return np.concatenate([edges, rng.integers(facts.min, facts.max, 31, dtype)])


@pytest.mark.parametrize("source", TYPES)
def test_casts_agree_with_numpy(setup, rng, source):
    x = extremes(rng, source) if source in INTEGERS else rng.uniform(0, 127, 37).astype(source)
    x[2] = 0
    with np.errstate(over="ignore"):
        for dtype in TYPES:
            np.testing.assert_array_equal(applied(setup, Formula(), x, dtype), x.astype(dtype))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_float_that_fits_no_integer_gives_the_lowest(setup, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 1e19, -2.7], np.float32)
    assert applied(setup, Formula(), x, dtype).tolist() == [np.iinfo(dtype).min] * 4 + [-2]


@pytest.mark.parametrize("dtype", INTEGERS[:-1])
def test_the_host_casts_such_floats_as_the_kernels_do(setup, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 1e19, 3e9, -3e9, 7e4, 300.5, -2.7], np.float32)
    on_host = converted(x, np.dtype(dtype), saturate=True)
    np.testing.assert_array_equal(on_host, applied(setup, Formula(), x, dtype), strict=True)


def test_the_host_casts_floats_to_all_of_uint64():
    x = np.array([1.5 * 2**63, 2.0**64, np.nan, -1, 5.5])
    expected = [3 * 2**62, 2**63, 2**63, 2**64 - 1, 5]
    assert converted(x, np.dtype("uint64"), saturate=True).tolist() == expected


def truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


EXACT = {
    "Add": lambda x, y: x + y,
    "Mul": lambda x, y: x * y,
    "Max": max,
    "Div": lambda x, y: truncated(x, y or 1),
    "Mod": lambda x, y: x % y if y else x,
    "BitwiseXor": lambda x, y: x ^ y,
}


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
@pytest.mark.parametrize("name", EXACT)
def test_integers_wrap_around_and_never_trap(setup, rng, name, dtype):
    pairs = list(itertools.product(extremes(rng, dtype).tolist()[:11], repeat=2))
    x, y = np.array(pairs, dtype).T.copy()
    expected = np.array([EXACT[name](*pair) % 2**64 for pair in pairs], np.uint64).astype(dtype)
    actual = applied(setup, Formula().then(name, given(y)), x, dtype)
    np.testing.assert_array_equal(actual, expected)


def test_operands_of_another_type_are_refused(setup):
    formula = Formula().then("Add", given(np.ones(3, np.int32)))
    with pytest.raises(TypeError, match="expected a vector of float32, got int32"):
        applied(setup, formula, np.ones(3, np.float32), np.float32)


def test_an_epilogue_may_start_in_int32_and_end_in_uint8(target):
    g = Graph()
    sums = g.feed(g.rng.integers(-(2**30), 2**30, (5, 77)).astype(np.int32))
    scaled = g.op("Mul", g.op("Cast", g.op("Add", sums, np.int32(9)), to=1), np.float32(2**-21))
    y = g.op("Cast", g.op("Clip", g.op("Round", scaled), np.float32(0), np.float32(255)), to=2)
    assert g.check(y) == ["elementwise"]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_keep_their_type(target, dtype, axis):
    g = Graph(13)
    x = (np.iinfo("int32" if dtype == "int32" else "int64").max >> 18) - g.rng.integers(
        0, 99, (37, 70)
    )
    x = x.astype(dtype)
    fed, options = g.feed(x), {"axes": [axis], "keepdims": 0}
    outputs = [
        g.op("ReduceSum", fed, np.array([axis]), keepdims=0),
        g.op("ReduceMax", g.op("Neg", fed), **options),
        g.op("ReduceMin", fed, **options),
        g.op("ArgMax", fed, axis=axis, keepdims=0),
    ]
    session = g.session(*outputs)
    expected = x.sum(axis, dtype), (-x).max(axis), x.min(axis), x.argmax(axis)
    for actual, wanted in zip(session.run(None, g.feeds), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    assert all(step.native for step in session.trace(g.feeds).steps)

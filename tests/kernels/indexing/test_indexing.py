"""The kernels that follow or find indices, between guard pages."""

import numpy as np
import pytest

from convolt.kernels.indexing.lookup import Picks, gather, scatter
from convolt.kernels.indexing.nonzero import list_true
from convolt.kernels.indexing.top_k import top_k
from convolt.kernels.running import accumulate
from convolt.runtime import Tensor, run_once
from tests.support.guarded import Output, around, fenced, given, small_integers


def rows_of(table, indices, shape):
    """Return the arguments for picking along axis 1 of a table with three axes."""
    first, step, last = table.strides
    spread = given(indices).view(shape, (0, 1, 0))
    found = Tensor.wrap(np.zeros(2, np.int64))
    return table.view(shape, (first, 0, last)), [
        Picks(spread, table.shape[1], table.shape[1], step, found)
    ]


def test_gather(setup, rng):
    indices = np.array([4, -5, 2, 2])
    for inner in [*around(setup.lanes())[1:], 2049]:
        x, out = small_integers(rng, 2, 5, inner), Output(2, 4, inner)
        call = gather(setup, *rows_of(given(x), indices, (2, 4, inner)), out.tensor)
        np.testing.assert_array_equal(out.after(call), x[:, indices])


def test_scatter(setup, rng):
    indices = np.array([4, -5, 2, 2])
    for inner in [*around(setup.lanes())[1:], 2049]:
        updates, out = small_integers(rng, 2, 4, inner), Output(2, 5, inner)
        out.array[...], expected = 1, np.ones((2, 5, inner), np.float32)
        np.add.at(expected, (slice(None), indices), updates)
        call = scatter(setup, *rows_of(out.tensor, indices, updates.shape), given(updates), "Add")
        np.testing.assert_array_equal(out.after(call), expected)


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
def test_a_bad_index_is_never_followed(setup, rng, index):
    x, out, indices = small_integers(rng, 2, 5, 3), Output(2, 5, 3), np.array([index])
    table, (picks,) = rows_of(given(x), indices, (2, 1, 3))
    assert np.isnan(out.after(gather(setup, table, [picks], out.tensor.slice(1, 0, 1)))).all()
    assert picks.found.contents()[0] == 1
    call = scatter(setup, *rows_of(out.tensor, indices, (2, 1, 3)), given(x[:, :1]), None)
    assert np.isnan(out.after(call)).all()


@pytest.mark.parametrize("count", [1, 8, 9, 300])
def test_top_k(setup, rng, count):
    for size in [count + extra for extra in (0, *around(setup.lanes()), 256, 257, 2000)]:
        ramp = np.arange(size, dtype=np.float32)
        x = np.stack(
            [ramp, -ramp, ramp // 7, 0 * ramp, rng.permutation(ramp), rng.permutation(ramp) % 5]
        )
        values, indices = Output(6, 1, count), fenced(np.zeros((6, 1, count), np.int64))
        call = top_k(setup, given(x[:, None]), values.tensor, Tensor.wrap(indices), is_largest=True)
        expected = np.argsort(-x, kind="stable")[:, :count]
        np.testing.assert_array_equal(values.after(call)[:, 0], np.take_along_axis(x, expected, 1))
        np.testing.assert_array_equal(indices[:, 0], expected, err_msg=f"{size=}")


def test_running_sums(setup, rng):
    for columns in [*around(setup.lanes(8)), 513]:
        x, out = small_integers(rng, 2, 5, columns), Output(2, 5, columns)
        call = accumulate(setup, "Add", given(x), out.tensor, is_exclusive=False)
        np.testing.assert_array_equal(out.after(call), x.cumsum(1))


def test_list_true(setup, rng):
    for columns in around(setup.lanes(1)):
        mask = rng.random((3, 2, columns)) < 0.6
        out = fenced(np.full((3, mask.sum()), -1))
        run_once(list_true(setup, given(mask), Tensor.wrap(out)))
        np.testing.assert_array_equal(out, np.nonzero(mask))

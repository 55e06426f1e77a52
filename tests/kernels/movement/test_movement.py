"""The kernels that mostly move memory: element-wise work, transposes, resize, reduce and gather."""

import itertools

import numpy as np
import pytest

from convolt.geometry import Sampling, Stretch, resize_taps
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.movement.planar_resize import resize_planar
from convolt.kernels.movement.resize import resize_channels_last
from convolt.kernels.reduce import reduce
from convolt.runtime import Tensor, run_once
from tests.support import oracles
from tests.support.guarded import Output, around, fenced, given, small_integers


@pytest.mark.parametrize("operand_shape", [(), (1, 1, -1), (1, -1, 1), (-1, -1, -1)])
def test_broadcast_arithmetic(setup, rng, operand_shape):
    for columns in [*around(setup.lanes()), 2049]:
        x, out = small_integers(rng, 2, 3, columns), Output(2, 3, columns)
        operand = small_integers(
            rng, *(n if kept < 0 else 1 for n, kept in zip(x.shape, operand_shape, strict=False))
        )
        call = elementwise(setup, given(x), out.mapped(Formula().then("Sub", given(operand))))
        np.testing.assert_array_equal(out.after(call), x - operand)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_transpose(setup, rng, order):
    for rows, columns in itertools.product(
        [3, *around(setup.lanes())], [*around(setup.lanes()), 65]
    ):
        x = small_integers(rng, 2, rows, columns)
        out, addend = Output(*x.transpose(order).shape), given(x + 1).permute(order)
        call = elementwise(
            setup, given(x).permute(order), out.mapped(Formula().then("Add", addend))
        )
        np.testing.assert_array_equal(out.after(call), (2 * x + 1).transpose(order))


def test_concat_split_and_slice_are_strided_copies(setup, rng):
    for count, step in itertools.product(around(setup.lanes()), (1, 2, -1)):
        x, out = small_integers(rng, 3, 2 * count + 1), Output(3, 2 * count)
        picked = given(x).slice(1, count if step < 0 else 1, count, step)
        actual = out.after(elementwise(setup, picked, out.mapped().sliced(1, 1, count, 2)))
        np.testing.assert_array_equal(
            actual[:, 1::2], x[:, count if step < 0 else 1 :: step][:, :count]
        )
        assert np.isnan(actual[:, ::2]).all()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "int32", "float32", "int64"])
def test_copies_keep_every_bit(setup, rng, dtype):
    x = rng.integers(0, 256, (19, 21 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    out = fenced(np.zeros((21, 19), dtype))
    call = elementwise(setup, given(x).permute((1, 0)), Formula().over(Tensor.wrap(out)))
    run_once(call)
    assert out.tobytes() == x.T.tobytes()


SAMPLINGS = [Sampling("nearest"), Sampling("linear"), Sampling("cubic", antialias=True)]


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=lambda sampling: sampling.mode)
@pytest.mark.parametrize("is_planar", [True, False])
def test_resize(setup, rng, sampling, is_planar):
    rows = resize_taps(Stretch.to_size(5, 7), sampling)
    for before, after in itertools.product((1, 9, 70), around(setup.lanes())):
        columns = resize_taps(Stretch.to_size(before, after), sampling)
        x = small_integers(rng, 2, 5, before, *([] if is_planar else [after]))
        expected = oracles.resample(oracles.resample(x, 1, rows), 2, columns)
        out, kernel = Output(*expected.shape), resize_planar if is_planar else resize_channels_last
        actual = out.after(kernel(setup, given(x), out.mapped(), rows, columns))
        np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=f"{before=} {after=}")


@pytest.mark.parametrize(
    ("sampling", "before", "after"),
    [
        (SAMPLINGS[0], (150, 20), (301, 77)),
        (SAMPLINGS[1], (150, 20), (301, 77)),  # several bands, which sample their columns first
        (SAMPLINGS[1], (301, 77), (150, 20)),
        (SAMPLINGS[1], (301, 300), (50, 33)),  # most rows are not read
        (SAMPLINGS[2], (40, 3), (90, 35)),
    ],
)
def test_resize_in_bands_and_with_gaps(setup, rng, sampling, before, after):
    rows, columns = (resize_taps(s, sampling) for s in map(Stretch.to_size, before, after))
    x = small_integers(rng, *before, 6)
    expected = oracles.resample(oracles.resample(x[..., :5], 0, rows), 1, columns)
    out = Output(*expected.shape)
    call = resize_channels_last(setup, given(x).slice(2, 0, 5), out.mapped(), rows, columns)
    np.testing.assert_allclose(out.after(call), expected, atol=1e-5)
    out, planes = Output(5, *after), np.moveaxis(x, 2, 0)[:5].copy()
    call = resize_planar(setup, given(planes), out.mapped(), rows, columns)
    np.testing.assert_allclose(out.after(call), np.moveaxis(expected, 2, 0), atol=1e-5)


@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
@pytest.mark.parametrize("axes", [(1,), (2,), (0, 1), (0, 2), (0, 1, 2)])
def test_reduce(setup, rng, reduction, axes):
    for rows, columns in itertools.product((1, 5, 259), around(setup.lanes())):
        x = small_integers(rng, 2, rows, columns) - 10
        expected = -getattr(np, reduction)(x.astype(np.float64) ** 2, axes, keepdims=True)
        out, squares = Output(*expected.shape), Formula().then("Square").over(given(x))
        call = reduce(setup, reduction, squares, out.mapped(Formula().then("Neg")), axes)
        np.testing.assert_array_equal(out.after(call), expected, err_msg=f"{rows=} {columns=}")

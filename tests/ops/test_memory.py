"""Where the operators read from and write to."""

import tracemalloc

import numpy as np
import torch

import convolt
from tests.support.arrays import normal


def test_views_dlpack_and_out():
    x = normal(2, 6, 8, 8, dtype=np.float32)
    for view in (
        x[:, ::-1, ::2],
        np.asfortranarray(x),
        np.broadcast_to(x[:1, :1], x.shape),
        x.astype(">f4"),
        torch.tensor(x),
    ):
        np.testing.assert_allclose(
            convolt.resize(view, [5, 11]),
            convolt.resize(np.array(np.asarray(view), "f", order="C"), (5, 11)),
            atol=1e-6,
        )
    expected = convolt.channel_shuffle(x, 2)
    for out in (np.empty_like(x), np.empty_like(x, order="F"), torch.empty(x.shape), x):
        convolt.channel_shuffle(x, 2, out=out)
        np.testing.assert_array_equal(out, expected)


def test_a_large_result_is_reused_only_once_nothing_sees_it():
    x = np.ones((1, 2, 2048, 2048), np.float32)
    first = convolt.channel_shuffle(x, 2)
    address, corner = first.ctypes.data, torch.from_numpy(first[0, 0, :1])
    del first
    assert convolt.channel_shuffle(2 * x, 2).ctypes.data != address
    assert (corner == 1).all()
    del corner
    assert address in [
        result.ctypes.data for result in [convolt.channel_shuffle(x, 2) for _ in range(2)]
    ]


def test_extra_memory_does_not_grow_with_the_image():
    x, w = np.zeros((1, 32, 700, 700), np.float32), normal(32, 32, 3, 3, dtype=np.float32)
    out = convolt.conv(x[:, :, :40], w, padding=1).repeat(18, 2)[:, :, :700].copy()
    tracemalloc.start()
    convolt.conv(x, w, padding=1, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 8

"""Calls recorded from MXNet 1.9.1 and Paddle 3.3.1, on random inputs."""

import numpy as np
import pytest

from convolt.compat import mxnet
from tests.support.recordings import CALLS


@pytest.mark.parametrize("call", CALLS)
def test_recorded_call(call):
    call.check_arrays()
    call.check_tensors("cpu")


def test_mxnet_sizes():
    x = np.arange(20, dtype=np.float32).reshape(1, 1, 2, 10)
    assert mxnet.BilinearResize2D(x, height=5, width=3, scale_width=0.7).shape == (1, 1, 5, 7)
    assert mxnet.BilinearResize2D(x, height=1, width=40_000)[0, 0, 0, [0, -1]] == pytest.approx(
        [0, 9], abs=1e-5
    )
    assert mxnet.BilinearResize2D(x, align_corners=False).item() == 0

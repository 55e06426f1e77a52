"""Channel shuffle on arrays."""

import numpy as np
import pytest

import convolt
from tests.support.arrays import RNG


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "int64", "float64"])
def test_channel_shuffle_and_back(target, dtype):
    x = RNG.integers(0, 256, (2, 3, 4, 60 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    y = convolt.channel_shuffle(x, 3, channels_last=True)
    assert y.tobytes() == x.reshape(2, 3, 4, 3, 20).swapaxes(3, 4).tobytes()
    assert convolt.channel_shuffle_grad(y, 3, channels_last=True).tobytes() == x.tobytes()

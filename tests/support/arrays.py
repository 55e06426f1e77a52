"""Random arrays, and the test of a gradient by its definition."""

import numpy as np
import pytest

RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float64):
    return RNG.standard_normal(shape).astype(dtype)


def are_adjoint(y, dy, x, dx):
    return np.vdot(y, dy) == pytest.approx(np.vdot(x, dx), rel=1e-9, abs=1e-9)

"""`RunOptions.terminate` stops a run under way, wherever its time goes."""

import numpy as np
import pytest

import convolt
from convolt.testing import floats
from tests.support.graphs import parsed


class SetAfter:
    """Options whose flag is set once it has been read so often, which needs no clock."""

    def __init__(self, readings):
        self.left = readings

    @property
    def terminate(self):
        self.left -= 1
        return self.left < 0


@pytest.mark.parametrize("body", ["(bool c, float[1] a) {}", "(bool c, float[1] z) { z = Neg(a) }"])
def test_a_loop(body):
    session = convolt.InferenceSession(
        parsed(f"""g (float[1] x, int64 n) => (float[1] y) <bool yes = {{1}}> {{
            y = Loop<body = b (int64 i, bool c, float[1] a) => {body}>(n, yes, x) }}""")
    )
    with pytest.raises(convolt.TerminatedError, match=r"Loop node.*terminate"):
        session.run(None, {"x": floats(1), "n": np.array(10_000)}, SetAfter(100))
    assert session.run(None, {"x": floats(1), "n": np.array(2)}, convolt.RunOptions()) == [1]


@pytest.mark.parametrize("threads", [1, 2])
def test_one_long_native_stage(threads):
    session = convolt.InferenceSession(
        parsed("g (float[N, N] x) => (y) { a = MatMul(x, x)  b = MatMul(a, x)  y = MatMul(b, x) }"),
        threads=threads,
    )
    # Outside native work, a run of one stage reads the flag three times.
    with pytest.raises(convolt.TerminatedError):
        session.run(None, {"x": np.eye(2048, dtype=np.float32)}, SetAfter(3))
    x = np.eye(256, dtype=np.float32)
    np.testing.assert_array_equal(session.run(None, {"x": 2 * x})[0], 16 * x)

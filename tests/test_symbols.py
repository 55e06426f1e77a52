"""A symbol's record repeats its arithmetic, or else its use is refused."""

import functools
import math

import numpy as np
import pytest

from convolt.symbols import EscapeError, Tape, cached


@pytest.mark.parametrize(
    "use",
    [
        *(
            int,
            float,
            hash,
            lambda x: x * 2**52,
            lambda x: x // 0.5,
            lambda x: x * np.float32(1),
            str,
            range,
            math.sqrt,
            np.array,
            np.zeros,
            "{:,}".format,
        ),
        *(lambda x: [0] * x, lambda x: (1, 2, 3)[x], lambda x: np.array([x])),
        *(lambda x: np.ones(2) * x, lambda x: x == np.ones(1), functools.cache(abs)),
    ],
)
def test_what_would_lose_track_of_a_symbol_is_refused(use):
    tape = Tape()
    with tape.recording({}), pytest.raises(EscapeError):
        use(tape.variable(2))


def test_a_symbol_takes_no_arithmetic_outside_a_recording():
    with pytest.raises(EscapeError):
        assert Tape().variable(2) > 1


def test_a_cache_keeps_no_symbols():
    tape, doubled = Tape(), cached(8)(lambda sizes: 2 * sizes[0])
    with tape.recording({}):
        assert isinstance(result := doubled((tape.variable(3),)), int)
    assert type(result) is not int
    assert type(doubled((3,))) is int

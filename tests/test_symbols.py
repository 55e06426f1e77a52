"""A symbol's record repeats its arithmetic, or else its use is refused."""

import functools
import math

import numpy as np
import pytest

from convolt.symbols import EscapeError, Tape, cached, least, operations_for, value_of


def formula(x, y):
    tiles = -(-x * y // 7)
    share, rest = divmod(tiles * 1 + 0, 3)
    cost = 1.5 * share / (1 + abs(rest - y)) + 100 % (x + 1) + 90 // (y + 1) + 2 / (x + 1)
    return (round(cost) if max(x, y) > 10 and rest else 4 - x * 0 - y) + least(x, y)


def test_a_record_is_right_wherever_its_guards_hold():
    tape, guards = Tape(), {}
    x, y = tape.variable(12), tape.variable(4)
    with tape.recording(guards):
        result = formula(x, y)
    expected = [tape.values[slot] for slot in guards]
    operations, holding = operations_for([result, *guards.values()], set()), 0
    for tape.values[x.slot], tape.values[y.slot] in np.ndindex(30, 30):
        tape.replay(operations)
        if [tape.values[slot] for slot in guards] == expected:
            holding += 1
            assert value_of(result) == formula(value_of(x), value_of(y))
    assert 200 < holding < 450


@pytest.mark.parametrize(
    "use",
    [
        *(int, float, hash, str, range, math.sqrt, np.array, np.zeros, "{:,}".format),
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

"""Generated code repeats a record's arithmetic as Python does it, or else declines."""

import itertools

import pytest

from convolt.plan.replay.walker import Route, Walker
from convolt.symbols import OutOfBoundsError, Tape, least, most, operations_for, value_of


def formula(x, y):
    tiles = -(-x * y // 7)
    share, rest = divmod(tiles * 1 + 0, -3)
    cost = 1.1 * share / (0.5 + abs(rest - y)) + 100 % (x * x + 1) + 90 // (2 * y + 1) + x / 3
    chosen = cost if max(x, y) > 10 and rest and x <= y * y else 4 - x * 0 - y
    return chosen + least(x, y) * most(x, 2.5)


def recorded(function, *values):
    """Return what gives the function's result on other values, or None if a guard fails."""
    tape, guards = Tape(), {}
    symbols, walker = list(map(tape.variable, values)), Walker(tape, parts=1)
    with tape.recording(guards):
        result = function(*symbols)
    route = Route(0, 1, [2 * slot + bool(tape.numbers[slot]) for slot in guards])
    walker.store(0, operations_for([result, *guards.values()], set()), [route])
    walker.store(1, [], [])

    def replay(*others):
        tape.assign(symbols, others)
        return value_of(result) if walker.walk(0)[0] else None

    return replay


@pytest.mark.parametrize("first", [(12, 4), (-5, -9)])
def test_a_record_is_right_wherever_its_guards_hold(first):
    replay = recorded(formula, *first)
    results = {pair: replay(*pair) for pair in itertools.product(range(-20, 20), repeat=2)}
    holding = {pair: result for pair, result in results.items() if result is not None}
    assert 50 < len(holding) < 800
    assert holding == {pair: formula(*pair) for pair in holding}


def test_large_integers_are_exact_or_declined():
    replay = recorded(lambda x, y: (x * x - 1) // y, 5, 2)
    assert replay(2**26 - 1, 2**26 - 1) == 2**26 - 2
    for pair in ((2**26, 3), (5, 0), (1, 0), (2**60, 1)):
        with pytest.raises(OutOfBoundsError):
            replay(*pair)

"""Circular functions of float32 vectors, over the whole range and without branches."""

from __future__ import annotations

import math

from convolt.codegen.elementary import fit, polynomial
from convolt.codegen.types import FLOAT64
from convolt.codegen.vectors import Vec

_TURNS_PER_RADIAN, _BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410, 192
_PIECE_BITS = 29  # with a float32's 24, a product fits a float64
_EXACT_PIECES = 4


def sin(x: Vec) -> Vec:
    return x.equals(0).select(x, _sine(_turns(x)).cast(x.dtype))


def cos(x: Vec) -> Vec:
    return _cosine(_turns(x)).cast(x.dtype)


def tan(x: Vec) -> Vec:
    turns = _turns(x)
    return x.equals(0).select(x, (_sine(turns) / _cosine(turns)).cast(x.dtype))


def atan(x: Vec) -> Vec:
    return _angle(abs(x), x.like(1)).intrinsic("copysign", x)


def asin(x: Vec) -> Vec:
    return _angle(abs(x), _other_side(x)).intrinsic("copysign", x)


def acos(x: Vec) -> Vec:
    angle = _angle(_other_side(x), abs(x))
    return (x < 0).select(math.pi - angle, angle)


def _turns(x: Vec) -> Vec:
    """Return an angle as -1/2 to 1/2 turns, in float64. Each exact product sheds whole turns."""
    wide, rest, fractions = x.cast(FLOAT64), _TURNS_PER_RADIAN, []
    for number in range(1, _EXACT_PIECES + 2):
        lower = rest % 2 ** (_BITS - number * _PIECE_BITS) if number <= _EXACT_PIECES else 0
        fractions.append(_fraction(wide * ((rest - lower) / 2**_BITS)))
        rest = lower
    return _fraction(sum(fractions[1:], fractions[0]))


def _fraction(x: Vec) -> Vec:
    return x - x.intrinsic("roundeven")


def _sine(turns: Vec) -> Vec:
    folded = abs(turns).at_most(0.5 - abs(turns))
    return _near_sine(folded.intrinsic("copysign", turns))


def _cosine(turns: Vec) -> Vec:
    return _near_sine(0.25 - abs(turns))


def _near_sine(turns: Vec) -> Vec:
    """For up to a quarter turn either way."""
    return turns * polynomial(fit(_sine_slope, (0, 1 / 16), 5), turns * turns)


def _sine_slope(square: float) -> float:
    return math.sin(math.tau * math.sqrt(square)) / math.sqrt(square)


def _other_side(x: Vec) -> Vec:
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


def _angle(rise: Vec, run: Vec) -> Vec:
    """Return atan(rise / run), where neither is negative."""
    is_steep = rise > run
    ratio = is_steep.select(run, rise) / is_steep.select(rise, run)
    square = ratio * ratio
    angle = (ratio * square).fma(polynomial(fit(_atan_bend, (0, 1), 8), square), ratio)
    return is_steep.select(math.pi / 2 - angle, angle)


def _atan_bend(square: float) -> float:
    return (math.atan(math.sqrt(square)) / math.sqrt(square) - 1) / square

"""Run-time integers and truth values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NoReturn, Self, TypeVar

from llvmlite import ir

from convolt.codegen.emitter import Emitter
from convolt.codegen.types import BIT, I64

_V = TypeVar("_V", bound="Emitted")


class Emitted:
    """Something that the generated code computes."""

    def __init__(self, emitter: Emitter, value: ir.Value) -> None:
        self.emitter = emitter
        self.value = value

    def __bool__(self) -> NoReturn:
        raise TypeError("a run-time value has no truth while generating code; use Builder.when")

    def rebound(self, value: ir.Value) -> Self:
        """Return a value of the same kind that wraps other LLVM code."""
        return type(self)(self.emitter, value)


class Bool(Emitted):
    """A run-time condition."""

    def __and__(self, other: Bool) -> Bool:
        return self.rebound(self.emitter.ir.and_(self.value, other.value))

    def __or__(self, other: Bool) -> Bool:
        return self.rebound(self.emitter.ir.or_(self.value, other.value))

    def __invert__(self) -> Bool:
        return self.rebound(self.emitter.ir.xor(self.value, BIT(1)))

    def as_int(self) -> Int:
        return Int(self.emitter, self.emitter.ir.zext(self.value, I64))

    def select(self, chosen: _V, otherwise: _V) -> _V:
        """Return one of two values, without a branch."""
        return chosen.rebound(self.emitter.ir.select(self.value, chosen.value, otherwise.value))


class Int(Emitted):
    """A run-time 64-bit integer. Division and remainder need non-negative operands."""

    def __add__(self, other: Index) -> Int:
        return self if _is(other, 0) else self._combine("add", other)

    def __sub__(self, other: Index) -> Int:
        return self if _is(other, 0) else self._combine("sub", other)

    def __rsub__(self, other: int) -> Int:
        return self.rebound(I64(other)) - self

    def __mul__(self, other: Index) -> Int:
        return self if _is(other, 1) else self._combine("mul", other)

    def __floordiv__(self, other: Index) -> Int:
        return self if _is(other, 1) else self._combine("udiv", other)

    def __mod__(self, other: Index) -> Int:
        return self._combine("urem", other)

    def __or__(self, other: Index) -> Int:
        return self._combine("or_", other)

    def __and__(self, other: Index) -> Int:
        return self._combine("and_", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Index) -> Bool:
        return self._compare("<", other)

    def __le__(self, other: Index) -> Bool:
        return self._compare("<=", other)

    def __gt__(self, other: Index) -> Bool:
        return self._compare(">", other)

    def __ge__(self, other: Index) -> Bool:
        return self._compare(">=", other)

    def equals(self, other: Index) -> Bool:
        return self._compare("==", other)

    def within(self, size: Index) -> Bool:
        """Return whether 0 <= self < size."""
        return Bool(self.emitter, self.emitter.ir.icmp_unsigned("<", self.value, word(size)))

    def count_ones(self) -> Int:
        return self.rebound(self.emitter.ir.ctpop(self.value))

    def at_most(self, limit: Index) -> Int:
        return (self < limit).select(self, self.rebound(word(limit)))

    def at_least(self, limit: Index) -> Int:
        return (self > limit).select(self, self.rebound(word(limit)))

    def _combine(self, instruction: str, other: Index) -> Int:
        return self.rebound(getattr(self.emitter.ir, instruction)(self.value, word(other)))

    def _compare(self, relation: str, other: Index) -> Bool:
        return Bool(self.emitter, self.emitter.ir.icmp_signed(relation, self.value, word(other)))


Index = Int | int

_Count = TypeVar("_Count", Int, int)

_constant = functools.lru_cache(maxsize=4096, typed=True)(I64)


def word(index: Index) -> ir.Value:
    """Return the LLVM value of a run-time or constant integer."""
    return index.value if isinstance(index, Int) else _constant(index)


def ceil_div(dividend: _Count, divisor: _Count | int) -> _Count:
    """Divide non-negative integers, at run time or now, rounding up."""
    return (dividend + divisor - 1) // divisor


def product_of(factors: Sequence[Int]) -> Int:
    """Multiply one or more integers."""
    return functools.reduce(operator.mul, factors)


def every(conditions: Iterable[Bool]) -> Bool:
    """Return whether all of one or more conditions hold."""
    return functools.reduce(operator.and_, conditions)


def some(conditions: Iterable[Bool]) -> Bool:
    """Return whether any of one or more conditions holds."""
    return functools.reduce(operator.or_, conditions)


def unravel(index: Int, shape: Sequence[Index]) -> list[Int]:
    """Return the coordinates of a flat row-major index."""
    if not shape:
        return []
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size)
        index //= size
    return [index, *reversed(coordinates)]


def _is(index: Index, number: int) -> bool:
    return isinstance(index, int) and index == number

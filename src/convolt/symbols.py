"""Numbers that note what is computed from them, so that it can be repeated on other numbers.

Arithmetic on a `Symbol` gives another. A comparison gives a plain answer, and leaves a guard: the
same code takes the same path wherever all its guards hold. Any other use would lose track of the
number, and so raises `EscapeError`.
"""

from __future__ import annotations

import functools
import operator
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, Never, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

_T = TypeVar("_T")
_Number = TypeVar("_Number", bound=float)
_P = ParamSpec("_P")

BOUND = 2**52
"""Slots hold float64. Below this size, its arithmetic on integers is that of Python's."""


class Operator(IntEnum):
    MUL, ADD, SUB, FLOOR_DIV, LESS, EQUAL, LESS_OR_EQUAL, DIV, MIN, MAX = range(10)


_FUNCTIONS: Sequence[Callable[[Any, Any], float]] = (
    *(operator.mul, operator.add, operator.sub, operator.floordiv),
    *(operator.lt, operator.eq, operator.le, operator.truediv, min, max),
)


class Operation(NamedTuple):
    """All but the first are slots."""

    operator: Operator
    result: int
    first: int
    second: int


Guards = dict[int, "Symbol"]
"""By slot, the comparisons whose answers were looked at."""


class EscapeError(Exception):
    """A symbol was used in a way that cannot be recorded."""


class OutOfBoundsError(Exception):
    """A number is too large for a slot."""


class Tape:
    """The slots of some symbols. Equal expressions share one. It is for one thread at a time."""

    def __init__(self) -> None:
        self.numbers = array("d")
        self._known: dict[Hashable, Symbol] = {}
        self._guards: Guards | None = None
        self._is_open = False

    @contextmanager
    def recording(self, guards: Guards) -> Iterator[None]:
        """Collect guards. Unless this or `opened` is in force, symbols take no arithmetic."""
        self._guards = guards
        try:
            yield
        finally:
            self._guards = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Let arithmetic on symbols give plain numbers, for work that will not be replayed."""
        self._is_open = True
        try:
            yield
        finally:
            self._is_open = False

    def variable(self, value: float) -> Symbol:
        """Return a symbol to which its owner will `assign` other values."""
        symbol = self._new(int if isinstance(value, int | np.integer) else float)
        self.assign([symbol], [value])
        return symbol

    def assign(self, symbols: Iterable[Symbol], values: Iterable[float]) -> None:
        numbers = self.numbers
        for symbol, value in zip(symbols, values, strict=True):
            if not -BOUND < value < BOUND:
                raise OutOfBoundsError
            numbers[symbol.slot] = value

    def apply(self, function: Operator, first: Any, second: Any) -> Any:
        value = _FUNCTIONS[function](value_of(first), value_of(second))
        if self._is_open:
            return value
        if self._guards is None:
            raise EscapeError
        x, y = self._symbol(first), self._symbol(second)
        is_whole = x.kind is y.kind is int
        if not -BOUND < value < BOUND or (function is Operator.FLOOR_DIV and not is_whole):
            raise EscapeError
        if (symbol := self._known.get(key := (function, x.slot, y.slot))) is None:
            symbol = self._new(int if is_whole and function is not Operator.DIV else float)
            symbol.source = function, x, y
            self._known[key] = symbol
        self.numbers[symbol.slot] = value
        return symbol

    def guard(self, function: Operator, first: Any, second: Any) -> bool:
        """Return the answer of a comparison."""
        symbol = self.apply(function, first, second)
        if self._guards is not None:
            self._guards[symbol.slot] = symbol
        return bool(value_of(symbol))

    def check_finished(self) -> None:
        """A record in progress would lose track of values that are read without a guard."""
        if self._guards is not None:
            raise EscapeError

    def _symbol(self, operand: Any) -> Symbol:
        if type(operand) is Symbol:
            return operand
        if (symbol := self._known.get(key := (_kind(operand) is int, operand))) is None:
            symbol = self._new(_kind(operand))
            self.numbers[symbol.slot] = operand
            self._known[key] = symbol
        return symbol

    def _new(self, kind: type) -> Symbol:
        self.numbers.append(0)
        return Symbol(self, len(self.numbers) - 1, kind)


def _kind(number: object) -> type:
    if isinstance(number, int | np.int64):
        return int
    if isinstance(number, float):
        return float
    raise EscapeError


def _arithmetic(function: Operator, *, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    # These rules keep strides and offsets plain wherever they do not depend on the symbol.
    neutral = {Operator.ADD: 0, Operator.MUL: 1}.get(function)
    if not is_reflected:
        neutral = {Operator.SUB: 0, Operator.FLOOR_DIV: 1}.get(function, neutral)

    def method(self: Symbol, other: Any) -> Any:
        if type(other) is int and self.kind is int:
            if other == neutral:
                return self
            if other == 0 and function is Operator.MUL:
                return 0
        _kind(other)
        return self.tape.apply(function, *((other, self) if is_reflected else (self, other)))

    return method


class Symbol:
    """Stands for the integer or float in a slot of its tape."""

    __slots__ = ("kind", "slot", "source", "tape")

    def __init__(self, tape: Tape, slot: int, kind: type) -> None:
        self.tape, self.slot, self.kind = tape, slot, kind
        self.source: tuple[Operator, Symbol, Symbol] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance` answer as for the number, so that no code takes another path."""
        return self.kind

    def __eq__(self, other: object) -> bool:
        if other is None or isinstance(other, str | tuple):
            return False
        _kind(other)
        return self.tape.guard(Operator.EQUAL, self, other)

    def __lt__(self, other: object) -> bool:
        return self.tape.guard(Operator.LESS, self, other)

    def __le__(self, other: object) -> bool:
        return self.tape.guard(Operator.LESS_OR_EQUAL, self, other)

    def __gt__(self, other: object) -> bool:
        return self.tape.guard(Operator.LESS, other, self)

    def __ge__(self, other: object) -> bool:
        return self.tape.guard(Operator.LESS_OR_EQUAL, other, self)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def _escape(self, *_: object, **__: object) -> Never:
        raise EscapeError

    # A symbol that could be hashed might outlive its value in some cache.
    __index__ = __int__ = __float__ = __hash__ = __repr__ = __format__ = __array__ = _escape
    __array_ufunc__ = None

    __add__, __radd__ = _arithmetic(Operator.ADD), _arithmetic(Operator.ADD, is_reflected=True)
    __sub__, __rsub__ = _arithmetic(Operator.SUB), _arithmetic(Operator.SUB, is_reflected=True)
    __mul__, __rmul__ = _arithmetic(Operator.MUL), _arithmetic(Operator.MUL, is_reflected=True)
    __floordiv__ = _arithmetic(Operator.FLOOR_DIV)
    __rfloordiv__ = _arithmetic(Operator.FLOOR_DIV, is_reflected=True)
    __truediv__ = _arithmetic(Operator.DIV)
    __rtruediv__ = _arithmetic(Operator.DIV, is_reflected=True)


def is_symbol(value: object) -> bool:
    return type(value) is Symbol


def value_of(number: Any) -> Any:
    """Return what a symbol stands for now, and leave no guard. Anything else is returned."""
    return number.kind(number.tape.numbers[number.slot]) if type(number) is Symbol else number


def values_of(numbers: Iterable[Any]) -> list[Any]:
    return [x.kind(x.tape.numbers[x.slot]) if type(x) is Symbol else x for x in numbers]


def fixed(number: int) -> int:
    """Return a plain value, under a guard. It is for those that take only a few values."""
    value: int = value_of(number)
    return value if number == value else number


def least(first: _Number, second: _Number) -> _Number:
    """Return `min`, without a guard on which one that is."""
    return _chosen(Operator.MIN, first, second)


def most(first: _Number, second: _Number) -> _Number:
    return _chosen(Operator.MAX, first, second)


def _chosen(function: Operator, first: _Number, second: _Number) -> _Number:
    for operand in cast("Any", (first, second)):
        if type(operand) is Symbol:
            return cast("_Number", operand.tape.apply(function, first, second))
    return cast("_Number", _FUNCTIONS[function](first, second))


def cached(size: int) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Return an `lru_cache` that steps aside for arguments that hold symbols."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        remembering = cast("Callable[_P, _T]", functools.lru_cache(size)(function))

        @functools.wraps(function)
        def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
            try:
                return remembering(*arguments, **keywords)
            except EscapeError:
                return function(*arguments, **keywords)

        return call

    return decorate


def operations_for(wanted: Iterable[object], done: set[int]) -> list[Operation]:
    """Return what computes the symbols among the wanted, but for slots that are done. Adds them."""
    operations = []
    pending = [item for item in wanted if type(item) is Symbol]
    while pending:
        symbol = pending.pop()
        if symbol.source is not None and symbol.slot not in done:
            done.add(symbol.slot)
            function, first, second = symbol.source
            operations.append(Operation(function, symbol.slot, first.slot, second.slot))
            pending += first, second
    return sorted(operations, key=operator.itemgetter(1))


class Numbers:
    """An array in which some elements may be symbols of one tape."""

    def __init__(self, items: Sequence[Any], dtype: DTypeLike) -> None:
        places = [place for place, item in enumerate(items) if type(item) is Symbol]
        plain = list(items)
        for place in places:
            plain[place] = 0
        self._plain, self._places = np.array(plain, dtype), np.array(places, np.intp)
        self._slots = np.array([items[place].slot for place in places], np.intp)
        self._tape: Tape | None = items[places[0]].tape if places else None

    def now(self) -> NDArray[Any]:
        """Return a new array, with the values that the symbols have."""
        result = self._plain.copy()
        if self._tape is not None:
            self._tape.check_finished()
            result[self._places] = np.frombuffer(self._tape.numbers)[self._slots]
        return result

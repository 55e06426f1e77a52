"""Numbers that note what is computed from them, so that it can be repeated on other numbers.

Arithmetic on a `Symbol` gives another. A comparison gives a plain answer, and leaves a guard: the
same code takes the same path wherever all its guards hold. Any other use would lose track of the
number, and so raises `EscapeError`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Never, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

_T = TypeVar("_T")
_Number = TypeVar("_Number", bound=float)
_P = ParamSpec("_P")

Function = Callable[[Any, Any], Any]
Operation = tuple[Function, int, int, int]
"""A function, and the slots of its result and of its two arguments."""
Guards = dict[int, "Symbol"]
"""By slot, the symbols whose values were looked at."""


class EscapeError(Exception):
    """A symbol was used in a way that cannot be recorded."""


class Tape:
    """The slots of some symbols. Equal expressions share one. It is for one thread at a time."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._known: dict[Hashable, Symbol] = {}
        self._guards: Guards | None = None

    @contextmanager
    def recording(self, guards: Guards) -> Iterator[None]:
        """Collect guards. Outside this, symbols take no arithmetic."""
        self._guards = guards
        try:
            yield
        finally:
            self._guards = None

    def variable(self, value: Any) -> Symbol:
        """Return a symbol whose slot its owner fills."""
        self.values.append(value)
        return Symbol(self, len(self.values) - 1)

    def apply(self, function: Function, first: Any, second: Any) -> Any:
        if self._guards is None:
            raise EscapeError
        first, second = self._symbol(first), self._symbol(second)
        value = function(self.values[first.slot], self.values[second.slot])
        key = function, first.slot, second.slot
        if (symbol := self._known.get(key)) is None:
            symbol = self.variable(value)
            symbol.source = function, first, second
            self._known[key] = symbol
        self.values[symbol.slot] = value
        return symbol

    def guard(self, symbol: Symbol) -> Any:
        if self._guards is None:
            raise EscapeError
        self._guards[symbol.slot] = symbol
        return self.values[symbol.slot]

    def read(self, slots: Iterable[int]) -> list[Any]:
        """Return values for a finished record. One in progress would lose track of them."""
        if self._guards is not None:
            raise EscapeError
        return [*map(self.values.__getitem__, slots)]

    def replay(self, operations: Iterable[Operation]) -> None:
        values = self.values
        for function, result, first, second in operations:
            values[result] = function(values[first], values[second])

    def _symbol(self, operand: Any) -> Symbol:
        if type(operand) is Symbol:
            return operand
        key: tuple[Any, Any] = type(operand), operand
        if (symbol := self._known.get(key)) is None:
            symbol = self._known[key] = self.variable(operand)
        return symbol


def _arithmetic(function: Function, *, is_reflected: bool = False) -> Function:
    # These rules keep strides and offsets plain wherever they do not depend on the symbol.
    neutral = {operator.add: 0, operator.mul: 1}.get(function)
    if not is_reflected:
        neutral = {operator.sub: 0, operator.floordiv: 1}.get(function, neutral)

    def method(self: Symbol, other: Any) -> Any:
        if type(other) is int and type(self.tape.values[self.slot]) is int:
            if other == neutral:
                return self
            if other == 0 and function is operator.mul:
                return 0
        elif type(other) is not Symbol and not isinstance(other, int | float | np.number):
            raise EscapeError
        return self.tape.apply(function, *((other, self) if is_reflected else (self, other)))

    return method


def _comparison(function: Function) -> Function:
    def method(self: Symbol, other: Any) -> Any:
        if type(other) is Symbol or isinstance(other, int | float | np.number):
            return fixed(self.tape.apply(function, self, other))
        if other is None or isinstance(other, str | tuple):
            return NotImplemented
        raise EscapeError

    return method


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def binary(value: Any, _: int) -> Any:
        return function(value)

    return lambda self: self.tape.apply(binary, self, 0)


class Symbol:
    """Stands for the number in a slot of its tape."""

    __slots__ = ("slot", "source", "tape")

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape, self.slot = tape, slot
        self.source: tuple[Function, Symbol, Symbol] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance` answer as for the number, so that no code takes another path."""
        return type(self.tape.values[self.slot])

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def _escape(self, *_: object, **__: object) -> Never:
        raise EscapeError

    # A symbol that could be hashed might outlive its value in some cache.
    __index__ = __int__ = __float__ = __hash__ = __repr__ = __format__ = __array__ = _escape
    __array_ufunc__ = None

    __add__, __radd__ = (_arithmetic(operator.add, is_reflected=r) for r in (False, True))
    __sub__, __rsub__ = (_arithmetic(operator.sub, is_reflected=r) for r in (False, True))
    __mul__, __rmul__ = (_arithmetic(operator.mul, is_reflected=r) for r in (False, True))
    __mod__, __rmod__ = (_arithmetic(operator.mod, is_reflected=r) for r in (False, True))
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, is_reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, is_reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __neg__, __abs__, __round__ = _unary(operator.neg), _unary(abs), _unary(round)


def is_symbol(value: object) -> bool:
    return type(value) is Symbol


def value_of(number: Any) -> Any:
    """Return what a symbol stands for now, and leave no guard. Anything else is returned."""
    return number.tape.values[number.slot] if type(number) is Symbol else number


def values_of(numbers: Iterable[Any]) -> list[Any]:
    return [x.tape.values[x.slot] if type(x) is Symbol else x for x in numbers]


def fixed(number: Any) -> Any:
    """Return a plain value, under a guard. It is for those that take only a few values."""
    return number.tape.guard(number) if type(number) is Symbol else number


def applied(function: Callable[[Any, Any], _T], first: object, second: object) -> _T:
    """Call a pure function of two numbers. The branches inside it leave no guards."""
    for operand in (first, second):
        if type(operand) is Symbol:
            return cast("_T", operand.tape.apply(function, first, second))
    return function(first, second)


def least(first: _Number, second: _Number) -> _Number:
    """Return `min`, without a guard on which one that is."""
    return cast("_Number", applied(min, first, second))


def most(first: _Number, second: _Number) -> _Number:
    return cast("_Number", applied(max, first, second))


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
            operations.append((function, symbol.slot, first.slot, second.slot))
            pending += first, second
    return sorted(operations, key=operator.itemgetter(1))


class Numbers:
    """An array in which some elements may be symbols of one tape."""

    def __init__(self, items: Sequence[Any], dtype: DTypeLike) -> None:
        places = [place for place, item in enumerate(items) if type(item) is Symbol]
        plain, slots = list(items), dict[int, int]()
        for place in places:
            plain[place] = 0
        self._plain, self._places = np.array(plain, dtype), np.array(places, np.intp)
        self._sources = np.array([slots.setdefault(items[p].slot, len(slots)) for p in places])
        self._tape: Tape | None = items[places[0]].tape if places else None
        self._slots = list(slots)

    def now(self) -> NDArray[Any]:
        """Return a new array, with the values that the symbols have."""
        array = self._plain.copy()
        if self._tape is not None:
            values = np.array(self._tape.read(self._slots), array.dtype)
            array[self._places] = values[self._sources]
        return array

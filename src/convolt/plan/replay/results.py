"""The results of one part of a script, taken apart so that those of two sizes can be compared."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from convolt.plan.bundle import Bundle
from convolt.plan.replay.variables import Held, current
from convolt.plan.values import Sizes, integers, static_integers
from convolt.runtime import Buffer, Tensor, Varying
from convolt.symbols import EscapeError, Symbol, value_of, values_of


class UnfinishedError(Exception):
    """A result may still change, as when a later part is to emit the calls that fill it."""


class Hole(Enum):
    NUMBER = "an integer"
    ARRAY = "a static value"
    CONSTANT = "the buffer of a constant that is no weight"


class _New(NamedTuple):
    number: int


class Results(NamedTuple):
    """Named values, as a frame with holes."""

    frame: Any
    fillings: list[Any]
    """What goes into the holes, and then the bytes of each new buffer."""
    buffers: list[Buffer]
    """Those that the part has made for a run to fill. The frame has only their numbers."""

    @staticmethod
    def of(values: Mapping[Any, Any], old: Collection[Buffer], sizes: Collection[Any]) -> Results:
        fillings: list[Any] = []
        new: dict[Buffer, _New] = {}

        def cut(item: Any) -> Any:
            kind = type(item)
            if kind is int or kind is Symbol:
                fillings.append(item)
                return Hole.NUMBER
            if kind is np.ndarray:
                fillings.append(item)
                return Hole.ARRAY
            if kind is Varying or (kind is Buffer and item.is_constant and item.name is None):
                fillings.append(item)
                return Hole.CONSTANT
            if kind is Buffer and not item.is_constant and item not in old:
                if item.recipe is not None:
                    raise UnfinishedError
                return new.setdefault(item, _New(len(new)))
            try:
                hash(item)  # which a symbol inside it does not allow
            except TypeError:
                raise UnfinishedError from None
            return item

        pairs = [
            (name, Sizes(x.dtype, x.shape, tuple(integers(x))))
            if name in sizes and type(x) is np.ndarray
            else (name, x)
            for name, x in values.items()
        ]
        frame = rebuilt(pairs, cut)
        return Results(frame, fillings + [buffer.nbytes for buffer in new], list(new))

    def values(self) -> dict[Any, Any]:
        """Put the values together. The new buffers take their sizes from the fillings."""
        fillings = iter(self.fillings)

        def fill(item: Any) -> Any:
            if type(item) is Hole:
                return next(fillings)
            return self.buffers[item.number] if type(item) is _New else item

        values = dict(rebuilt(self.frame, fill))
        for buffer, nbytes in zip(self.buffers, fillings, strict=True):
            buffer.nbytes = nbytes
        return values


class View(MutableMapping[Any, Any]):
    """The values as one part sees them, with or without their symbols. It notes what is written."""

    def __init__(self, values: Mapping[Any, Any], *, has_symbols: bool) -> None:
        self._values, self._read = values, _symbolic if has_symbols else plain
        self.written: dict[Any, Any] = {}

    def __getitem__(self, name: Any) -> Any:
        if name in self.written:
            return self.written[name]
        return self._read(self._values[name])

    def __setitem__(self, name: Any, value: Any) -> None:
        self.written[name] = value

    def __delitem__(self, name: Any) -> None:
        raise TypeError("a part only adds values")

    def __iter__(self) -> Iterator[Any]:
        return iter({**self._values, **self.written})

    def __len__(self) -> int:
        return len({**self._values, **self.written})


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return nested values with each of their smallest items changed."""
    kind = type(value)
    if kind is Bundle:
        return Bundle(rebuilt(value.parts, change), value.order)
    if kind is Sizes:
        return Sizes(value.dtype, value.shape, tuple(map(change, value.items)))
    if kind is Tensor:
        buffer, dtype, shape, strides, offset = value
        view = tuple(map(change, shape)), tuple(map(change, strides)), change(offset)
        return Tensor(change(buffer), dtype, *view)
    if kind is list:
        return [rebuilt(item, change) for item in value]
    if issubclass(kind, tuple) and kind is not _New:
        return tuple.__new__(kind, [rebuilt(item, change) for item in value])
    return change(value)


def plain(value: Any) -> Any:
    """Return a value with what its symbols stand for now."""
    if type(value) is Sizes:
        return static_integers(values_of(value.items), value.shape, value.dtype)
    if type(value) is not Tensor:
        return rebuilt(value, current)
    buffer, dtype, shape, strides, offset = value
    view = tuple(values_of(shape)), tuple(values_of(strides)), value_of(offset)
    return Tensor(current(buffer), dtype, *view)


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether fillings stand for the same now. This leaves no guards."""
    return all(map(is_equal, map(current, first), map(current, second)))


def is_equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is int:
        return bool(first == second)
    arrays = (first.contents(), second.contents()) if type(first) is Buffer else (first, second)
    layouts = [(x.dtype, x.shape, x.strides) for x in arrays]
    return layouts[0] == layouts[1] and bool(arrays[0].tobytes() == arrays[1].tobytes())


def _symbolic(value: Any) -> Any:
    if type(value) is Held:
        raise EscapeError
    if type(value) is Sizes:
        return static_integers(value.items, value.shape, value.dtype)
    return value

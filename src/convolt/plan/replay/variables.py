"""What stands for the numbers and data that a part gives anew for each size."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convolt.runtime import Buffer, Varying
from convolt.symbols import Symbol, Tape, value_of


@dataclass(eq=False)
class Held:
    """Stands for an array. No recorded part can read it."""

    value: Any


class Variables:
    """Stand-ins that are given their values together, in the order in which they were added."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._symbols: list[Symbol] = []
        self._held: list[Held] = []

    def add(self, value: Any) -> Any:
        """Return a stand-in for a number, an array or a constant's buffer."""
        if type(value) not in (Buffer, np.ndarray):
            self._symbols.append(self._tape.variable(value_of(value)))
            return self._symbols[-1]
        self._held.append(held := Held(value))
        if type(value) is np.ndarray:
            return held
        return Varying(self._tape.variable(0), lambda _: held.value)

    def assign(self, values: Iterable[Any]) -> None:
        numbers, held = [], iter(self._held)
        for value in values:
            if type(value) is Buffer or type(value) is np.ndarray:
                next(held).value = value
            else:
                numbers.append(value_of(value))
        self._tape.assign(self._symbols, numbers)


def current(item: Any) -> Any:
    """Return what a symbol or another stand-in stands for now. Anything else is returned."""
    kind = type(item)
    return item.now() if kind is Varying else item.value if kind is Held else value_of(item)

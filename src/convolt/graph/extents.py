"""Sizes that are unknown until a run, in a form that can be compared."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import onnx_ir as ir


@dataclass(frozen=True)
class Extent:
    """`(symbol + offset) // divisor`: the form that windows and exporters give a size."""

    symbol: str
    offset: int = 0
    divisor: int = 1

    def __add__(self, number: int) -> Extent:
        return replace(self, offset=self.offset + number * self.divisor)

    def __floordiv__(self, number: int) -> Extent:
        return replace(self, divisor=self.divisor * number)

    def __str__(self) -> str:
        total = f"{self.symbol}{self.offset:+}" if self.offset else self.symbol
        return total if self.divisor == 1 else f"({total})//{self.divisor}"


Size = int | Extent


class Symbols:
    """Translates between sizes and the named dimensions of ONNX shapes."""

    def __init__(self) -> None:
        self._extents: dict[str, Extent] = {}
        self._numbers = itertools.count()

    def fresh(self, hint: str = "n") -> Extent:
        """Return a size that equals no other."""
        name = hint if hint.isidentifier() else "n"
        while name in self._extents:
            name = f"{name.rstrip('0123456789')}{next(self._numbers)}"
        self._extents[name] = Extent(name)
        return self._extents[name]

    def size(self, dimension: int | ir.SymbolicDim) -> Size:
        if isinstance(dimension, int):
            return dimension if dimension >= 0 else self.fresh()
        return self._extents.get(str(dimension.value)) or self.fresh()

    def shape(self, sizes: list[Size]) -> ir.Shape:
        self._extents.update({str(size): size for size in sizes if isinstance(size, Extent)})
        return ir.Shape([size if isinstance(size, int) else str(size) for size in sizes])

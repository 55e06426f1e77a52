"""The variants of Winograd's algorithm, and the windows that it can take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from convolt.codegen import (
    ceil_div,
)
from convolt.geometry import Window
from convolt.runtime import Shape


class Form(NamedTuple):
    sizes: tuple[int, int]
    """The height and width of an output tile."""
    kernel: Shape
    is_paired: bool = False
    """Whether the products are paired, for which the inputs must have whole vectors."""

    @property
    def taps(self) -> list[int]:
        """Those that are transformed, down and across."""
        pairs = zip(self.sizes, self.kernel[-2:], strict=True)
        return [taps if size > 1 else 1 for size, taps in pairs]

    @property
    def sides(self) -> list[int]:
        """Those of an input tile."""
        return [size + taps - 1 for size, taps in zip(self.sizes, self.taps, strict=True)]

    @property
    def planes(self) -> int:
        return math.prod(self.sides)

    @property
    def summed_taps(self) -> int:
        return math.prod(self.kernel) // math.prod(self.taps)

    def tiles(self, grid: Sequence[int]) -> int:
        """Count those of a result's [batch, *spatial]."""
        return math.prod(grid[:-2]) * math.prod(map(ceil_div, grid[-2:], self.sizes))

    def __str__(self) -> str:
        return "winograd {}x{}".format(*self.sizes) + " (paired)" * self.is_paired


def suits_winograd(window: Window) -> bool:
    is_plain = window.strides[-2:] == (1, 1) and set(window.dilations) == {1}
    return is_plain and len(window.kernel) <= 3 and max(window.kernel[-2:]) >= 3

"""The variants of Winograd's algorithm, and the windows that it can take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from convolt.codegen import (
    ceil_div,
)
from convolt.geometry import Window
from convolt.kernels.conv.winograd.transforms import Transforms, transforms
from convolt.runtime import Shape


class Form(NamedTuple):
    sizes: tuple[int, int]
    """The height and width of an output tile."""
    kernel: Shape
    strides: Shape = (1, 1)
    """Down and across."""
    rim: int = 0
    """The taps at each end of both axes that have no weights for some channels."""
    is_whole: bool = False
    """Whether it works on integers, and so is exact."""
    is_late: bool = False
    """Whether its filters are transformed as they are used: see `late`."""

    @property
    def taps(self) -> list[int]:
        """Those that are transformed, down and across."""
        pairs = zip(self.sizes, self.kernel[-2:], strict=True)
        return [taps if size > 1 else 1 for size, taps in pairs]

    @property
    def sides(self) -> list[int]:
        """Those of an input tile."""
        axes = zip(self.sizes, self.taps, self.strides, strict=True)
        return [(size - 1) * stride + taps for size, taps, stride in axes]

    @property
    def matrices(self) -> list[Transforms]:
        axes = zip(self.sizes, self.taps, self.strides, strict=True)
        return [transforms(*axis, self.is_whole) for axis in axes]

    @property
    def planes(self) -> int:
        return math.prod(self.sides)

    @property
    def summed_taps(self) -> int:
        return math.prod(self.kernel) // math.prod(self.taps)

    @property
    def whole_taps(self) -> list[range]:
        """Those inside the rim, along depth, height and width."""
        depth, *others = (1, *self.kernel)[-3:]
        return [range(depth), *(range(self.rim, taps - self.rim) for taps in others)]

    @property
    def witnesses(self) -> list[range]:
        """Along each of those, the fewest inputs of a tile of which each output reads one."""
        axes = zip(self.whole_taps, (1, *self.sizes), (1, *self.strides), strict=True)
        return [
            range(taps[-1], taps[-1] + size * stride, ceil_div(len(taps), stride) * stride)
            for taps, size, stride in axes
        ]

    def tiles(self, grid: Sequence[int]) -> int:
        """Count those of a result's [batch, *spatial]."""
        return math.prod(grid[:-2]) * math.prod(map(ceil_div, grid[-2:], self.sizes))

    def __str__(self) -> str:
        return "winograd {}x{}".format(*self.sizes) + " (late)" * self.is_late


def tile_sizes(taps: int, stride: int) -> list[int]:
    """Return the sizes that an output tile can have along one axis."""
    if stride > 1:
        return [1, 2] if (taps, stride) == (3, 2) else [1]
    return [1, *(side + 1 - taps for side in (4, 6) if 3 <= taps < side)]


def suits_winograd(window: Window) -> bool:
    is_plain = 2 <= len(window.kernel) <= 3 and set(window.dilations) == {1}
    return is_plain and max(window.kernel[-2:]) >= 3

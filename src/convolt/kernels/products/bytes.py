"""Dot products of four bytes, on inputs where they lie."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

from convolt.kernels.products.dots import Dot
from convolt.kernels.products.fma import Fma
from convolt.kernels.products.packing import pack_words
from convolt.kernels.products.product import Packed, Problem
from convolt.kernels.products.tile import Panels
from convolt.runtime import Setup, Tensor


@dataclass(frozen=True)
class Bytes(Fma):
    """A word of inputs and one of weights take the place of two floats."""

    label = " (int8)"
    dot = Dot.BYTES

    @classmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        if problem.integers is None or Dot.fastest(setup.target, problem.integers) != cls.dot:
            return math.inf
        return Fma.estimate(setup, problem.in_words(cls.dot))

    @classmethod
    def fitted(cls, setup: Setup, problem: Problem) -> Self:
        return cls(Fma.fitted(setup, problem.in_words(cls.dot)).panels)

    def staging(self, channels: int) -> Panels:
        return Panels.single(channels)

    def pack(self, setup: Setup, staged: Tensor) -> Packed:
        groups, _, _, depth, channels = staged.shape
        shape = groups, depth // self.dot.value, channels
        packed = pack_words(
            setup, self.panels, shape, lambda: self.dot.words(staged.contents()[:, 0, 0], 1)
        )
        return Packed(packed.with_axis(2))

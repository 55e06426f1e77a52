"""Exact products of unsigned bytes and signed weights, several to a 32-bit word."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import INT8, DType, Target, Vec, ceil_div
from convolt.runtime import Tensor


class Dot(Enum):
    """The value is how many numbers a word holds. Sums wrap around, and never saturate."""

    BYTES = 4
    SHORTS = 2

    @staticmethod
    def fastest(target: Target, weights: DType) -> Dot:
        return Dot.BYTES if weights == INT8 and target.isa.dots_bytes(target) else Dot.SHORTS

    def __call__(self, inputs: Vec, weights: Vec, total: Vec) -> Vec:
        isa = total.emitter.target.isa
        return (isa.dot_bytes if self is Dot.BYTES else isa.dot_shorts)(total, inputs, weights)

    def offset(self, target: Target) -> int:
        """Return what is taken from each input before it is multiplied."""
        return target.isa.byte_offset if self is Dot.BYTES else 0

    def words(self, weights: NDArray[Any], axis: int) -> NDArray[np.int32]:
        """Pack whole numbers along an axis, which is first filled up with zeros."""
        moved = np.moveaxis(weights, axis, -1)
        *lead, size = moved.shape
        padded = np.zeros((*lead, ceil_div(size, self.value) * self.value), f"i{4 // self.value}")
        padded[..., :size] = moved
        return np.moveaxis(padded.view(np.int32), -1, axis)

    def viewed(self, image: Tensor) -> Tensor:
        """See adjacent bytes as one element per word. Shorts are still to be widened."""
        *lead, channels = image.shape
        return Tensor(
            image.buffer,
            np.dtype(np.int32 if self is Dot.BYTES else np.uint16),
            (*lead, channels // self.value),
            (*[stride // self.value for stride in image.strides[:-1]], 1),
            image.offset // self.value,
        )

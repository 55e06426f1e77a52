"""Which bytes a call touches as it moves through its tasks, for calls that move one way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.runtime.tensor import Buffer, Tensor

Integers = NDArray[np.int64]
Point = Sequence[Integers | int]
"""Leading coordinates in a tensor, for each part of a sweep."""


class Reach(NamedTuple):
    """For each part, a range of a buffer's bytes that holds all it touches. Neither end recedes."""

    buffer: Buffer
    starts: Integers
    stops: Integers

    @staticmethod
    def between(tensor: Tensor, first: Point, last: Point) -> Reach:
        """Cover the elements from first to last in row-major order, both clamped to the tensor."""
        shape, strides = tensor.shape, tensor.strides
        extent, is_row_major = 1, True
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            is_row_major &= size == 1 or stride >= extent
            extent += (size - 1) * stride
        starts = np.zeros(np.broadcast(*first).shape, np.int64)
        if not is_row_major:
            return Reach(tensor.buffer, starts, starts + tensor.buffer.nbytes)
        stops = starts + extent
        for low, high, size, stride in zip(first, last, shape, strides, strict=False):
            if size > 1:
                starts += np.minimum(np.maximum(low, 0), size - 1) * stride
                stops -= np.minimum(np.maximum(size - 1 - high, 0), size - 1) * stride
        return Reach(
            tensor.buffer,
            (tensor.offset + np.minimum.accumulate(starts[::-1])[::-1]) * tensor.dtype.itemsize,
            (tensor.offset + np.maximum.accumulate(stops)) * tensor.dtype.itemsize,
        )


class Sweep(NamedTuple):
    """A call's tasks, in parts that can run at different times."""

    part_tasks: int
    written: Reach
    read: Sequence[Reach]
    """A tensor that is not listed may be read anywhere, at any time."""

    @property
    def parts(self) -> int:
        return len(self.written.starts)

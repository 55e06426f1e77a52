"""Memory for results, which belong to the caller.

Faulting in the pages of a large result can take longer than computing it. So the memory of the last
few that callers have dropped is used again, and meanwhile the system is free to take it back.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt import system
from convolt.codegen import DType
from convolt.runtime.tensor import Shape, Tensor, aligned_empty

_SMALLEST_TO_ALIGN = 2**15  # bytes; below this, aligning costs more time than it saves
_SMALLEST_TO_RECYCLE = 2**25  # below this, the C library recycles well enough
_dropped: deque[mmap.mmap] = deque(maxlen=2)


def new_result(shape: Shape, dtype: DType) -> NDArray[Any]:
    """Return an uninitialised, contiguous array."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST_TO_RECYCLE:
        return (np.empty if nbytes < _SMALLEST_TO_ALIGN else aligned_empty)(shape, dtype)
    block = _recycled(nbytes) or system.private_mapping(nbytes)
    owner = np.frombuffer(block, dtype)  # every view of the result keeps this alive
    weakref.finalize(owner, _drop, block).atexit = False
    return owner.reshape(shape)


class Output(NamedTuple):
    """How to make the array of a result."""

    stored_shape: Shape
    dtype: DType
    axes: Sequence[int] | None = None
    """How to turn an array of the stored shape into the result."""
    known: NDArray[Any] | None = None

    @staticmethod
    def of(result: Tensor | NDArray[Any]) -> Output:
        if not isinstance(result, Tensor):
            return Output(result.shape, result.dtype, known=result)
        if result.is_contiguous:
            return Output(result.shape, result.dtype)
        stored = result.permute(result.order)
        return Output(stored.shape, result.dtype, np.argsort(result.order).tolist())

    @property
    def shape(self) -> Shape:
        return tuple(self.stored_shape[axis] for axis in self.axes or range(len(self.stored_shape)))

    @property
    def order(self) -> Sequence[int]:
        """The result's axes from outermost to innermost in memory."""
        return np.argsort(self.axes).tolist() if self.axes else range(len(self.stored_shape))

    def allocate(self) -> NDArray[Any]:
        if self.known is not None:
            return self.known.copy()
        stored = new_result(self.stored_shape, self.dtype)
        return stored if self.axes is None else stored.transpose(self.axes)


def _recycled(nbytes: int) -> mmap.mmap | None:
    for block in list(_dropped):
        if len(block) == nbytes:
            with contextlib.suppress(ValueError, IndexError):  # another thread was first
                _dropped.remove(block)
                return block
    return None


def _drop(block: mmap.mmap) -> None:
    system.mark_reclaimable(block)
    _dropped.append(block)

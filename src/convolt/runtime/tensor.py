"""Strided views of memory that may not exist yet."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Never, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convolt.codegen import CACHE_LINE, FLOAT32, DType
from convolt.symbols import EscapeError, Symbol, is_symbol, value_of

Shape = tuple[int, ...]

_word_at, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


class Buffer:
    """A block of memory: a constant, or bytes that a blueprint will place."""

    __slots__ = ("array", "is_constant", "name", "nbytes", "recipe")

    def __init__(
        self, nbytes: int, array: NDArray[Any] | None = None, name: str | None = None
    ) -> None:
        self.nbytes, self.array = nbytes, array
        self.is_constant = array is not None
        """Whether its contents are known when planning, although they may not be made yet."""
        self.name = name
        """That of a weight, or of what is derived from weights. Plans share these."""
        self.recipe: Callable[[], NDArray[Any]] | None = None
        """What makes the contents, until they are made."""

    def contents(self) -> NDArray[Any]:
        if self.array is None:
            assert self.recipe is not None, "only a constant has contents"
            self.array, self.recipe = self.recipe(), None
        return self.array

    def __repr__(self) -> str:
        return f"Buffer({self.name!r})"


class Varying(Buffer):
    """Stands for a constant that differs from size to size, while plans are recorded."""

    __slots__ = ("make", "symbol")

    def __init__(self, symbol: Symbol, make: Callable[[Any], Buffer]) -> None:
        """Make gives the buffer for the symbol's value. Reading this one's contents escapes."""
        self.symbol, self.make = symbol, make
        self.is_constant, self.name, self.recipe = True, None, None

    def __getattr__(self, name: str) -> Never:
        raise EscapeError

    def now(self) -> Buffer:
        return self.make(value_of(self.symbol))


class Tensor(NamedTuple):
    """A view of a buffer. Strides and offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def empty(shape: Shape, dtype: DType = FLOAT32, order: Sequence[int] | None = None) -> Tensor:
        """Return a dense tensor in a new buffer. Order lists the axes, outermost first."""
        strides = [0] * len(shape)
        size = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = size
            size *= shape[axis]
        return Tensor(Buffer(size * dtype.itemsize), dtype, shape, tuple(strides))

    @staticmethod
    def wrap(array: NDArray[Any], name: str | None = None) -> Tensor:
        """Return a view of an array's own memory."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor(Buffer(array.nbytes, array, name), array.dtype, array.shape, strides)

    @staticmethod
    def scalar(number: float, dtype: DType) -> Tensor:
        def make(value: float) -> Buffer:
            return Buffer(dtype.itemsize, np.array(value, dtype))

        buffer = Varying(cast("Symbol", number), make) if is_symbol(number) else make(number)
        return Tensor(buffer, dtype, (), ())

    @staticmethod
    def deferred(shape: Shape, dtype: DType, make: Callable[[], NDArray[Any]]) -> Tensor:
        """Return a contiguous constant, which is made when it is first needed."""
        tensor = Tensor.empty(shape, dtype)
        tensor.buffer.is_constant, tensor.buffer.recipe = True, make
        return tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.is_constant

    @property
    def is_weight(self) -> bool:
        """Whether it is the same constant in every plan, and so is worth packing."""
        return self.buffer.name is not None

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense(range(self.rank))

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost in memory."""
        return sorted(range(self.rank), key=lambda axis: -abs(self.strides[axis]))

    def is_dense(self, axes: Sequence[int]) -> bool:
        """Return whether these axes, outermost first, step through adjacent elements."""
        expected = 1
        for axis in reversed(axes):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def view(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> Tensor:
        # Planning makes thousands of views, and this is twice as fast as the constructor.
        fields = self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip
        return tuple.__new__(Tensor, fields)

    def permute(self, axes: Sequence[int]) -> Tensor:
        return self.view(map(self.shape.__getitem__, axes), map(self.strides.__getitem__, axes))

    def move_axis(self, source: int, destination: int) -> Tensor:
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.permute(axes)

    def with_axis(self, axis: int) -> Tensor:
        """Insert an axis of size 1."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, strides[axis] * shape[axis + 1] if axis < self.rank else 1)
        return self.view(shape, strides)

    def contents(self) -> NDArray[Any]:
        """Return the elements of a view of a contiguous array."""
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(
            self.shape, self.dtype, self.buffer.contents(), self.offset * size, strides
        )

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """Return count elements along an axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = count
        strides[axis] *= step
        return self.view(shape, strides, start * self.strides[axis])

    def broadcast_to(self, shape: Shape) -> Tensor:
        """Return a view with zero strides. The shapes must be compatible."""
        if shape == self.shape:
            return self
        if not self.shape:
            return self.view(shape, (0,) * len(shape))
        kept = [0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.rank) + kept)

    def unbroadcast(self) -> Tensor:
        """Return a view with size 1 on the axes that only repeat."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.view([size if stride else min(size, 1) for size, stride in pairs], self.strides)

    def split_axis(self, axis: int, outer: int) -> Tensor:
        """Turn one axis into two, the first of size outer."""
        shape, strides = list(self.shape), list(self.strides)
        inner = shape[axis] // outer
        shape[axis : axis + 1 or None] = outer, inner
        strides[axis : axis + 1 or None] = inner * strides[axis], strides[axis]
        return self.view(shape, strides)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """Return a view of the same elements in a new shape, or None if that needs a copy."""
        if self.size == 0:
            return self.view(shape, [0] * len(shape))
        (merged,) = coalesce([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides = []
        left, stride = 1, 1
        for size in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(shape, strides[::-1])


def coalesce(tensors: Sequence[Tensor], start: int = 0, stop: int | None = None) -> list[Tensor]:
    """Merge neighbouring axes in [start, stop) wherever all the tensors allow it.

    The tensors have the same sizes on those axes, of which at least one remains.
    """
    shape = tensors[0].shape
    stop = len(shape) if stop is None else stop
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in range(start, stop):
        size = shape[axis]
        if size == 1:
            continue
        strides = [tensor.strides[axis] for tensor in tensors]
        if sizes and steps[-1] == [size * stride for stride in strides]:
            sizes[-1] *= size
            steps[-1] = strides
        else:
            sizes.append(size)
            steps.append(strides)
    if not sizes:
        sizes, steps = [1], [[1] * len(tensors)]
    return [
        tensor.view(
            (*tensor.shape[:start], *sizes, *tensor.shape[stop:]),
            (*tensor.strides[:start], *strides, *tensor.strides[stop:]),
        )
        for tensor, *strides in zip(tensors, *steps, strict=True)
    ]


def address_of(array: NDArray[Any]) -> int:
    """Return the address of an array's first element, several times faster than `array.ctypes`."""
    # NumPy's stable ABI has the data pointer first in an array, after the object's header.
    return _word_at(id(array) + _HEADER_BYTES).value


def dense(x: NDArray[Any]) -> NDArray[Any]:
    """Return an array as a port reads it, which is a copy only if need be."""
    flags = x.flags
    return x if flags.c_contiguous and flags.aligned else np.array(x, order="C")


def aligned_zeros(shape: Shape, dtype: DTypeLike = FLOAT32) -> NDArray[Any]:
    """Return an array of zeros that starts on a cache line."""
    return _on_cache_line(np.zeros, shape, dtype)


def aligned_empty(shape: Shape, dtype: DTypeLike = FLOAT32) -> NDArray[Any]:
    """Return an uninitialised array that starts on a cache line."""
    return _on_cache_line(np.empty, shape, dtype)


def _on_cache_line(
    allocate: Callable[..., NDArray[Any]], shape: Shape, dtype: DTypeLike
) -> NDArray[Any]:
    raw = allocate(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)

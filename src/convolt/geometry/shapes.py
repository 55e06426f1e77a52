"""Shape rules for axes, broadcasting, reshaping and slicing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from convolt.errors import ShapeError
from convolt.symbols import most


@dataclass(frozen=True)
class Progression:
    """Evenly spaced indices. Unlike those of a range, its numbers may be symbols."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def between(start: int, stop: int, step: int = 1) -> Progression:
        return Progression(start, most(0, -((start - stop) // step)), step)

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    def __bool__(self) -> bool:
        return self.length > 0

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))


def resolve_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis must be in [{-rank}, {rank - 1}], got {axis}")
    return axis % rank


def resolve_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Return distinct axes counted from the front, in the order given."""
    given = list(axes)
    resolved = [resolve_axis(axis, rank) for axis in given]
    if len(set(resolved)) < len(resolved):
        raise ShapeError(f"axes must be distinct, got {given}")
    return resolved


def broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape that NumPy's broadcasting gives."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            if size < 0 or size not in (1, result[axis]):
                raise ShapeError(
                    f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast"
                )
    return tuple(result)


def resolve_reshape(
    shape: Sequence[int], wanted: Sequence[int], *, allow_zero: bool
) -> tuple[int, ...]:
    """Fill in -1, and unless allow_zero is set, 0 for "as in the input"."""
    sizes = [
        shape[axis] if size == 0 and not allow_zero and axis < len(shape) else size
        for axis, size in enumerate(wanted)
    ]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
    if min(sizes, default=0) < 0 or math.prod(sizes) != math.prod(shape):
        raise ShapeError(f"cannot reshape {list(shape)} to {list(wanted)}")
    return tuple(sizes)


def resolve_slice(size: int, start: int, stop: int, step: int) -> Progression:
    """Return the indices of a slice. ONNX clamps a backward slice's start to 0; Python does not."""
    if step == 0:
        raise ShapeError("a slice's step must not be 0")
    start, stop = (edge + size if edge < 0 else edge for edge in (start, stop))
    if step > 0:
        return Progression.between(_clamped(start, 0, size), _clamped(stop, 0, size), step)
    return Progression.between(_clamped(start, 0, size - 1), _clamped(stop, -1, size - 1), step)


def _clamped(edge: int, lowest: int, highest: int) -> int:
    # Branches leave an edge plain where it does not depend on a symbolic size.
    return min(max(edge, lowest), highest)


def product_shape(x: tuple[int, ...], y: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a MatMul. A vector is a matrix whose extra axis the result lacks."""
    if not x or not y or x[-1] != y[-2:][0]:
        raise ShapeError(f"cannot multiply {list(x)} by {list(y)}")
    return broadcast_shape([x[:-2], y[:-2]]) + x[-2:-1] + y[1:][-1:]


def check_gemm(x: tuple[int, ...], y: tuple[int, ...]) -> None:
    """As in ONNX Runtime, A need not be a matrix."""
    if not x or len(y) != 2:
        raise ShapeError(f"A must have an axis and B be a matrix, got {list(x)} and {list(y)}")


def check_addend(addend: tuple[int, ...], product: tuple[int, ...]) -> None:
    if broadcast_shape([addend, product]) != product:
        raise ShapeError(f"C of shape {list(addend)} does not broadcast to {list(product)}")

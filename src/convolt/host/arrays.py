"""Reading and checking the inputs of host operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from convolt.errors import InputError, ShapeError
from convolt.geometry import broadcast_shape
from convolt.limits import HIGHEST_RANK, check_limit, check_memory

Array = NDArray[Any]
DType = np.dtype[Any]
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def integers(array: Array | None) -> list[int]:
    return [] if array is None else array.ravel().tolist()


def scalar(name: str, array: Array) -> Any:
    """Return a Python number. Converters often write a scalar as a vector of one element."""
    if array.size != 1:
        raise ShapeError(f"{name} must be one number, got shape {list(array.shape)}")
    return array.item()


def check_size(shape: Sequence[int], dtype: DTypeLike) -> None:
    """Call this before making an array that can be much larger than the inputs."""
    check_limit("the rank", len(shape), HIGHEST_RANK)
    if min(shape, default=0) < 0:
        raise ShapeError(f"sizes must not be negative, got {list(shape)}")
    elements = math.prod([size or 1 for size in shape])
    check_memory(f"a tensor of shape {list(shape)}", elements * np.dtype(dtype).itemsize)


def filled(shape: Sequence[int], value: Any, dtype: DTypeLike) -> Array:
    check_size(shape, dtype)
    return np.full(shape, value, dtype)


def check_broadcast(*arrays: Array) -> None:
    if len({x.shape for x in arrays if x.ndim}) > 1:
        check_size(broadcast_shape([x.shape for x in arrays]), arrays[-1].dtype)


def expect_shape(name: str, array: Array | None, shape: Sequence[int]) -> None:
    if array is not None and array.shape != tuple(shape):
        raise ShapeError(f"{name} must have shape {list(shape)}, got {list(array.shape)}")


def expect_rank(name: str, array: Array, lowest: int, highest: int = HIGHEST_RANK) -> None:
    if not lowest <= array.ndim <= highest:
        ranks = lowest if lowest == highest else f"{lowest} to {highest}"
        raise ShapeError(f"{name} must have rank {ranks}, got shape {list(array.shape)}")


def check_range(name: str, values: Array, lowest: int, highest: int) -> None:
    if values.size and not lowest <= values.min() <= values.max() <= highest:
        bad = values[~((values >= lowest) & (values <= highest))].flat[0]
        raise InputError(f"{name} must be in [{lowest}, {highest}], got {bad}")


def taken(x: Array, indices: Array, axis: int) -> Array:
    """Return `x.take`, which by itself would first copy all of a strided view."""
    before: tuple[Any, ...] = (slice(None),) * axis
    return x.take(indices, axis) if x.flags.c_contiguous else x[(*before, indices, ...)]


def along(vector: Array, axis: int, rank: int) -> Array:
    """Return a vector that broadcasts along an axis."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - axis))


def zero_of(dtype: DType) -> Any:
    return "" if dtype.kind == "O" else 0


def extremes(dtype: DType) -> tuple[Any, Any]:
    """Return the values that nothing lies below, and above."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def finite_range(dtype: DType) -> tuple[Any, Any]:
    """Return the lowest and the highest number, which are the bounds that a Clip omits."""
    if dtype.kind in "iu":
        return extremes(dtype)
    highest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return -highest, highest


def accumulator(dtype: DType) -> DType:
    """Return the type in which a long sum does not drift, or wrap before it is divided."""
    return np.dtype({"f": np.float64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))

"""Element types, and fills: functions that give the contents of a tensor."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

Shape = tuple[int, ...]
Fill = Callable[[np.random.Generator, Shape, np.dtype], np.ndarray]

WORDS = ("", "a", "A", "b", "ab", "the", "The", "a b", " a  b ", "a,b,,c", "né", "42")


def dtype_of(type_name: str) -> np.dtype:
    """Return the element type of "tensor(float)", "seq(tensor(float))" or "map(int64, float)"."""
    element = type_name.rstrip(")").replace(" ", "(").rpartition("(")[2]
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element.upper()))


def code_of(dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name


def is_exotic(dtype: np.dtype) -> bool:
    """Tell whether NumPy has this type only through ml_dtypes."""
    return dtype.type.__module__ == "ml_dtypes"


def normal(rng, shape, dtype):
    """Values near unit size, so that no sum overflows."""
    if dtype.kind == "O":
        return np.array(rng.choice(WORDS, shape), object)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return rng.integers(max(limits.min, -5), min(limits.max, 5) + 1, shape)
    values = rng.standard_normal(shape)
    return values if float(ml_dtypes.finfo(dtype).min) < 0 else np.abs(values)


def ties(rng, shape, dtype):
    """Few distinct values."""
    return rng.choice(normal(rng, (3,), dtype), shape)


def large(rng, shape, dtype):
    """Integers whose neighbours are equal as floats. Two of them can be added."""
    if not is_integer(dtype) or is_exotic(dtype):
        return normal(rng, shape, dtype)
    limits = np.iinfo(dtype)
    bases = [base for base in (2**24, 2**53) if base < limits.max] or [limits.max // 4]
    signs = rng.choice([1, 1, -1] if limits.min else [1], shape)
    return (rng.choice(bases) + rng.integers(0, 8, shape)) * signs


def extreme(rng, shape, dtype):
    """Any integer of the type, or floats among which are halves, zeros and far ones."""
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        wide = np.int64 if limits.min else np.uint64
        values = rng.integers(limits.min, limits.max, shape, wide, endpoint=True)
        return _sprinkled(rng, values, np.array([limits.min, limits.max], wide))
    if not is_float(dtype) or dtype.itemsize == 1:
        return normal(rng, shape, dtype)
    awkward = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 1e-4, 20, -20, 100, -100, 3e4, -3e4]
    return _sprinkled(rng, 3 * normal(rng, shape, dtype), awkward)


def non_finite(rng, shape, dtype):
    values = normal(rng, shape, dtype)
    if not is_float(dtype) or dtype.itemsize == 1:
        return values
    return _sprinkled(rng, values, [np.nan, np.inf, -np.inf])


def between(low: float, high: float) -> Fill:
    """Return a fill of values from low to high, both included."""

    def fill(rng, shape, dtype):
        if is_integer(dtype):
            return rng.integers(np.ceil(low), np.floor(high) + 1, shape)
        return rng.uniform(low, high, shape)

    return fill


def among(*choices) -> Fill:
    return lambda rng, shape, dtype: rng.choice(choices, shape)


def non_zero(fill: Fill) -> Fill:
    def filled(rng, shape, dtype):
        values = fill(rng, shape, dtype)
        return np.where(values == 0, 1, values)

    return filled


def _sprinkled(rng, values, others):
    return np.where(
        rng.random(np.shape(values)) < 0.3, rng.choice(others, np.shape(values)), values
    )


positive = between(0.5, 3)
ANY = (normal, ties, large, extreme, non_finite)

"""The operators of classical machine learning that `onnx.reference` lacks or gets wrong."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from convolt.errors import InputError, ShapeError
from convolt.host.activations import sigmoid
from convolt.host.arrays import Array, check_size, expect_rank, scalar
from convolt.host.normalization import softmax
from convolt.host.registry import host_operator

ML_DOMAIN = "ai.onnx.ml"

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


@host_operator("Scaler", domain=ML_DOMAIN)
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    if not {len(offset), len(scale)} <= {1, *x.shape[-1:]}:
        raise ShapeError(f"offset and scale must be one for each feature of {list(x.shape)}")
    return ((x - np.array(offset)) * np.array(scale)).astype(np.float32).reshape(x.shape)


@host_operator("Normalizer", domain=ML_DOMAIN)
def normalizer(x: Array, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Array:
    expect_rank("the input", x, 1, 2)
    x = x.astype(np.float32)
    if norm == "MAX":
        size = x.max(-1, keepdims=True, initial=-np.inf)
    else:
        size = np.linalg.norm(x, int(norm[1]), -1, keepdims=True)
    return np.where(size == 0, x, x / size)


@host_operator("CategoryMapper", domain=ML_DOMAIN)
def map_categories(
    x: Array,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    if x.dtype.kind == "O":
        return _translated(x, cats_strings, cats_int64s, default_int64, np.int64)
    return _translated(x, cats_int64s, cats_strings, default_string, object)


@host_operator("LabelEncoder", before=2, domain=ML_DOMAIN)
def number_labels(
    x: Array,
    *,
    classes_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    return map_categories(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@host_operator("LabelEncoder", since=2, domain=ML_DOMAIN)
def encode_labels(
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
) -> Array:
    keys = keys_floats or keys_int64s or keys_strings if keys_tensor is None else keys_tensor.flat
    if values_tensor is None:
        dtype = np.float32 if values_floats else np.int64 if values_int64s else object
        values_tensor = np.array(values_floats or values_int64s or values_strings, dtype)
    usual = {"f": default_float, "O": default_string}.get(values_tensor.dtype.kind, default_int64)
    default = usual if default_tensor is None else scalar("default_tensor", default_tensor)
    return _translated(x, list(keys), values_tensor.tolist(), default, values_tensor.dtype)


@host_operator("OneHotEncoder", domain=ML_DOMAIN)
def encode_one_hot(
    x: Array, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Array:
    categories = cats_strings or cats_int64s
    keys = x if x.dtype.kind == "O" else x.astype(np.int64)
    numbers = _translated(keys, categories, range(len(categories)), -1, np.int64)
    if not zeros and (numbers < 0).any():
        raise InputError(f"{x[numbers < 0].tolist()[0]!r} is not among the categories")
    check_size((*x.shape, len(categories)), np.float32)
    return (numbers[..., None] == np.arange(len(categories))).astype(np.float32)


@host_operator("LinearRegressor", domain=ML_DOMAIN)
def regress(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Array:
    return transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@host_operator("LinearClassifier", domain=ML_DOMAIN)
def classify(
    x: Array,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,  # says only how it was trained
    post_transform: Transform = "NONE",
) -> tuple[Array, Array]:
    labels = as_labels(classlabels_ints, classlabels_strings)
    expect_rank("the input", x, 1, 2)
    scores = _scores(x, coefficients, intercepts, len(coefficients) // max(1, x.shape[-1]))
    if (scores.shape[1], len(labels)) == (1, 2):
        scores = np.concatenate([-scores, scores], 1)
    if scores.shape[1] != len(labels):
        raise ShapeError(f"there are {len(labels)} labels for {scores.shape[1]} classes")
    return labels[scores.argmax(1)], transformed(scores, post_transform)


def as_labels(numbers: Sequence[int], strings: Sequence[str]) -> Array:
    return np.array(strings, object) if strings else np.array(numbers, np.int64)


def _scores(
    x: Array, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Array:
    expect_rank("the input", x, 1, 2)
    if len(coefficients) != count * x.shape[-1] or len(intercepts) not in (0, count):
        raise ShapeError(
            f"{len(coefficients)} coefficients and {len(intercepts)} intercepts "
            f"do not give {count} scores from {x.shape[-1]} features"
        )
    weights = np.reshape(coefficients, (count, x.shape[-1]))
    return (np.atleast_2d(x) @ weights.T + np.array(intercepts or 0)).astype(np.float32)


def transformed(scores: Array, transform: str) -> Array:
    match transform:
        case "LOGISTIC":
            return sigmoid(scores)
        case "SOFTMAX":
            return softmax(scores, 1)
        case "SOFTMAX_ZERO":
            return softmax(np.where(scores == 0, -np.inf, scores), 1)
        case "PROBIT":
            # Winitzki's approximation of the inverse of erf, which ONNX Runtime uses too.
            logarithm = np.log(4 * scores * (1 - scores))
            term = 2 / (np.pi * 0.147) + logarithm / 2
            return np.sign(scores - 0.5) * np.sqrt(
                2 * (np.sqrt(term**2 - logarithm / 0.147) - term)
            )
    return scores


def _translated(
    x: Array, keys: Sequence[Any], values: Sequence[Any], default: Any, dtype: Any
) -> Array:
    def comparable(items: Iterable[Any]) -> list[Any]:
        return [item if item == item else None for item in items]  # NaN may be a key

    if len(keys) != len(values):
        raise ShapeError(f"there are {len(keys)} keys, but {len(values)} values")
    table = dict(zip(comparable(keys), values, strict=True))
    return np.array([table.get(key, default) for key in comparable(x.flat)], dtype).reshape(x.shape)

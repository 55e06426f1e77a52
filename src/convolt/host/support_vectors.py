"""Support vector machines, as LIBSVM defines them. Without support vectors they are linear."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.host.activations import sigmoid
from convolt.host.arrays import Array, check_size, expect_rank, filled
from convolt.host.classical import ML_DOMAIN, Transform, as_labels, transformed
from convolt.host.registry import host_operator

_Floats = Sequence[float]
_KernelType = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_LEAST_PROBABILITY = 1e-7
_MOST_ROUNDS = 100
_TOLERANCE = 0.005


@host_operator("SVMRegressor", domain=ML_DOMAIN)
def regress(
    x: Array,
    *,
    coefficients: _Floats = (),
    kernel_params: _Floats = (),
    kernel_type: _KernelType = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
    rho: _Floats = (),
    support_vectors: _Floats = (),
) -> Array:
    if n_supports > 0:
        x = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params)
    scores = _linear(x, coefficients, 1, rho)
    return np.where(scores > 0, 1, -1) if one_class else transformed(scores, post_transform)


@host_operator("SVMClassifier", domain=ML_DOMAIN)
def classify(
    x: Array,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: _Floats = (),
    kernel_params: _Floats = (),
    kernel_type: _KernelType = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: _Floats = (),
    prob_b: _Floats = (),
    rho: _Floats = (),
    support_vectors: _Floats = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Array, Array]:
    labels = as_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if classes < 2:
        raise ShapeError(f"there must be at least two class labels, got {classes}")
    if not any(vectors_per_class):
        scores = _linear(x, coefficients, classes, rho)
        best = scores.argmax(1)
        if classes == 2 and not prob_a:  # as in ONNX Runtime, any high score means the second
            best[scores.max(1) >= 0.5 if min(coefficients) >= 0 else scores.max(1) > 0] = 1
        return labels[best], transformed(scores, post_transform)
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ShapeError(f"{list(vectors_per_class)} are not the vectors of {classes} classes")
    near = _similarities(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    scores = _duels(near, coefficients, vectors_per_class, rho)
    has_won = _by_pair(scores > 0, classes)
    if prob_a or prob_b:
        slopes, offsets = _table("prob_a and prob_b", (*prob_a, *prob_b), 2, scores.shape[1])
        odds = sigmoid(-(scores * slopes + offsets))
        scores = _coupled(_by_pair(odds.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), classes))
    elif classes == 2:
        scores = np.concatenate([-scores, scores], 1)
    return labels[has_won.sum(2).argmax(1)], transformed(scores, post_transform)


def _table(name: str, numbers: _Floats, rows: int, columns: int) -> Array:
    if len(numbers) != rows * columns:
        raise ShapeError(f"{name} must hold {rows} x {columns} numbers, got {len(numbers)}")
    return np.array(numbers, np.float64).reshape(rows, columns)


def _products(x: Array, name: str, numbers: _Floats, count: int) -> tuple[Array, Array, Array]:
    """Return the rows of features, a table of as many columns, and their inner products."""
    expect_rank("the input", x, 1, 2)
    rows = np.atleast_2d(x).astype(np.float64)
    table = _table(name, numbers, count, rows.shape[1])
    check_size((len(rows), count), np.float64)
    return rows, table, rows @ table.T


def _linear(x: Array, coefficients: _Floats, count: int, rho: _Floats) -> Array:
    if not rho:
        raise ShapeError("rho is missing")
    return _products(x, "coefficients", coefficients, count)[2] + rho[0]


def _similarities(x: Array, numbers: _Floats, count: int, kind: str, parameters: _Floats) -> Array:
    """Return the kernel function of each row and each support vector."""
    rows, vectors, products = _products(x, "support_vectors", numbers, count)
    gamma, offset, degree = _table("kernel_params", parameters or (0, 0, 0), 1, 3)[0]
    match kind:
        case "POLY":
            return (gamma * products + offset) ** degree
        case "SIGMOID":
            return np.tanh(gamma * products + offset)
        case "RBF":
            squares = (rows**2).sum(1, keepdims=True) + (vectors**2).sum(1)
            return np.exp(-gamma * (squares - 2 * products))
    return products


def _duels(near: Array, coefficients: _Floats, counts: Sequence[int], rho: _Floats) -> Array:
    """Return a score for each pair of classes, which is positive if the first wins."""
    classes = len(counts)
    weights = _table("coefficients", coefficients, classes - 1, near.shape[1])
    offsets = _table("rho", rho, 1, math.comb(classes, 2))
    check_size((len(near), classes, classes), np.float64)
    edges = np.cumsum(counts)[:-1]
    # What each class's vectors say against each of the other classes.
    pairs = zip(np.split(near, edges, 1), np.split(weights, edges, 1), strict=True)
    against = np.stack([own @ table.T for own, table in pairs], 1)
    first, second = np.triu_indices(classes, 1)
    return against[:, first, second - 1] + against[:, second, first] + offsets


def _by_pair(chances: Array, classes: int) -> Array:
    """Return, for each row, the chance that each class beats each other."""
    first, second = np.triu_indices(classes, 1)
    matrix = filled((len(chances), classes, classes), 0, np.float64)
    matrix[:, first, second], matrix[:, second, first] = chances, 1 - chances
    return matrix


def _coupled(beats: Array) -> Array:
    """Return the probabilities that best explain the pairwise ones.

    This is the second method of Wu, Lin and Weng (2004). It stops early, where LIBSVM does.
    """
    classes = beats.shape[1]
    form = -beats * beats.mT
    form[:, range(classes), range(classes)] = (beats**2).sum(1)
    p = np.full(beats.shape[:2], 1 / classes)

    def imbalance() -> Array:
        pulls = np.einsum("nij,nj->ni", form, p)
        return (p * pulls).sum(1, keepdims=True) - pulls

    for _ in range(_MOST_ROUNDS):
        is_open = np.abs(imbalance()).max(1) >= _TOLERANCE / classes
        if not is_open.any():
            break
        for i in range(classes):
            p[:, i] += is_open * imbalance()[:, i] / form[:, i, i]
            p /= p.sum(1, keepdims=True)
    return p

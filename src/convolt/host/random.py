"""Random draws. A node with a seed gives the same series in every session."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

from convolt.errors import InputError, ShapeError
from convolt.host.arrays import Array, check_size, expect_rank, scalar
from convolt.host.casting import numpy_type
from convolt.host.registry import host_operator

_FLOAT, _INT32 = 1, 6  # in ONNX's list of types

_seeds: np.random.SeedSequence | None = None


def seed_new_nodes(seed: int) -> None:
    """Derive from this the states of the nodes that are made from now, and have no seed."""
    global _seeds
    _seeds = np.random.SeedSequence(operator.index(seed) % 2**64)


def unseeded_state() -> RandomState:
    return RandomState(None if _seeds is None else _seeds.spawn(1)[0].generate_state(4))


@host_operator("RandomNormal", "RandomNormalLike", grows=True)
def normal(
    like: Array | None = None,
    *,
    rng: RandomState,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Array:
    return _typed(rng.standard_normal(_shape(like, shape)) * scale + mean, like, dtype)


@host_operator("RandomUniform", "RandomUniformLike", grows=True)
def uniform(
    like: Array | None = None,
    *,
    rng: RandomState,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
) -> Array:
    return _typed(rng.uniform(low, high, _shape(like, shape)), like, dtype)


@host_operator("Bernoulli")
def bernoulli(x: Array, *, rng: RandomState, dtype: int | None = None) -> Array:
    return _typed(rng.random(x.shape) < x, x, dtype)


@host_operator("Multinomial", grows=True)
def multinomial(x: Array, *, rng: RandomState, dtype: int = _INT32, sample_size: int = 1) -> Array:
    """Each row of x holds the logarithms of its classes' weights."""
    expect_rank("the input", x, 2, 2)
    if not x.shape[1]:
        raise ShapeError(f"an input of shape {list(x.shape)} has no classes to draw from")
    totals = np.exp(x - x.max(1, keepdims=True), dtype=np.float64).cumsum(1)
    if np.isnan(totals).any():
        raise InputError("each row's largest value must be finite")
    draws = rng.random(_shape(None, (len(x), sample_size))) * totals[:, -1:]
    picks = [row.searchsorted(drawn, "right") for row, drawn in zip(totals, draws, strict=True)]
    return np.array(picks, numpy_type(dtype)).reshape(draws.shape)


@host_operator("Dropout")
def dropout(
    x: Array,
    ratio_input: Array | None = None,
    training: Array | None = None,
    *,
    rng: RandomState,
    ratio: float = 0.5,
) -> tuple[Array, Array]:
    if training is None or not scalar("training_mode", training):
        return x, np.ones(x.shape, bool)
    ratio = ratio if ratio_input is None else float(scalar("ratio", ratio_input))
    if not 0 <= ratio < 1:
        raise InputError(f"ratio must be at least 0 and below 1, got {ratio}")
    mask = rng.random(x.shape) >= ratio
    return x * mask * (1 / (1 - ratio)), mask


def _shape(like: Array | None, shape: Sequence[int]) -> tuple[int, ...]:
    check_size(shape, np.float64)
    return tuple(shape) if like is None else like.shape


def _typed(draws: Array, like: Array | None, dtype: int | None) -> Array:
    if like is not None and dtype is None:
        return np.asarray(draws, like.dtype)
    return np.asarray(draws, numpy_type(dtype or _FLOAT))

"""Normalisations and softmax. Statistics are taken in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from convolt.geometry import resolve_axis
from convolt.geometry.statistics import (
    check_per_channel,
    check_per_element,
    group_size,
    neighbouring_channels,
    reduced_axes,
    trailing_axes,
)
from convolt.host.arrays import Array, along, expect_rank, expect_shape
from convolt.host.reduce import Axes, largest, mean, norm, spatial_axes, total
from convolt.host.registry import host_operator
from convolt.host.selection import index_of_best


@host_operator("BatchNormalization", since=14)
def batch_norm(
    x: Array,
    *parameters: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    return _batch_norm(x, parameters, epsilon, momentum, is_training=bool(training_mode))


@host_operator("BatchNormalization", before=14)
def batch_norm_by_outputs(
    x: Array,
    *parameters: Array,
    output_count: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> tuple[Array, ...]:
    """Asking for statistics means training. Unless spatial, each pixel is a channel."""
    if spatial or parameters[0].ndim == 1:
        return _batch_norm(x, parameters, epsilon, momentum, is_training=output_count > 1)
    for parameter in parameters:
        expect_shape("each parameter", parameter, x.shape[1:])
    rows, flat = x.reshape(len(x), parameters[0].size), [p.ravel() for p in parameters]
    y, *statistics = _batch_norm(rows, flat, epsilon, momentum, is_training=output_count > 1)
    return y.reshape(x.shape), *(values.reshape(x.shape[1:]) for values in statistics)


def _batch_norm(
    x: Array, parameters: Sequence[Array], epsilon: float, momentum: float, *, is_training: bool
) -> tuple[Array, ...]:
    """Training adds the running mean and variance, and the batch's mean and inverse deviation."""
    image = x[:, None] if x.ndim == 1 else x
    gain, offset, centre, variance = _columns(image, *parameters)
    running = []
    if is_training:
        own = _moments(image, (0, *spatial_axes(image)))
        running = [
            old * momentum + new * (1 - momentum)
            for old, new in zip((centre, variance), own, strict=True)
        ]
        centre, variance = own
    inverse = 1 / np.sqrt(variance.astype(np.float64) + epsilon)
    y = ((image - centre) * (inverse * gain) + offset).astype(x.dtype).reshape(x.shape)
    return y, *(values.ravel() for values in (*running, centre, inverse) if is_training)


@host_operator("InstanceNormalization")
def instance_norm(x: Array, gain: Array, offset: Array, *, epsilon: float = 1e-5) -> Array:
    gain, offset = _columns(x, gain, offset)
    return _standardised(x, spatial_axes(x), epsilon)[0] * gain + offset


@host_operator("GroupNormalization", since=21)
def group_norm(
    x: Array,
    gain: Array,
    offset: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # float64 is at least as precise
) -> Array:
    gain, offset = _columns(x, gain, offset)
    groups = x.reshape(len(x), num_groups, group_size(x.shape, num_groups) * math.prod(x.shape[2:]))
    return _standardised(groups, (2,), epsilon)[0].reshape(x.shape) * gain + offset


@host_operator("GroupNormalization", before=21)
def group_norm_scaled_by_group(
    x: Array, gain: Array, offset: Array, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    members = group_size(x.shape, num_groups, gain.shape, offset.shape)
    gain, offset = gain.repeat(members), offset.repeat(members)
    return group_norm(x, gain, offset, num_groups=num_groups, epsilon=epsilon)


@host_operator("LayerNormalization")
def layer_norm(
    x: Array,
    gain: Array,
    offset: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # decides the declared type of the statistics
) -> tuple[Array, Array, Array]:
    check_per_element(x.shape, gain.shape, () if offset is None else offset.shape)
    y, centre, inverse = _standardised(x, tuple(trailing_axes(axis, x.ndim)), epsilon)
    return y * gain if offset is None else y * gain + offset, centre, inverse


@host_operator("Standardize")
def standardize(x: Array, epsilon: Array) -> Array:
    return _standardised(x, tuple(trailing_axes(-1, x.ndim)), epsilon.item())[0]


@host_operator("DivideByRms")
def divide_by_rms(x: Array, epsilon: Array) -> Array:
    return x / np.sqrt(mean(np.square(x), tuple(trailing_axes(-1, x.ndim))) + epsilon)


@host_operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    """ONNX's function body takes the variance in one pass, which fails where the mean is large."""
    centre, variance = _moments(x, tuple(reduced_axes(x.ndim, axes, empty_is_none=False)))
    return ((x - centre) / (np.sqrt(variance) + epsilon)).astype(x.dtype)


@host_operator("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    length = norm(x, (resolve_axis(axis, x.ndim),), p)
    return np.where(length == 0, 0, x / length).astype(x.dtype)


@host_operator("LRN")
def local_response_norm(
    x: Array, *, size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0
) -> Array:
    before, after = neighbouring_channels(x.shape, size)
    squares = np.pad(x * x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
    sums = sum(squares[:, start : start + x.shape[1]] for start in range(before + after + 1))
    return x * (sums * (alpha / size) + bias) ** -beta


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - largest(x, (axis,)))
    return powers / total(powers, (axis,)).astype(x.dtype)


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - largest(x, (axis,))
    # The best class adds exactly 1. Kept apart, it does not swallow tiny probabilities.
    is_best = shifted == 0
    others = total(np.where(is_best, 0, np.exp(shifted)), (axis,))
    return shifted - np.log1p(others + (is_best.sum(axis, keepdims=True) - 1)).astype(x.dtype)


def _hardmax(x: Array, axis: int) -> Array:
    if not x.size:
        return x
    best = index_of_best(x, axis, is_largest=True, is_last=False)
    return (best == along(np.arange(x.shape[axis]), axis, x.ndim)).astype(x.dtype)


def _register_softmax(op_type: str, function: Callable[[Array, int], Array]) -> None:
    @host_operator(op_type, since=13)
    def over_one_axis(x: Array, *, axis: int = -1) -> Array:
        return function(x, resolve_axis(axis, x.ndim))

    @host_operator(op_type, before=13)
    def over_trailing_axes(x: Array, *, axis: int = 1) -> Array:
        axis = resolve_axis(axis, x.ndim)
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return function(rows, axis).reshape(x.shape)


_register_softmax("Softmax", softmax)
_register_softmax("LogSoftmax", _log_softmax)
_register_softmax("Hardmax", _hardmax)


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    centre = mean(x, axes)
    return centre, mean(np.square(x - centre), axes)


def _standardised(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """Return x with mean 0 and variance 1, its mean, and its inverse deviation."""
    centre, variance = _moments(x, axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    return ((x - centre) * inverse).astype(x.dtype), centre, inverse


def _columns(x: Array, *parameters: Array) -> list[Array]:
    expect_rank("the input", x, 2)
    check_per_channel(x.shape, *(parameter.shape for parameter in parameters))
    return [along(parameter, 1, x.ndim) for parameter in parameters]

"""Convolution, transposed convolution and their gradients.

Weights are [outputs, inputs per group, *kernel] in either layout of the data. A transposed
convolution's are [inputs, outputs per group, *kernel].
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from convolt.geometry import Padding, PerAxis
from convolt.ops.convolution import planners
from convolt.ops.convolution.options import ConvOptions
from convolt.ops.launch import Array, ArrayLike, Launcher, Threads, as_array, launch
from convolt.ops.options import plain
from convolt.precision import FAST, chosen_precision
from convolt.runtime import Schedule, Tensor


def conv(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Convolve over 1 to 3 spatial axes. To use the same weights often, see `Conv`."""
    inputs = (x, weights) if bias is None else (x, weights, bias)
    options = (stride, padding, dilation, groups, channels_last)
    return launch(planners.conv, inputs, (options,), out, threads, schedule)


class Conv:
    """A convolution with fixed weights, which are copied now and packed once.

    Precision is "float32" or "fast", as for a session.
    """

    def __init__(
        self,
        weights: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        channels_last: bool = False,
        precision: str | None = None,
    ) -> None:
        arrays = [
            np.array(as_array(array), order="C") for array in (weights, bias) if array is not None
        ]
        options = ConvOptions._make((*plain((stride, padding, dilation, groups)), channels_last))
        options.result_shape([None] * arrays[0].ndim, arrays[0].shape)  # raises now, not in a call
        constants = list(map(Tensor.wrap, arrays, ("weights", "bias")))
        self._planner = lambda b, x: planners.conv(b, x, *constants, options)
        self._launch = Launcher(is_fast=chosen_precision(precision) == FAST)

    def __call__(
        self,
        x: ArrayLike,
        *,
        out: ArrayLike | None = None,
        threads: Threads = None,
        schedule: Schedule | None = None,
    ) -> Array:
        return self._launch(self._planner, (x,), (), out, threads, schedule)


def conv_transpose(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Apply the adjoint of a convolution. Padding crops the result; output_padding extends it."""
    inputs = (x, weights) if bias is None else (x, weights, bias)
    options = (stride, padding, dilation, groups, channels_last), output_padding
    return launch(planners.conv_transpose, inputs, options, out, threads, schedule)


def conv_grad_input(
    dy: ArrayLike,
    weights: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv`'s input, given that of its result."""
    options = input_shape, (stride, padding, dilation, groups, channels_last)
    return launch(planners.grad_input, (dy, weights), options, out, threads, schedule)


def conv_grad_weights(
    dy: ArrayLike,
    x: ArrayLike,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv`'s weights."""
    options = weight_shape, (stride, padding, dilation, groups, channels_last)
    return launch(planners.grad_weights, (dy, x), options, out, threads, schedule)


def conv_grad_bias(
    dy: ArrayLike,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
) -> Array:
    """Return the gradient of the bias of `conv` or `conv_transpose`."""
    return launch(planners.grad_bias, (dy,), (channels_last,), out, threads)


def conv_transpose_grad_input(
    dy: ArrayLike,
    weights: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv_transpose`'s input. The shapes imply its output_padding."""
    options = input_shape, (stride, padding, dilation, groups, channels_last)
    return launch(planners.transpose_grad_input, (dy, weights), options, out, threads, schedule)


def conv_transpose_grad_weights(
    dy: ArrayLike,
    x: ArrayLike,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `conv_transpose`'s weights."""
    options = weight_shape, (stride, padding, dilation, groups, channels_last)
    return launch(planners.transpose_grad_weights, (dy, x), options, out, threads, schedule)

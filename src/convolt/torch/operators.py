"""The operators, on checked arguments. Each gradient is again one of them, so any order works."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from convolt import geometry, ops
from convolt.geometry import Window, count_offsets, fractal_shape
from convolt.ops.launch import Array, Threads
from convolt.ops.layout import is_channels_last
from convolt.ops.resizing import conventions
from convolt.torch import cudnn
from convolt.torch.bridge import Operator

Sizes = Sequence[int]

_WINDOW = "int[] stride, int[] padding, int[] dilation"  # padding has two values per axis


def _image_like(x: Tensor, shape: Sizes) -> Tensor:
    """Return an empty image in the memory format of x."""
    if is_channels_last(x.shape, x.stride()):
        return x.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)
    return x.new_empty(shape)


def _windows(
    sizes: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """Count windows by arithmetic alone, which also works on symbolic sizes."""
    window = Window(tuple(kernel), tuple(stride), tuple(dilation))
    offsets = count_offsets(window, [*padding[0::2], *padding[1::2]], "NOTSET", ceil_mode=False)
    return [
        (size + offset) // step for size, offset, step in zip(sizes, offsets, stride, strict=True)
    ]


def _options(
    stride: Sizes, padding: Sizes, dilation: Sizes, groups: int | None = None
) -> dict[str, Any]:
    options = {"stride": tuple(stride), "padding": tuple(padding), "dilation": tuple(dilation)}
    return options if groups is None else {**options, "groups": groups}


def _interpolate_gradients(_: Any, dy: Tensor, shape: Sizes, *options: Any) -> list[Tensor]:
    _, scales, mode, coordinates, antialias, is_gradient = options
    return [interpolate(dy, shape[2:], scales, mode, coordinates, antialias, not is_gradient)]


interpolate: Operator = Operator(
    "interpolate",
    "(Tensor x, SymInt[] sizes, float[] scales, str mode, str coordinates, bool "
    "antialias, bool is_gradient) -> Tensor",
    conventions.interpolate,
    lambda x, sizes, *_: _image_like(x, (*x.shape[:2], *sizes)),
    _interpolate_gradients,
    check=lambda x, sizes, *_: list(map(geometry.Stretch.to_size, x.shape[2:], sizes)),
    gpu_plan="interpolate",
)


def _windowed(function: Callable[..., Array]) -> Callable[..., Array]:
    """Adapt im2col or col2im, whose last three arguments here are keywords there."""

    def compute(x: Array, *arguments: Sizes, threads: Threads) -> Array:
        *sizes, stride, padding, dilation = map(tuple, arguments)
        return function(x, *sizes, **_options(stride, padding, dilation), threads=threads)

    return compute


def _check_image(x: Tensor, *window: Sizes) -> None:
    geometry.place_columns(x.shape[2:4], *window)


def _checking_columns(image_shape: Callable[..., object]) -> Callable[..., object]:
    return lambda x, size, *window: image_shape(
        x.shape, size, *geometry.place_columns(size, *window)
    )


unfold: Operator = Operator(
    "unfold",
    f"(Tensor x, int[] kernel, {_WINDOW}) -> Tensor",
    _windowed(ops.im2col),
    lambda x, kernel, *window: x.new_empty(
        (
            x.shape[0],
            x.shape[1] * math.prod(kernel),
            math.prod(_windows(x.shape[2:], kernel, *window)),
        )
    ),
    lambda _, dy, shape, *window: [fold(dy, shape[2:], *window)],
    check=_check_image,
    gpu_plan="unfold",
)
fold: Operator = Operator(
    "fold",
    f"(Tensor x, SymInt[] size, int[] kernel, {_WINDOW}) -> Tensor",
    _windowed(ops.col2im),
    lambda x, size, kernel, *_: x.new_empty((x.shape[0], x.shape[1] // math.prod(kernel), *size)),
    lambda _, dy, shape, size, *window: [unfold(dy, *window)],
    check=_checking_columns(geometry.folded_shape),
    gpu_plan="fold",
)
im2col_fractal: Operator = Operator(
    "im2col_fractal",
    f"(Tensor x, int[] kernel, {_WINDOW}) -> Tensor",
    _windowed(ops.im2col_fractal),
    lambda x, kernel, *window: x.new_empty(
        fractal_shape(x.shape, math.prod(kernel), _windows(x.shape[2:4], kernel, *window))
    ),
    lambda _, dy, shape, *window: [col2im_fractal(dy, shape[2:4], *window)],
    check=_check_image,
    gpu_plan="unfold",
)
col2im_fractal: Operator = Operator(
    "col2im_fractal",
    f"(Tensor x, SymInt[] size, int[] kernel, {_WINDOW}) -> Tensor",
    _windowed(ops.col2im_fractal),
    lambda x, size, kernel, *_: x.new_empty(
        (x.shape[0], x.shape[2] // math.prod(kernel), *size, x.shape[4])
    ),
    lambda _, dy, shape, size, *window: [im2col_fractal(dy, *window)],
    check=_checking_columns(geometry.folded_fractal_shape),
    gpu_plan="fold",
)
channel_shuffle: Operator = Operator(
    "channel_shuffle",
    "(Tensor x, SymInt groups) -> Tensor",
    ops.channel_shuffle,
    lambda x, groups: _image_like(x, x.shape),
    lambda _, dy, shape, groups: [channel_shuffle(dy, max(1, shape[1] // groups))],
    check=lambda x, groups: geometry.check_shuffle(x.shape, groups),
    gpu_plan="channel_shuffle",
)


def _conv(x: Array, weights: Array, bias: Array | None, *rest: Any, threads: Threads) -> Array:
    return ops.conv(x, weights, bias, **_options(*rest), threads=threads)


def _grad_input(dy: Array, weights: Array, shape: Sizes, *rest: Any, threads: Threads) -> Array:
    return ops.conv_grad_input(dy, weights, tuple(shape), **_options(*rest), threads=threads)


def _grad_weights(dy: Array, x: Array, shape: Sizes, *rest: Any, threads: Threads) -> Array:
    return ops.conv_grad_weights(dy, x, tuple(shape), **_options(*rest), threads=threads)


def _conv_gradients(
    needed: Sequence[bool], dy: Tensor, x: Tensor, weights: Tensor, bias: Any, *rest: Any
) -> list[Tensor | None]:
    needs_x, needs_weights, needs_bias, *_ = needed
    return [
        conv_grad_input(dy, weights, tuple(x.shape), *rest) if needs_x else None,
        conv_grad_weights(dy, x, tuple(weights.shape), *rest) if needs_weights else None,
        dy.sum([0, *range(2, dy.dim())]) if bias is not None and needs_bias else None,
    ]


conv: Operator = Operator(
    "conv",
    f"(Tensor x, Tensor weights, Tensor? bias, {_WINDOW}, SymInt groups) -> Tensor",
    _conv,
    lambda x, w, bias, stride, padding, dilation, groups: _image_like(
        x, (x.shape[0], w.shape[0], *_windows(x.shape[2:], w.shape[2:], stride, padding, dilation))
    ),
    _conv_gradients,
    check=lambda x, w, bias, *rest: geometry.conv_shape(x.shape, w.shape, **_options(*rest)),
    saves=True,
)
conv_grad_input: Operator = Operator(
    "conv_grad_input",
    f"(Tensor dy, Tensor weights, SymInt[] shape, {_WINDOW}, SymInt groups) -> Tensor",
    _grad_input,
    lambda dy, weights, shape, *_: _image_like(dy, shape),
    lambda _, ddx, dy, w, shape, *rest: [
        conv(ddx, w, None, *rest),
        conv_grad_weights(dy, ddx, w.shape, *rest),
    ],
    joins_batches=False,
    saves=True,
)
conv_grad_weights: Operator = Operator(
    "conv_grad_weights",
    f"(Tensor dy, Tensor x, SymInt[] shape, {_WINDOW}, SymInt groups) -> Tensor",
    _grad_weights,
    lambda dy, x, shape, *_: dy.new_empty(shape),
    lambda _, ddw, dy, x, shape, *rest: [
        conv(x, ddw, None, *rest),
        conv_grad_input(dy, ddw, x.shape, *rest),
    ],
    joins_batches=False,
    saves=True,
)


def conv_on_any_device(x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    return (cudnn.conv if x.is_cuda or weights.is_cuda else conv)(x, weights, *rest)

"""The signatures of `torch.nn.functional`, and fractal im2col."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import SymInt, Tensor

from convolt.errors import ShapeError
from convolt.geometry import Padding, place_columns, whole_number
from convolt.geometry.conventions import TORCH_NEAREST
from convolt.ops.options import plain
from convolt.torch import autocast, operators
from convolt.torch.public import public

Numbers = int | Sequence[int]

_ARRAYS = (Tensor, np.ndarray)
# The number of spatial axes that a mode needs, if it cares, and convolt's name for it.
_MODES = {
    "nearest": (None, "nearest"),
    "nearest-exact": (None, "nearest"),
    "area": (None, "area"),
    "linear": (1, "linear"),
    "bilinear": (2, "linear"),
    "trilinear": (3, "linear"),
    "bicubic": (2, "cubic"),
}


@public
def interpolate(
    input: Tensor,
    size: Numbers | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    shape = input.shape
    rank = len(shape) - 2
    if mode not in _MODES:
        raise ShapeError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
    needed, kind = _MODES[mode]
    if not 1 <= rank <= 3 or needed not in (None, rank):
        raise ShapeError(f"mode {mode!r} cannot take an input of shape {list(input.shape)}")
    if align_corners is not None and needed is None:
        raise ShapeError(f"align_corners cannot be set with mode {mode!r}")
    if antialias and needed != 2:
        raise ShapeError(f"antialias needs mode 'bilinear' or 'bicubic', got {mode!r}")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ShapeError("give either size, or scale_factor and perhaps recompute_scale_factor")
    scales = [0.0] * rank
    if size is None:
        if type(scale_factor) is int or type(scale_factor) is float:
            factors = [float(scale_factor)] * rank
        else:
            factors = [float(factor) for factor in _listed("scale_factor", scale_factor, rank)]
        sizes = [  # a whole factor keeps a symbolic size simple
            shape[axis] * int(factor) if factor.is_integer() else math.floor(shape[axis] * factor)
            for axis, factor in enumerate(factors, 2)
        ]
        scales = scales if recompute_scale_factor or align_corners or kind == "area" else factors
    else:
        sizes = _each("size", size, rank)
    if any([new < 1 for new in sizes]):
        raise ShapeError(f"size must be at least 1 on every axis, got {sizes}")
    if autocast.is_on() and kind != "area":
        input = autocast.widened_on_gpu(input)  # noqa: A001
    if kind == "nearest":
        coordinates = TORCH_NEAREST[mode, _has_wide_pixels(shape, input.stride())]
    else:
        coordinates = "align_corners" if align_corners else "half_pixel"
    return operators.interpolate(input, sizes, scales, kind, coordinates, bool(antialias), False)


def _has_wide_pixels(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether an image is densely channels-last, with four or more channels."""
    if strides[1] != 1 or shape[1] < 4:
        return False
    dense = shape[1]
    for axis in (*range(len(shape) - 1, 1, -1), 0):  # under vmap, PyTorch refuses to say
        if strides[axis] != dense and shape[axis] != 1:
            return False
        dense *= shape[axis]
    return True


@public
def unfold(
    input: Tensor,
    kernel_size: Numbers,
    dilation: Numbers = 1,
    padding: Numbers = 0,
    stride: Numbers = 1,
) -> Tensor:
    kernel = _each("kernel_size", kernel_size, 2)
    return _batched(operators.unfold, input, 4, kernel, *_window(stride, padding, dilation, 2))


@public
def fold(
    input: Tensor,
    output_size: Numbers,
    kernel_size: Numbers,
    dilation: Numbers = 1,
    padding: Numbers = 0,
    stride: Numbers = 1,
) -> Tensor:
    sizes = _each("output_size", output_size, 2), _each("kernel_size", kernel_size, 2)
    return _batched(operators.fold, input, 3, *sizes, *_window(stride, padding, dilation, 2))


@public
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    if input.dim() < 3:
        raise ShapeError(f"input must have rank 3 or more, got shape {list(input.shape)}")
    return operators.channel_shuffle(input, _whole("groups", groups))


@public
def im2col_fractal(
    input: Tensor,
    kernel: Numbers,
    *,
    stride: Numbers = 1,
    padding: Padding = 0,
    dilation: Numbers = 1,
) -> Tensor:
    """Spread [N, C1, H, W, C0] into [N, ceil(windows / 16), C1 * taps, 16, C0]."""
    if input.dim() != 5:
        raise ShapeError(f"input must be [N, C1, H, W, C0], got shape {list(input.shape)}")
    window = _placed(input.shape[2:4], kernel, stride, padding, dilation)
    return operators.im2col_fractal(input, *window)


@public
def col2im_fractal(
    input: Tensor,
    size: Numbers,
    kernel: Numbers,
    *,
    stride: Numbers = 1,
    padding: Padding = 0,
    dilation: Numbers = 1,
) -> Tensor:
    """The adjoint of `im2col_fractal`, for an image of a height and width."""
    if input.dim() != 5:
        raise ShapeError(
            f"input must be [N, blocks, C1 * taps, 16, C0], got shape {list(input.shape)}"
        )
    sizes = _each("size", size, 2)
    return operators.col2im_fractal(
        input, sizes, *_placed(sizes, kernel, stride, padding, dilation)
    )


def _placed(sizes: Sequence[int], *options: Any) -> list[Sequence[int]]:
    """Return the kernel, stride, padding and dilation, as the operators take them."""
    window, placement = place_columns(sizes, *plain(options))
    return [window.kernel, window.strides, placement.sides, window.dilations]


def _convolution(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Numbers = 1,
        padding: Numbers | str = 0,
        dilation: Numbers = 1,
        groups: int = 1,
    ) -> Tensor:
        strides, sides, dilations = _window(
            stride, 0 if isinstance(padding, str) else padding, dilation, rank
        )
        if isinstance(padding, str) and padding != "valid":
            if padding != "same" or max(strides) > 1:
                raise ShapeError(
                    f"padding must be numbers, 'valid', or with stride 1 'same'; got {padding!r}"
                )
            totals = [
                step * (taps - 1) for step, taps in zip(dilations, weight.shape[2:], strict=False)
            ]
            sides = [side for total in totals for side in (total // 2, total - total // 2)]
        if autocast.is_on():
            input, weight = autocast.lowered(input), autocast.lowered(weight)  # noqa: A001
            bias = None if bias is None else autocast.lowered(bias)
        options = strides, sides, dilations, _whole("groups", groups)
        return _batched(operators.conv_on_any_device, input, rank + 2, weight, bias, *options)

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return public(conv, 3)


conv1d, conv2d, conv3d = _convolution(1), _convolution(2), _convolution(3)


def _batched(operator: Callable[..., Tensor], x: Tensor, rank: int, *arguments: Any) -> Tensor:
    if x.dim() == rank:
        return operator(x, *arguments)
    if x.dim() != rank - 1:
        raise ShapeError(f"input must have rank {rank - 1} or {rank}, got shape {list(x.shape)}")
    return operator(x[None], *arguments)[0]


def _window(
    stride: Numbers, padding: Numbers, dilation: Numbers, rank: int
) -> tuple[list[int], list[int], list[int]]:
    if type(stride) is type(padding) is type(dilation) is int:
        return [stride] * rank, [padding] * (2 * rank), [dilation] * rank
    sides = [side for side in _each("padding", padding, rank) for _ in range(2)]
    return _each("stride", stride, rank), sides, _each("dilation", dilation, rank)


def _each(name: str, value: Any, rank: int) -> list[Any]:
    """Return one whole number per axis."""
    if type(value) is int:
        return [value] * rank
    return [n if type(n) is int else _whole(name, n) for n in _listed(name, value, rank)]


def _whole(name: str, value: Any) -> Any:
    """Symbolic sizes are left as they are."""
    return value if type(value) is int or isinstance(value, SymInt) else whole_number(name, value)


def _listed(name: str, value: Any, rank: int) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        is_vector = isinstance(value, _ARRAYS) and math.prod(value.shape) != 1
        if not is_vector:
            return [value] * rank
        value = value.tolist()
    if len(value) == 1 and name in ("stride", "padding", "dilation"):
        return [value[0]] * rank
    if len(value) != rank:
        raise ShapeError(f"{name} must be one number or {rank}, got {list(value)}")
    return list(value)

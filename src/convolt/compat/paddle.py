"""The signatures of `paddle.nn.functional`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from convolt.compat import dispatch
from convolt.errors import ShapeError
from convolt.geometry import Padding, PerAxis, per_axis, place, resized_sizes, window_of
from convolt.ops.options import plain

_FORMATS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
# The number of spatial axes that a mode takes, and convolt's name for it.
_MODES = {
    "nearest": ((1, 2, 3), "nearest"),
    "area": ((1, 2, 3), "area"),
    "linear": ((1,), "linear"),
    "bilinear": ((2,), "linear"),
    "trilinear": ((3,), "linear"),
    "bicubic": ((2,), "cubic"),
}


@dispatch.traceable
def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
    name: str | None = None,
) -> Any:
    """Resize. Size wins over scale_factor; align_mode=1 means asymmetric coordinates."""
    rank = len(x.shape) - 2
    if mode.lower() not in _MODES:
        raise ShapeError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
    ranks, kind = _MODES[mode.lower()]
    if rank not in ranks:
        raise ShapeError(f"mode {mode!r} cannot take x of shape {list(x.shape)}")
    if align_mode not in (0, 1):
        raise ShapeError(f"align_mode must be 0 or 1, got {align_mode!r}")
    if align_corners and kind in ("nearest", "area"):
        raise ShapeError(f"align_corners cannot be set with mode {mode!r}")
    image, is_last = _channels_first(x, data_format or _FORMATS[rank][0], rank)
    before, scales = tuple(image.shape[2:]), [0.0] * rank
    sizes: Any
    if size is not None:
        sizes = per_axis("size", plain(size), rank)
    elif scale_factor is not None:
        factors = np.asarray(scale_factor, np.float32).ravel().tolist()
        factors = factors * rank if len(factors) == 1 else factors
        sizes = resized_sizes(before, scale=factors)
        if not (align_corners or recompute_scale_factor or kind == "area" or sizes == before):
            scales = factors
    else:
        raise ShapeError("one of size and scale_factor must be given")
    if min(sizes) < 1:
        raise ShapeError(f"size must be at least 1 on every axis, got {list(sizes)}")
    is_asymmetric = kind == "nearest" or (kind == "linear" and align_mode == 1)
    unaligned = "asymmetric" if is_asymmetric else "pytorch_half_pixel"
    coordinates = "align_corners" if align_corners else unaligned
    return _as_given(dispatch.interpolate(image, sizes, scales, kind, coordinates), is_last)


@dispatch.traceable
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Any:
    """Convolve. Weights are OIHW in either format. SAME padding resets dilation to 1."""
    return _conv(2, x, weight, bias, stride, padding, dilation, groups, data_format)


@dispatch.traceable
def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Any:
    return _conv(3, x, weight, bias, stride, padding, dilation, groups, data_format)


@dispatch.traceable
def channel_shuffle(x: Any, groups: int, data_format: str = "NCHW", name: str | None = None) -> Any:
    image, is_last = _channels_first(x, data_format, 2)
    return _as_given(dispatch.channel_shuffle(image, groups), is_last)


def _conv(
    rank: int,
    x: Any,
    weight: Any,
    bias: Any,
    stride: PerAxis,
    padding: Any,
    dilation: PerAxis,
    groups: int,
    data_format: str,
) -> Any:
    image, is_last = _channels_first(x, data_format, rank)
    if len(weight.shape) != rank + 2:
        raise ShapeError(f"weight must have rank {rank + 2}, got shape {list(weight.shape)}")
    window = window_of(weight.shape[2:], stride, dilation)
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise ShapeError(f"padding must be numbers, 'SAME' or 'VALID', got {padding!r}")
        window = window._replace(dilations=(1,) * rank) if padding.upper() == "SAME" else window
    elif (
        isinstance(padding, Sequence)
        and len(padding) == rank + 2
        and isinstance(padding[0], Sequence)
    ):
        batch, *padding = padding
        if any(batch) or any(padding.pop(-1 if is_last else 0)):
            raise ShapeError("padding must be 0 on the batch and the channels")
    sides = place(image.shape[2:], window, padding).sides
    return _as_given(
        dispatch.conv(image, weight, bias, window.strides, sides, window.dilations, groups), is_last
    )


def _channels_first(x: Any, data_format: str, rank: int) -> tuple[Any, bool]:
    if data_format.upper() not in _FORMATS[rank]:
        raise ShapeError(f"data_format must be {' or '.join(_FORMATS[rank])}, got {data_format!r}")
    if len(x.shape) != rank + 2:
        raise ShapeError(f"x must have rank {rank + 2}, got shape {list(x.shape)}")
    is_last = data_format.upper().endswith("C")
    return dispatch.moved(x, -1, 1) if is_last else x, is_last


def _as_given(image: Any, is_last: bool) -> Any:
    return dispatch.moved(image, 1, -1) if is_last else image

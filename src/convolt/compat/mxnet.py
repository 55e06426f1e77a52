"""MXNet's `BilinearResize2D`."""

from __future__ import annotations

from typing import Any

from convolt.compat import dispatch
from convolt.errors import ShapeError
from convolt.geometry import ROUNDINGS, resized_sizes, whole_number

_MODES = ("size", "odd_scale", "like", *(f"to_{rounding}" for rounding in ROUNDINGS))


@dispatch.traceable
def BilinearResize2D(  # noqa: N802 (MXNet's name)
    data: Any,
    like: Any = None,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Any:
    """Resize [N, C, H, W]. In mode "size", a scale wins over a size on its axis."""
    if mode not in _MODES:
        raise ShapeError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
    if (like is None) == (mode == "like"):
        raise ShapeError("like must be given with mode 'like', and only then")
    for name, image in (("data", data), ("like", like)):
        if image is not None and len(image.shape) != 4:
            raise ShapeError(f"{name} must be [N, C, H, W], got shape {list(image.shape)}")
    before, scales = tuple(data.shape[2:]), (scale_height, scale_width)
    sizes: Any
    if mode == "like":
        sizes = like.shape[2:]
    elif mode == "size":
        given = whole_number("height", height), whole_number("width", width)
        sizes = [
            new if scale is None else resized_sizes([old], scale=[scale])[0]
            for old, new, scale in zip(before, given, scales, strict=True)
        ]
    elif mode == "odd_scale":
        if scale_height is None or scale_width is None:
            raise ShapeError("mode 'odd_scale' needs scale_height and scale_width")
        sizes = resized_sizes(before, scale=(scale_height, scale_width), keep_odd=True)
    else:
        sizes = resized_sizes(before, round_to=mode.removeprefix("to_"))
    if min(sizes) < 1:
        raise ShapeError(f"height and width must be at least 1, got {list(sizes)}")
    coordinates = "align_corners" if align_corners else "pytorch_half_pixel"
    result = dispatch.interpolate(data, sizes, (0.0, 0.0), "linear", coordinates)
    if dispatch.is_tensor(result) and getattr(like, "requires_grad", False):
        return result + like[:0].sum().to(result.dtype)  # gives like a gradient of zeros
    return result

"""The shape of a convolution, from arguments as people write them. Nothing is run."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from convolt.errors import ShapeError
from convolt.geometry.window import Placement, Window, check_filters, place_windows

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]
"""One number, one per axis, two per axis as in (top, bottom, left, right), pairs, or a name."""

_NAMED_PADDINGS = {
    "same": "SAME_UPPER",
    "same_upper": "SAME_UPPER",
    "same_lower": "SAME_LOWER",
    "valid": "VALID",
}
_LARGEST_SIZE = 2**63 - 1


class ConvShape(NamedTuple):
    """Where a size of the input is unknown, so is what depends on it."""

    output: tuple[int | None, ...]
    padding: tuple[tuple[int, int] | None, ...]
    """Before and after each spatial axis."""
    needs_im2col: bool
    """False if the convolution is a plain matrix product."""


def conv_shape(
    input_shape: Sequence[int | None],
    filter_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    filters_last: bool = False,
) -> ConvShape:
    """Check a convolution, and return its output's shape and its padding.

    A size of None or -1 is unknown, and passes through as it is spelled. Filters are
    [outputs, inputs per group, *kernel], or with filters_last [outputs, *kernel, inputs per group].
    """
    if not 3 <= len(input_shape) <= 5:
        raise ShapeError(f"the input must have rank 3 to 5, got shape {list(input_shape)}")
    if len(filter_shape) != len(input_shape):
        raise ShapeError(
            f"filters of shape {list(filter_shape)} must have the rank of "
            f"the input, {list(input_shape)}"
        )
    if any(size is not None and size < -1 for size in input_shape):
        raise ShapeError(f"sizes must not be negative, got {list(input_shape)}")
    batch, channels, *sizes = _channels_first(input_shape, channels_last)
    count, per_group, *kernel = _channels_first(filter_shape, filters_last)
    check_filters(
        per_group * groups if _is_unknown(channels) else channels,
        (count, per_group, *kernel),
        whole_number("groups", groups),
    )
    window = window_of(kernel, stride, dilation)
    known = tuple(
        span if _is_unknown(size) else size for size, span in zip(sizes, window.spans, strict=True)
    )
    placement = place(known, window, padding)
    is_same = isinstance(padding, str) and padding.lower() != "valid"
    output, pads = list[Any](placement.output), list[Any](zip(*placement[:2], strict=True))
    for axis, size in enumerate(sizes):
        if _is_unknown(size):
            output[axis] = size
            pads[axis] = (
                None
                if is_same and window.strides[axis] > 1 and window.spans[axis] > 1
                else pads[axis]
            )
    shape = (batch, *output, count) if channels_last else (batch, count, *output)
    for checked in (input_shape, shape):
        if (
            math.prod(int(size) for size in checked if size is not None and size != -1)
            > _LARGEST_SIZE
        ):
            raise ShapeError(f"the size of shape {list(checked)} overflows 64 bits")
    is_plain = (
        window.taps == 1
        and max(window.strides) == 1
        and not any(placement.before + placement.after)
    )
    return ConvShape(shape, tuple(pads), not is_plain)


def window_of(kernel: Sequence[int], stride: PerAxis, dilation: PerAxis) -> Window:
    return Window.checked(
        kernel, per_axis("stride", stride, len(kernel)), per_axis("dilation", dilation, len(kernel))
    )


def place(sizes: Sequence[int], window: Window, padding: Padding) -> Placement:
    """Place windows, with padding in any of its forms."""
    return place_windows(tuple(sizes), window, *explicit_or_named(padding, len(window.kernel)))


def explicit_or_named(padding: Padding, rank: int) -> tuple[list[int] | None, str]:
    """Return padding as ONNX's `pads` and `auto_pad`."""
    if isinstance(padding, str):
        if padding.lower() not in _NAMED_PADDINGS:
            raise ShapeError(
                f"padding must be numbers or one of {', '.join(_NAMED_PADDINGS)}, got {padding!r}"
            )
        return None, _NAMED_PADDINGS[padding.lower()]
    items: list[Any] = list(padding) if isinstance(padding, Sequence) else [padding] * rank
    if len(items) == rank:
        items = [side for item in items for side in per_axis("padding", item, 2)]
    if len(items) != 2 * rank:
        raise ShapeError(f"padding must have {rank} or {2 * rank} values, got {padding}")
    sides = per_axis("padding", items, 2 * rank)
    if min(sides) < 0:
        raise ShapeError(f"padding must not be negative, got {padding}")
    return [*sides[0::2], *sides[1::2]], "NOTSET"


def per_axis(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    """Return one whole number per axis, given that or one for all."""
    values = value if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise ShapeError(f"{name} must be one number or {rank}, got {list(values)}")
    return tuple(whole_number(name, item) for item in values)


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be whole numbers, got {value!r}") from None


def _channels_first(shape: Sequence[Any], is_last: bool) -> Sequence[Any]:
    return (shape[0], shape[-1], *shape[1:-1]) if is_last else shape


def _is_unknown(size: Any) -> bool:
    return size is None or size == -1

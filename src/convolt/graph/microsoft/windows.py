"""The attributes and layouts that the convolutions and pools share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from convolt.graph.writer import Omittable, Value, Writer, rank


def conv(
    w: Writer,
    x: Value,
    filters: Value,
    bias: Omittable,
    *,
    auto_pad: str | None = None,
    dilations: Sequence[int] | None = None,
    group: int | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    window = {"kernel_shape": kernel_shape, "dilations": dilations, "strides": strides}
    return w.op("Conv", x, filters, bias, auto_pad=auto_pad, pads=pads, group=group, **window)


def in_layout(w: Writer, x: Value, channels_last: int, layer: Callable[[Value], Value]) -> Value:
    """Apply a layer that takes channels first."""
    if not channels_last:
        return layer(x)
    last = rank(x) - 1
    result = layer(w.op("Transpose", x, perm=[0, last, *range(1, last)]))
    return w.op("Transpose", result, perm=[0, *range(2, last + 1), 1])

"""Convolution: check the node, choose an algorithm, and pack the weights for it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convolt.errors import ShapeError
from convolt.geometry import Window, check_filters, place_windows
from convolt.graph.nodes import attributes
from convolt.kernels.mapped import Formula, Mapped
from convolt.kernels.sliding import fits_in_lanes, pack_sliding, sliding
from convolt.kernels.stem import stem, suits_stem
from convolt.kernels.tile import Panels
from convolt.kernels.winograd import pack_winograd, suits_winograd, winograd, winograd_panels
from convolt.plan.builder import PlanBuilder, Static, Value, last_channels, split_like
from convolt.plan.bundle import Bundle
from convolt.plan.costs import winograd_size
from convolt.plan.products import product_call
from convolt.plan.registry import lowering
from convolt.runtime import Call, Shape, Tensor

_MOST_SEPARATE_GROUPS = 8


class Layer(NamedTuple):
    """A checked convolution."""

    filters: Static
    groups: int
    window: Window
    pads: Shape
    """The padding before each axis. It may be negative; the output's size implies the rest."""
    key: Hashable = None
    """What tells these filters from the others of the same node."""


def has_up_to_three_axes(node: ir.Node) -> bool:
    filters = node.inputs[1]
    rank = len(filters.shape) - 2 if filters and filters.shape else 0
    return len(node.outputs) == 1 and max(rank, len(attributes(node).get("kernel_shape", ()))) <= 3


@lowering("Conv", has_epilogue=True, condition=has_up_to_three_axes)
def conv(
    b: PlanBuilder,
    x: Value,
    filters: Static,
    bias: Static | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    window = b.cached("window", lambda: filter_window(filters, kernel_shape, strides, dilations))
    placement = place_windows(x.shape[2:], window, pads, auto_pad)
    check_filters(x.shape[1], filters.shape, group)
    shape = (x.shape[0], len(filters), *placement.output)
    layer, order = Layer(filters, group, window, placement.before), None
    tail = b.task.tail or Formula()
    is_depthwise = group == x.shape[1] == len(filters) > 1
    if (
        isinstance(x, Bundle)
        and not x.is_in_order
        and is_depthwise
        and not any(o.rank for o in tail.operands)
    ):
        # Nothing here tells channels apart but the weights, so the result can stay shuffled.
        order, x = x.order, Bundle(x.parts, range(group))
        layer = layer._replace(
            filters=b.cached(order, lambda: filters[np.argsort(order)]), key=order
        )
    out = b.finish(b.new_image(shape), bias_formula(b, bias, shape, order))
    result = convolve(b, x, layer, out)
    return result if order is None else Bundle((result,), order)


def convolve(b: PlanBuilder, x: Value, layer: Layer, out: Mapped) -> Tensor:
    """Emit the step that convolves x into out, by the best algorithm for the layer."""
    filters, groups, window = layer.filters, layer.groups, layer.window
    is_thin = groups == 1 and suits_stem(x.shape[1], window) and not isinstance(x, Bundle)
    if groups > 1 and fits_in_lanes(b.target, filters.shape[1], len(filters) // groups):
        algorithm, calls = (
            "small groups" if filters.shape[1] > 1 else "depthwise",
            _sliding(b, x, layer, out),
        )
    elif (
        1 < groups <= _MOST_SEPARATE_GROUPS
        and min(filters.shape[1], len(filters) // groups) >= 2 * b.target.lanes()
    ):
        # Wide groups are layers in their own right, which the faster algorithms can take.
        image, share = b.floats(x, adjacent=1), len(filters) // groups
        for group in range(groups):
            part = Layer(
                filters[group * share :][:share], 1, window, layer.pads, (layer.key, group)
            )
            convolve(
                b,
                image.slice(1, group * filters.shape[1], filters.shape[1]),
                part,
                out.sliced(1, group * share, share),
            )
        return out.tensor
    elif is_thin and (window.taps > 1 or b.tensor(x).strides[1] != 1):
        algorithm, calls = "first layer", [_stem(b, b.floats(x, adjacent=-1), layer, out)]
    elif size := _winograd_size(b, layer, out.shape):
        algorithm, calls = (
            f"winograd {size}x{size}",
            [_winograd(b, b.channels_last(x), layer, out, size)],
        )
    else:
        algorithm = "grouped" if groups > 1 else "direct" if window.taps > 1 else "pointwise"
        call, is_paired = _direct(b, b.channels_last(x if groups == 1 else b.tensor(x)), layer, out)
        algorithm, calls = algorithm + " (paired)" * is_paired, [call]
    return b.emit(
        algorithm,
        [x, filters],
        out,
        *calls,
        flops=2 * out.tensor.size * math.prod(filters.shape[1:]),
    )


def filter_window(
    filters: Static,
    kernel_shape: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
) -> Window:
    if not 3 <= filters.ndim <= 5:
        raise ShapeError(f"filters must have rank 3 to 5, got shape {list(filters.shape)}")
    if kernel_shape is not None and tuple(kernel_shape) != filters.shape[2:]:
        raise ShapeError(
            f"kernel_shape is {list(kernel_shape)}, but the filters are {list(filters.shape)}"
        )
    return Window.checked(filters.shape[2:], strides, dilations)


def bias_formula(
    b: PlanBuilder, bias: Static | None, shape: Shape, order: Sequence[int] | None = None
) -> Formula:
    """Return the epilogue that adds a bias to an image, whose channels may be in another order."""
    if bias is None:
        return Formula()
    if bias.shape != shape[1:2]:
        raise ShapeError(f"the bias has shape {list(bias.shape)}, but there are {shape[1]} filters")

    def make() -> Formula:
        stored = bias if order is None else bias[np.argsort(order)]
        column = stored.astype(np.float32).reshape(-1, *[1] * (len(shape) - 2))
        return Formula().then("Add", Tensor.wrap(column))

    return b.cached(("bias", order), make)


def _direct(b: PlanBuilder, image: Bundle, layer: Layer, out: Mapped) -> tuple[Call, bool]:
    filters, groups, window, pads, key = layer
    count, widths = len(filters) // groups, tuple([part.shape[1] // groups for part in image.parts])

    def matrices() -> Static:
        by_tap = (
            _as_stored(filters, image).reshape(groups, count, filters.shape[1], -1).swapaxes(2, 3)
        )
        parts = [
            part.reshape(groups, count, -1)
            for part in np.split(by_tap, np.cumsum(widths[:-1]), axis=3)
        ]
        return (np.concatenate(parts, axis=2) if widths[1:] else parts[0]).swapaxes(1, 2)

    def by_group(tensor: Tensor) -> Tensor:
        batch, channels, *sizes = tensor.shape
        image_step, step, *steps = tensor.strides
        share = channels // groups
        return tensor.view((groups, batch, *sizes, share), (share * step, image_step, *steps, step))

    parts, sizes = (
        list(image.parts),
        zip(image.shape[2:], out.shape[2:], window.strides, strict=True),
    )
    is_inside = all([(count - 1) * stride < size for size, count, stride in sizes])
    is_pointwise = window.taps == 1 and is_inside and not any(pads)
    for axis, stride in enumerate(window.strides, 2):
        if is_pointwise and image.shape[axis] != out.shape[axis]:
            parts = [part.slice(axis, 0, out.shape[axis], stride) for part in parts]
    sources, result = list(map(by_group, parts)), out.viewed(by_group)
    return product_call(
        b,
        (key, image.order, widths),
        matrices,
        sources,
        result,
        None if is_pointwise else window,
        pads,
    )


def _stem(b: PlanBuilder, x: Tensor, layer: Layer, out: Mapped) -> Call:
    filters = layer.filters
    panels = Panels.derive(b.target, len(filters))
    weights = b.cached(
        ("stem", layer.key),
        lambda: panels.pack(filters.reshape(1, len(filters), -1).swapaxes(1, 2)),
    )
    return stem(
        b.target,
        last_channels(x),
        weights,
        panels,
        out.viewed(last_channels),
        layer.window,
        layer.pads,
    )


def _winograd_size(b: PlanBuilder, layer: Layer, shape: Shape) -> int | None:
    if layer.groups > 1 or not suits_winograd(layer.window) or not b.may_reorder:
        return None
    is_finite = b.cached(("is finite", layer.key), lambda: np.isfinite(layer.filters).all())
    return winograd_size(b.target, layer.filters.shape, shape) if is_finite else None


def _winograd(b: PlanBuilder, image: Bundle, layer: Layer, out: Mapped, size: int) -> Call:
    panels = winograd_panels(b.target, layer.filters[0].size // 9, len(layer.filters))
    weights = b.cached(
        ("winograd", layer.key, size, image.order),
        lambda: pack_winograd(_as_stored(layer.filters, image), size, panels),
    )
    sources = [last_channels(part) for part in image.parts]
    return winograd(
        b.target, sources, weights, panels, out.viewed(last_channels), layer.window, layer.pads
    )


def _sliding(b: PlanBuilder, x: Value, layer: Layer, out: Mapped) -> list[Call]:
    pieces = b.pieces(x) if layer.filters.shape[1] == 1 else [b.tensor(x)]
    image = Bundle.joined([b.floats(piece, adjacent=1) for piece in pieces])
    weights = b.cached(
        ("sliding", layer.key, *image.starts),
        lambda: [
            pack_sliding(b.target, part) for part in np.split(layer.filters, image.starts[1:])
        ],
    )
    return [
        sliding(
            b.target,
            "convolve",
            last_channels(part),
            target.viewed(last_channels),
            layer.window,
            layer.pads,
            packed,
        )
        for part, target, packed in zip(
            image.parts, split_like(out, image.parts), weights, strict=True
        )
    ]


def _as_stored(filters: Static, image: Bundle) -> Static:
    """Reorder the filters' input channels to match the image's memory."""
    return filters if image.is_in_order else filters[:, np.argsort(image.order)]

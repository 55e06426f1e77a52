"""Choose an algorithm for a convolution, pack its weights, and emit it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from convolt.geometry import Placement, Window, transposed_phases
from convolt.kernels.mapped import Mapped
from convolt.kernels.packing import pack_panels
from convolt.kernels.sliding import fits_in_lanes, pack_sliding, sliding
from convolt.kernels.stem import stem, suits_stem
from convolt.kernels.tile import Panels
from convolt.kernels.winograd import pack_winograd, suits_winograd, winograd, winograd_panels
from convolt.limits import MOST_PHASES, check_limit
from convolt.plan.builder import PlanBuilder, last_channels, split_like
from convolt.plan.bundle import Bundle
from convolt.plan.costs import winograd_size
from convolt.plan.products import product_call
from convolt.runtime import Call, Shape, Tensor

Image = Tensor | Bundle

_MOST_SEPARATE_GROUPS = 8
_MOST_SUBGRIDS = 400
_FEWEST_IN_SUBGRID = 2**15  # elements, to be worth a step


class Layer(NamedTuple):
    """A checked convolution."""

    filters: Tensor
    """[groups, outputs per group, inputs per group, *kernel]"""
    window: Window
    pads: Shape
    """The padding before each axis. It may be negative; the output's size implies the rest."""
    key: Hashable = None
    """What tells these filters from the others of the same task."""


def convolve(b: PlanBuilder, x: Image, layer: Layer, out: Mapped) -> Tensor:
    """Convolve [batch, channels, *spatial] into out, whose channels are adjacent."""
    groups, outputs, inputs, *_ = layer.filters.shape
    if 1 < groups <= _MOST_SEPARATE_GROUPS and min(inputs, outputs) >= 2 * b.target.lanes():
        # Wide groups are layers in their own right, which the faster algorithms can take.
        image = b.floats(x, adjacent=1)
        for group in range(groups):
            part = layer._replace(filters=layer.filters.slice(0, group, 1), key=(layer.key, group))
            convolve(
                b,
                image.slice(1, group * inputs, inputs),
                part,
                out.sliced(1, group * outputs, outputs),
            )
    elif _suits_subgrids(b, x, layer, out.shape):
        _by_subgrids(b, b.floats(x, adjacent=1), layer, out)
    else:
        algorithm, calls = _choose(b, x, layer, out)
        flops = 2 * out.tensor.size * inputs * layer.window.taps
        b.emit(algorithm, [x, layer.filters], out, *calls, flops=flops)
    return out.tensor


def convolve_transposed(
    b: PlanBuilder, x: Image, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> Tensor:
    """Run one plain convolution for each phase of the stride. Filters are as in `Layer`."""
    check_limit("the product of the strides", math.prod(window.strides), MOST_PHASES)
    rank, image = len(window.kernel), x if isinstance(x, Bundle) else b.floats(x, adjacent=1)
    tiled = tuple(size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True))
    is_tiling = (
        window.kernel == window.strides == window.spans
        and out.shape[2:] == tiled
        and not any(placement.before)
    )
    is_dense = out.tensor.size and out.tensor.strides[-1] == out.shape[1]
    if (
        is_tiling
        and is_dense
        and filters.shape[0] == 1
        and isinstance(image, Tensor)
        and filters.is_constant
    ):
        _by_rows(b, image, filters, out)
        return out.tensor
    for phases in itertools.product(
        *(transposed_phases(axis, window, placement) for axis in range(rank))
    ):
        part, picked = out, filters
        for axis, (phase, stride) in enumerate(zip(phases, window.strides, strict=True), 2):
            part = part.sliced(axis, phase.first, phase.outputs, stride)
            picked = picked.slice(axis + 1, phase.taps.start, len(phase.taps), phase.taps.step)
        _, _, taps, spacings, before = zip(*phases, strict=True)
        if all(taps):
            convolve(
                b,
                image,
                Layer(picked, Window(picked.shape[3:], (1,) * rank, spacings), before, taps),
                part,
            )
        else:
            b.map([b.scalar(0)], part)
    return out.tensor


def _suits_subgrids(b: PlanBuilder, x: Image, layer: Layer, shape: Shape) -> bool:
    filters, (kernel, strides, dilations) = layer.filters, layer.window
    if max(dilations) == 1 or strides != (1, 1) or math.prod(dilations) > _MOST_SUBGRIDS:
        return False
    sides = [size // step for size, step in zip(shape[2:], dilations, strict=True)]
    smallest = min(*sides, *(size // max(dilations) for size in x.shape[2:]))
    if filters.shape[1:3] == (1, 1):
        return (
            smallest >= 4
            and math.prod(sides) * shape[1] >= _FEWEST_IN_SUBGRID
            and isinstance(x, Tensor)
        )
    if smallest < 7 or filters.shape[0] > 1 or kernel != (3, 3) or not b.may_reorder:
        return False
    return (
        winograd_size(
            b.target, filters.shape[1:], (*shape[:2], *sides), is_packed_once=filters.is_constant
        )
        is not None
    )


def _by_subgrids(b: PlanBuilder, x: Tensor, layer: Layer, out: Mapped) -> None:
    """Every dilation-th pixel forms an undilated layer, whose windows overlap."""
    dilations = layer.window.dilations
    for firsts in np.ndindex(*dilations):
        source, part, pads = x, out, []
        for axis, (first, step, pad) in enumerate(
            zip(firsts, dilations, layer.pads, strict=True), 2
        ):
            shift, start = divmod(first - pad, step)
            source = source.slice(axis, start, len(range(start, x.shape[axis], step)), step)
            part = part.sliced(axis, first, len(range(first, out.shape[axis], step)), step)
            pads.append(-shift)
        convolve(
            b,
            source,
            layer._replace(window=Window.checked(layer.window.kernel), pads=tuple(pads)),
            part,
        )


def _by_rows(b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped) -> None:
    """Where windows tile the output, each row of one is a wider pointwise layer."""
    _, channels, inputs, *kernel = filters.shape
    shape, ones = (x.shape[0], kernel[-1] * channels, *x.shape[2:]), (1,) * len(kernel)

    def widened(tensor: Tensor) -> Tensor:
        if not any(tensor.strides):
            return tensor.view(shape, tensor.strides)
        # Only what varies is rearranged, so that a bias stays small.
        sizes = [
            size if step else 1 for size, step in zip(tensor.shape, tensor.strides, strict=True)
        ]
        width = tensor.shape[-1] if tensor.strides[-1] else kernel[-1]
        rows = last_channels(tensor.view((sizes[0], channels, *sizes[2:-1], width), tensor.strides))
        merged = b.reshape(rows, (*rows.shape[:-2], width // kernel[-1], shape[1]))
        return merged.move_axis(-1, 1).broadcast_to(shape)

    by_row = b.cached(
        "rows", lambda: Tensor.wrap(np.moveaxis(filters.contents()[0], (0, 1), (-2, -1)).copy())
    )
    for number, phase in enumerate(np.ndindex(*kernel[:-1])):
        part = out
        for axis, (first, stride) in enumerate(zip(phase, kernel, strict=False), 2):
            part = part.sliced(axis, first, x.shape[axis], stride)
        row = b.reshape(by_row, (math.prod(kernel[:-1]), shape[1], inputs, *ones)).slice(
            0, number, 1
        )
        convolve(
            b,
            x,
            Layer(row, Window.checked(ones), (0,) * len(kernel), ("row", phase)),
            part.viewed(widened),
        )


def _choose(b: PlanBuilder, x: Image, layer: Layer, out: Mapped) -> tuple[str, Sequence[Call]]:
    filters, window = layer.filters, layer.window
    groups, outputs, inputs, *_ = filters.shape
    if groups > 1 and fits_in_lanes(b.target, inputs, outputs):
        return "small groups" if inputs > 1 else "depthwise", _sliding(b, x, layer, out)
    is_thin = groups == 1 and suits_stem(inputs, window)
    if is_thin and isinstance(x, Tensor) and (window.taps > 1 or x.strides[1] != 1):
        return "first layer", [_stem(b, b.floats(x, adjacent=-1), layer, out)]
    image = b.channels_last(x if groups == 1 else b.tensor(x))
    if not image.is_in_order:
        # Reorder the filters' input channels to match the image's memory.
        key = (layer.key, image.order)
        stored = b.cached(
            key, lambda: Tensor.wrap(filters.contents().take(np.argsort(image.order), 2))
        )
        layer = layer._replace(filters=stored, key=key)
    if groups == 1 and suits_winograd(window) and b.may_reorder:
        size = winograd_size(
            b.target, filters.shape[1:], out.shape, is_packed_once=filters.is_constant
        )
        if size:
            return f"winograd {size}x{size}", [_winograd(b, image, layer, out, size)]
    call, is_paired = _direct(b, image, layer, out)
    algorithm = "grouped" if groups > 1 else "direct" if window.taps > 1 else "pointwise"
    return algorithm + " (paired)" * is_paired, [call]


def _direct(b: PlanBuilder, image: Bundle, layer: Layer, out: Mapped) -> tuple[Call, bool]:
    filters, window, pads, key = layer
    groups = filters.shape[0]
    widths = tuple([part.shape[1] // groups for part in image.parts])

    def by_source() -> list[Tensor]:
        by_tap = filters.permute([0, *range(3, filters.rank), 2, 1])
        return [
            by_tap.slice(-2, start, width)
            for start, width in zip(image.starts, widths, strict=True)
        ]

    def by_group(tensor: Tensor) -> Tensor:
        (batch, channels, *sizes), (image_step, step, *steps) = tensor.shape, tensor.strides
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
    weights = b.cached(("by source", key, widths), by_source)
    sources, result = list(map(by_group, parts)), out.viewed(by_group)
    return product_call(
        b, (key, widths), weights, sources, result, None if is_pointwise else window, pads
    )


def _stem(b: PlanBuilder, x: Tensor, layer: Layer, out: Mapped) -> Call:
    filters, window, pads, key = layer
    panels = Panels.derive(b.target, out.shape[1])
    weights = b.packed(
        ("stem", key), filters, lambda: pack_panels(b.target, panels, [filters.move_axis(1, -1)])
    )
    return stem(
        b.target, last_channels(x), weights, panels, out.viewed(last_channels), window, pads
    )


def _winograd(b: PlanBuilder, image: Bundle, layer: Layer, out: Mapped, size: int) -> Call:
    filters, window, pads, key = layer
    panels = winograd_panels(b.target, image.shape[1], out.shape[1])
    weights = b.packed(
        ("winograd", key, size), filters, lambda: pack_winograd(b.target, filters, size, panels)
    )
    sources = [last_channels(part) for part in image.parts]
    return winograd(b.target, sources, weights, panels, out.viewed(last_channels), window, pads)


def _sliding(b: PlanBuilder, x: Image, layer: Layer, out: Mapped) -> list[Call]:
    _, window, pads, key = layer
    filters = b.reshape(layer.filters, (out.shape[1], *layer.filters.shape[2:]))
    pieces = b.pieces(x) if filters.shape[1] == 1 else [b.tensor(x)]
    image = Bundle.joined([b.floats(piece, adjacent=1) for piece in pieces])
    calls = []
    for start, part, result in zip(
        image.starts, image.parts, split_like(out, image.parts), strict=True
    ):
        own = filters.slice(0, start, part.shape[1])
        weights = b.packed(
            ("sliding", key, start, part.shape[1]),
            own,
            functools.partial(pack_sliding, b.target, own),
        )
        calls.append(
            sliding(
                b.target,
                "convolve",
                last_channels(part),
                result.viewed(last_channels),
                window,
                pads,
                weights,
            )
        )
    return calls

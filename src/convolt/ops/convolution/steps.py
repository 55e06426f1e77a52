"""Plans for a convolution and its transpose, on images in any layout and floating type.

Kernels need adjacent channels in the vectors' type. Anything else is converted part by part.
Filters are [groups, outputs per group, inputs per group, *kernel].
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from convolt.codegen import ceil_div
from convolt.geometry import Placement, Window
from convolt.kernels.conv.planar_depthwise import planar_depthwise, suits_planar
from convolt.kernels.conv.stem import suits_stem
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.ops.convolution.division import panel_spans, pieces, spans
from convolt.ops.convolution.operands import (
    as_factor,
    is_transformed,
    share_inside,
    with_taps_apart,
)
from convolt.ops.convolution.unpacked import unpacked
from convolt.plan.bands import Band
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import Layer, convolve, convolve_transposed
from convolt.plan.conv.columns import by_columns, suits_columns
from convolt.plan.parts import Part, in_parts
from convolt.runtime import Shape, Tensor

_FEW_PIXELS = 400
_WIDEST_THIN_ROW = 4  # taps. Larger windows have faster plans.
_MOSTLY_PADDING = 0.65  # below this share inside the image, a layer may go tap by tap
_MOST_OVERLAP = 2  # rows
_GROWTH = 4  # of weights, in Winograd's transform

_Plan = Callable[[PlanBuilder, Tensor, Tensor, Mapped, Window, Shape], None]
"""Takes an image, filters, a result with adjacent channels, the window, and its padding or crop."""
_Source = Callable[[Band, Tensor, Window, Shape], tuple[Tensor, Shape]]
"""Gives the input that a band of the result reads, and the padding or crop for it."""


def forward(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> None:
    _forward(b, x, filters, window, placement.before, out)


def transposed(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> None:
    crops = placement.before
    if suits_columns(b, x.shape, filters, crops) and out.tensor.size:
        _into_thin_image(b, x, filters, window, crops, out)
    elif max(window.strides) > 1:
        _divided(b, _adjoint, x, filters, out, window, crops, Band.reaching)
    else:
        for axis, taps in enumerate(window.kernel, 3):
            filters = filters.slice(axis, taps - 1, taps, -1)
        pads = tuple(span - 1 - crop for span, crop in zip(window.spans, crops, strict=True))
        _forward(b, x, filters, window, pads, out)


def _forward(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Shape, out: Mapped
) -> None:
    if _has_thin_rows(x, filters, window):
        x, filters, window, pads = _as_one_plane(b, x, filters, window, pads)
    elif any(plan(b, x, filters, window, pads, out) for plan in (unpacked, _in_planes)):
        return
    _divided(b, _plain, x, filters, out, window, pads, Band.under)


def _has_thin_rows(x: Tensor, filters: Tensor, window: Window) -> bool:
    """Return whether a small first layer finds each row of a window in one run of memory."""
    (groups, _, inputs, *kernel), is_dense = filters.shape, x.is_dense([x.rank - 1, 1])
    is_small = 1 < kernel[-1] <= _WIDEST_THIN_ROW and window.dilations[-1] == 1
    is_thin = (
        groups == 1 < inputs and suits_stem(inputs, window) and window.strides[-1] < kernel[-1]
    )
    return is_dense and is_small and is_thin and x.size > 0


def _as_one_plane(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Shape
) -> tuple[Tensor, Tensor, Window, Shape]:
    """Count the channels as columns, so that they need not be moved into planes."""
    channels = x.shape[1]

    def widened(sizes: Shape) -> Shape:
        return (*sizes[:-1], sizes[-1] * channels)

    return (
        b.reshape(x.move_axis(1, -1), (x.shape[0], 1, *widened(x.shape[2:]))),
        b.reshape(filters.move_axis(2, -1), (*filters.shape[:2], 1, *widened(window.kernel))),
        Window(widened(window.kernel), widened(window.strides), window.dilations),
        widened(pads),
    )


def _into_thin_image(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, crops: Shape, out: Mapped
) -> None:
    """Transpose a first layer. Bands would overlap too much if its windows do."""

    def describe(b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, crops: Shape) -> None:
        by_columns(b, as_factor(b, x), filters, window, crops, out)

    if 0 <= window.spans[0] - window.strides[0] <= _MOST_OVERLAP:
        in_parts(b, describe, _parts(b, x, filters, out, window, crops, Band.reaching))
    else:
        describe(b, x, filters, out, crops)


def _plain(
    b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, window: Window, pads: Shape
) -> None:
    layer = Layer(x, filters, window, pads, out)
    if max(window.dilations) > 1 and out.tensor.size and share_inside(layer) < _MOSTLY_PADDING:
        layer = layer._replace(filters=with_taps_apart(b, filters))
    convolve(b, layer)


def _adjoint(
    b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, window: Window, crops: Shape
) -> None:
    placement = Placement(crops, (0,) * len(crops), out.shape[2:])
    convolve_transposed(b, x, with_taps_apart(b, filters), window, placement, out)


def _divided(
    b: PlanBuilder,
    plan: _Plan,
    x: Tensor,
    filters: Tensor,
    out: Mapped,
    window: Window,
    pads: Shape,
    source: _Source,
) -> None:
    groups, outputs, inputs, *_ = filters.shape
    if _has_heavy_weights(
        b,
        filters,
        window,
        min(x.size // max(1, x.shape[1]), out.tensor.size // max(1, out.shape[1])),
    ):
        image, parts = b.floats(x, adjacent=1), []
        for run in panel_spans(b.setup, outputs):
            span = 1, run.start, len(run)
            parts.append(Part(image, filters.slice(*span), out.sliced(*span), (pads,)))
        in_parts(b, functools.partial(_in_chunks, plan, window), parts)
        return
    is_ready = x.dtype == b.setup.dtype and _has_pixels(x) and _has_pixels(out.tensor)
    # First layers read planes, and wide groups are best kept in the cache one at a time.
    is_first = groups == 1 < inputs and window.taps > 1 and suits_stem(inputs, window)
    if is_ready and not (is_first or (groups > 1 and inputs >= b.setup.lanes())):
        plan(b, x, filters, out, window, pads)
    else:
        parts = _parts(b, x, filters, out, window, pads, source)
        in_parts(b, functools.partial(_converted, plan, window), parts)


def _parts(
    b: PlanBuilder,
    x: Tensor,
    filters: Tensor,
    out: Mapped,
    window: Window,
    pads: Shape,
    source: _Source,
) -> list[Part]:
    (_, outputs, inputs, *_), parts = filters.shape, []
    for piece in pieces(b.setup, filters.shape, window, x, out.tensor):
        image, own_pads = source(piece.band, x.slice(*piece.channels(inputs)), window, pads)
        result = out.sliced(*piece.channels(outputs)).viewed(piece.band.of)
        parts.append(Part(image, piece.filters(filters), result, (own_pads,)))
    return parts


def _has_pixels(image: Tensor) -> bool:
    return image.strides[1] == 1 or image.shape[1] == 1


def _converted(
    plan: _Plan,
    window: Window,
    b: PlanBuilder,
    x: Tensor,
    filters: Tensor,
    out: Mapped,
    pads: Shape,
) -> None:
    if _has_pixels(out.tensor):
        plan(b, x, filters, out, window, pads)
    else:
        between = b.new_image(out.shape)
        plan(b, x, filters, Formula().over(between), window, pads)
        b.map([between], out)


def _has_heavy_weights(b: PlanBuilder, filters: Tensor, window: Window, pixels: int) -> bool:
    """Return whether packing all of them first would push them out of the cache, for few uses."""
    is_large = b.setup.itemsize * filters.size >= b.setup.target.l2_bytes // 8
    is_wide = filters.shape[0] == 1 and filters.shape[1] >= 4 * b.setup.lanes()
    few = _FEW_PIXELS * (2 if is_transformed(window) else 1)
    return is_large and is_wide and 0 < pixels <= few and not filters.is_constant


def _in_chunks(
    plan: _Plan,
    window: Window,
    b: PlanBuilder,
    x: Tensor,
    filters: Tensor,
    out: Mapped,
    pads: Shape,
) -> None:
    """Take as many input channels at a time as leave their packed weights in the cache."""
    inputs, lanes = filters.shape[2], b.setup.lanes()
    growth = _GROWTH if is_transformed(window) else 1
    count = ceil_div(growth * b.setup.itemsize * filters.size, b.setup.target.l2_bytes * 6 // 10)
    *runs, last = spans(inputs, count, lanes)
    formula = Formula()
    for run in runs:
        total = b.new_image(out.shape)
        chunk = run.start, len(run)
        plan(b, x.slice(1, *chunk), filters.slice(2, *chunk), formula.over(total), window, pads)
        formula = Formula().then("Add", total)
    chunk = last.start, len(last)
    x, filters = x.slice(1, *chunk), filters.slice(2, *chunk)
    if _has_pixels(out.tensor):
        plan(b, x, filters, (formula + out.formula).over(out.tensor), window, pads)
    else:
        total = b.new_image(out.shape)
        plan(b, x, filters, formula.over(total), window, pads)
        b.map([total], out)


def _in_planes(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Sequence[int], out: Mapped
) -> bool:
    """Convolve planar images where they lie, if the layer is depthwise."""
    is_planar = x.strides[-1] == out.tensor.strides[-1] == 1
    if not (
        is_planar
        and filters.shape[1:3] == (1, 1)
        and suits_planar(b.setup, window, x.shape[1], out.shape[-1])
    ):
        return False
    call = planar_depthwise(
        b.setup, x, b.reshape(filters, (x.shape[1], *window.kernel)), out, window, pads
    )
    b.emit("depthwise", [x, filters], out, call)
    return True

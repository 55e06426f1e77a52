"""Plans for a convolution and its transpose, on images in any layout and floating type.

Kernels need adjacent channels in the vectors' type. Anything else is converted part by part.
Filters are [groups, outputs per group, inputs per group, *kernel].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from convolt.codegen import ceil_div
from convolt.geometry import Placement, Window
from convolt.kernels.conv.planar_depthwise import planar_depthwise, suits_planar
from convolt.kernels.conv.winograd.form import suits_winograd
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.ops.convolution.division import panel_spans, pieces, spans
from convolt.ops.convolution.unpacked import into_thin_image, unpacked
from convolt.plan.bands import Band
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import Layer, convolve, convolve_transposed
from convolt.plan.parts import Part, in_parts
from convolt.runtime import Shape, Tensor

_FEW_PIXELS = 800
_GROWTH = 4  # of weights, in Winograd's transform

_Plan = Callable[[PlanBuilder, Tensor, Tensor, Mapped, Window, Shape], None]
"""Takes an image, filters, a result with adjacent channels, the window, and its padding or crop."""


def forward(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> None:
    pads = placement.before
    if unpacked(b, x, filters, window, pads, out) or _in_planes(b, x, filters, window, pads, out):
        return
    _divided(b, _plain, x, filters, out, window, pads, Band.under)


def transposed(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> None:
    if into_thin_image(b, x, filters, window, placement.before, out):
        return
    if max(window.strides) == 1:
        flipped = filters
        for axis, taps in enumerate(window.kernel, 3):
            flipped = flipped.slice(axis, taps - 1, taps, -1)
        pads = [span - 1 - crop for span, crop in zip(window.spans, placement.before, strict=True)]
        if any(plan(b, x, flipped, window, pads, out) for plan in (unpacked, _in_planes)):
            return
    _divided(b, _adjoint, x, filters, out, window, placement.before, Band.reaching)


def _plain(
    b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, window: Window, pads: Shape
) -> None:
    convolve(b, Layer(x, filters, window, pads, out))


def _adjoint(
    b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, window: Window, crops: Shape
) -> None:
    placement = Placement(crops, (0,) * len(crops), out.shape[2:])
    convolve_transposed(b, x, filters, window, placement, out)


def _divided(
    b: PlanBuilder,
    plan: _Plan,
    x: Tensor,
    filters: Tensor,
    out: Mapped,
    window: Window,
    pads: Shape,
    source: Callable[[Band, Tensor, Window, Shape], tuple[Tensor, Shape]],
) -> None:
    """Source gives the input that a band of the result reads, and the padding or crop for it."""
    groups, outputs, inputs, *_ = filters.shape
    if _has_heavy_weights(b, filters, out.shape):
        image = b.floats(x, adjacent=1)
        parts = [
            Part(
                image,
                filters.slice(1, run.start, len(run)),
                out.sliced(1, run.start, len(run)),
                (plan, window, pads),
            )
            for run in panel_spans(b.setup, outputs)
        ]
        in_parts(b, _in_chunks, parts)
        return
    is_ready = x.dtype == b.setup.dtype and _has_pixels(x) and _has_pixels(out.tensor)
    if is_ready and (groups == 1 or inputs < b.setup.lanes()):
        plan(b, x, filters, out, window, pads)
        return
    parts = []
    for piece in pieces(b.setup, filters.shape, x, out.tensor):
        image, own_pads = source(piece.band, x.slice(*piece.channels(inputs)), window, pads)
        result = out.sliced(*piece.channels(outputs)).viewed(piece.band.of)
        parts.append(Part(image, piece.filters(filters), result, (plan, window, own_pads)))
    in_parts(b, _converted, parts)


def _has_pixels(image: Tensor) -> bool:
    return image.strides[1] == 1 or image.shape[1] == 1


def _converted(
    b: PlanBuilder,
    x: Tensor,
    filters: Tensor,
    out: Mapped,
    plan: _Plan,
    window: Window,
    pads: Shape,
) -> None:
    if _has_pixels(out.tensor):
        plan(b, x, filters, out, window, pads)
    else:
        between = b.new_image(out.shape)
        plan(b, x, filters, Formula().over(between), window, pads)
        b.map([between], out)


def _has_heavy_weights(b: PlanBuilder, filters: Tensor, out_shape: Shape) -> bool:
    """Return whether packing all of them first would push them out of the cache, for few uses."""
    pixels = out_shape[0] * math.prod(out_shape[2:])
    is_large = b.setup.itemsize * filters.size >= b.setup.target.l2_bytes // 8
    is_wide = filters.shape[0] == 1 and filters.shape[1] >= 4 * b.setup.lanes()
    return is_large and is_wide and 0 < pixels <= _FEW_PIXELS and not filters.is_constant


def _in_chunks(
    b: PlanBuilder,
    x: Tensor,
    filters: Tensor,
    out: Mapped,
    plan: _Plan,
    window: Window,
    pads: Shape,
) -> None:
    """Take as many input channels at a time as leave their packed weights in the cache."""
    inputs, lanes = filters.shape[2], b.setup.lanes()
    growth = _GROWTH if suits_winograd(window) and max(window.strides) == 1 else 1
    count = ceil_div(growth * b.setup.itemsize * filters.size, b.setup.target.l2_bytes * 6 // 10)
    *runs, last = spans(inputs, ceil_div(inputs, count * lanes) * lanes)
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

"""Plans for a convolution and its transpose, on images in any layout and floating type.

Kernels need adjacent channels in the vectors' type. Anything else is converted band by band.
Filters are [groups, outputs per group, inputs per group, *kernel].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from convolt.codegen import ceil_div
from convolt.geometry import Placement, Window
from convolt.kernels.conv.planar_depthwise import planar_depthwise, suits_planar
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.ops.convolution.operands import channel_bands
from convolt.ops.convolution.unpacked import into_thin_image, unpacked
from convolt.plan.bands import Band, bands, clamped
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import Layer, convolve, convolve_transposed
from convolt.runtime import Tensor

_Emit = Callable[[Tensor, Tensor, Band, Mapped], None]
"""Takes an image, its filters, a band of the result, and where to write that band."""


def forward(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> None:
    if unpacked(b, x, filters, window, placement.before, out):
        return
    if _in_planes(b, x, filters, window, placement.before, out):
        return

    def emit(image: Tensor, some_filters: Tensor, band: Band, result: Mapped) -> None:
        part, pads = band.under(image, window, placement.before)
        convolve(b, Layer(part, some_filters, window, pads, result))

    _in_parts(b, x, filters, out, emit)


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
    stride, (crop, *others) = window.strides[0], placement.before

    def emit(image: Tensor, some_filters: Tensor, band: Band, result: Mapped) -> None:
        top = band.rows.start + crop
        rows = clamped(
            ceil_div(top - window.spans[0] + 1, stride),
            (band.rows.stop - 1 + crop) // stride + 1,
            x.shape[2],
        )
        moved = placement._replace(
            before=(top - rows.start * stride, *others), output=result.shape[2:]
        )
        part = Band(band.images, rows).of(image)
        convolve_transposed(b, part, some_filters, window, moved, result)

    _in_parts(b, x, filters, out, emit)


def _in_parts(b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, emit: _Emit) -> None:
    """Narrow groups are divided by channels first, since those bands need no overlap."""
    if filters.shape[1] != filters.shape[2] or b.setup.lanes() % max(1, filters.shape[1]):
        _in_bands(b, x, filters, out, emit)
        return
    for band in channel_bands(b, x, out.tensor):
        groups = filters.slice(0, band.start // filters.shape[1], len(band) // filters.shape[1])
        span = 1, band.start, len(band)
        _in_bands(b, x.slice(*span), groups, out.sliced(*span), emit)


def _in_bands(b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, emit: _Emit) -> None:
    batch, channels, rows, *_ = out.shape
    is_writable = out.tensor.strides[1] == 1 or channels == 1
    is_readable = x.dtype == b.setup.dtype and (x.strides[1] == 1 or x.shape[1] == 1)
    if is_writable and is_readable:
        emit(x, filters, Band(range(batch), range(rows)), out)
        return
    row_bytes = b.setup.itemsize * (x.size + out.tensor.size) // max(1, batch * rows)
    for band in bands(
        batch, rows, row_bytes, max(b.setup.target.l2_bytes, 4 * filters.size * b.setup.itemsize)
    ):
        part = out.viewed(band.of)
        if is_writable:
            emit(x, filters, band, part)
        else:
            between = b.new_image(part.shape)
            emit(x, filters, band, Formula().over(between))
            b.map([between], part)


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

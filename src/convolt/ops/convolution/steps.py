"""Plans for a convolution and its gradients, on images in any layout and floating type.

Kernels need adjacent channels in the vectors' type. Anything else is converted band by band.
Filters are [groups, outputs per group, inputs per group, *kernel].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from convolt.codegen import ceil_div
from convolt.geometry import Placement, Window
from convolt.kernels.conv.direct import matrix_product
from convolt.kernels.conv.planar_depthwise import planar_depthwise, suits_planar
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.sums import RUN
from convolt.plan.bands import Band, bands, clamped
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import Layer, convolve, convolve_transposed
from convolt.plan.products import product_call
from convolt.plan.reduction import reduced
from convolt.plan.windows import windows_of
from convolt.runtime import Tensor

_MOST_BAND_PIXELS = 2048  # of a weight gradient: a panel of dy over them fits L2


def forward(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> None:
    if _as_matrix_product(b, x, filters, window, placement, out):
        return
    if _in_planes(b, x, filters, window, placement.before, out):
        return

    def emit(band: Band, result: Mapped) -> None:
        part, pads = band.under(x, window, placement.before)
        convolve(b, Layer(part, filters, window, pads, result))

    _in_bands(b, x, filters, out, emit)


def transposed(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> None:
    if _as_matrix_product(b, x, filters, window, placement, out):
        return
    if max(window.strides) == 1:
        flipped = filters
        for axis, taps in enumerate(window.kernel, 3):
            flipped = flipped.slice(axis, taps - 1, taps, -1)
        pads = [span - 1 - crop for span, crop in zip(window.spans, placement.before, strict=True)]
        if _in_planes(b, x, flipped, window, pads, out):
            return
    stride, (crop, *others) = window.strides[0], placement.before

    def emit(band: Band, result: Mapped) -> None:
        top = band.rows.start + crop
        rows = clamped(
            ceil_div(top - window.spans[0] + 1, stride),
            (band.rows.stop - 1 + crop) // stride + 1,
            x.shape[2],
        )
        moved = placement._replace(
            before=(top - rows.start * stride, *others), output=result.shape[2:]
        )
        convolve_transposed(b, Band(band.images, rows).of(x), filters, window, moved, result)

    _in_bands(b, x, filters, out, emit)


def weight_gradient(
    b: PlanBuilder, x: Tensor, dy: Tensor, window: Window, placement: Placement, out: Tensor
) -> None:
    """Sum over the bands in order, so that the bits do not depend on the threads."""
    groups, outputs, inputs, *_ = out.shape
    is_depthwise = inputs == outputs == 1 and groups > 1
    row_pixels = math.prod(dy.shape[3:])
    pixel_bytes = b.setup.itemsize * (
        x.shape[1] * (1 if is_depthwise else window.taps) + dy.shape[1]
    )
    budget = min(
        max(2 * b.setup.target.l2_bytes, 4 * out.size * b.setup.itemsize),
        _MOST_BAND_PIXELS * pixel_bytes,
    )
    budget = b.setup.target.l2_bytes if is_depthwise else budget
    product = _depthwise_product if is_depthwise else _dense_product
    all_bands = list(bands(dy.shape[0], dy.shape[2], row_pixels * pixel_bytes, budget))
    total = b.scalar(0)
    for start in range(0, len(all_bands), RUN):
        # Each run of bands is summed from zero, and its last band adds the runs before it.
        running, run = b.scalar(0), all_bands[start : start + RUN]
        for band in run:
            (part, pads), grads = band.under(x, window, placement.before), band.of(dy)
            windows = windows_of(b, part, window, pads, grads.shape[2:], 1 if is_depthwise else -1)
            after = Formula().then("Add", running)
            if start and band is run[-1]:
                after = after.then("Add", total)
            running = product(b, windows, grads, groups, after)
        total = running
    b.copy(
        b.reshape(total, (groups, inputs, *window.kernel, outputs)).move_axis(-1, 1)
        if total.rank
        else total,
        out,
    )


def _depthwise_product(
    b: PlanBuilder, windows: Tensor, dy: Tensor, groups: int, after: Formula
) -> Tensor:
    factor, rank = b.floats(dy, adjacent=1), dy.rank - 2
    for _ in range(rank):
        factor = factor.with_axis(2)
    return reduced(
        b,
        "sum",
        Formula().then("Mul", factor).over(windows),
        [0, *range(2 + rank, windows.rank)],
        after,
    )


def _dense_product(
    b: PlanBuilder, windows: Tensor, dy: Tensor, groups: int, after: Formula
) -> Tensor:
    """Return [groups, inputs * taps, outputs]: the matrix of windows times dy."""
    source = windows.move_axis(0, dy.rank - 1)
    pixels = dy.size // dy.shape[1]
    rows = source.size // pixels // groups
    # The spare columns keep the rows of a tile out of each other's cache sets.
    matrix = Tensor.empty((groups, rows, (ceil_div(pixels, 16) | 1) * 16), b.setup.dtype).slice(
        2, 0, pixels
    )
    b.copy(source, b.reshape(matrix, source.shape))
    by_group = dy.split_axis(1, groups).move_axis(1, 0).move_axis(2, -1)
    out = after.over(Tensor.empty((groups, rows, by_group.shape[-1]), b.setup.dtype))
    call, _ = product_call(b, [by_group], [matrix], out)
    return b.emit("matmul", [matrix, dy], out, call)


def _in_bands(
    b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, emit: Callable[[Band, Mapped], None]
) -> None:
    batch, channels, rows, *_ = out.shape
    is_writable = out.tensor.strides[1] == 1 or channels == 1
    is_readable = x.dtype == b.setup.dtype and (x.strides[1] == 1 or x.shape[1] == 1)
    if is_writable and is_readable:
        emit(Band(range(batch), range(rows)), out)
        return
    row_bytes = b.setup.itemsize * (x.size + out.tensor.size) // max(1, batch * rows)
    for band in bands(
        batch, rows, row_bytes, max(b.setup.target.l2_bytes, 4 * filters.size * b.setup.itemsize)
    ):
        part = out.viewed(band.of)
        if is_writable:
            emit(band, part)
        else:
            between = b.new_image(part.shape)
            emit(band, Formula().over(between))
            b.map([between], part)


def _in_planes(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, pads: Sequence[int], out: Mapped
) -> bool:
    """Convolve planar images where they lie, if the layer is depthwise."""
    is_planar = x.strides[-1] == out.tensor.strides[-1] == 1
    if not (
        is_planar and filters.shape[1:3] == (1, 1) and suits_planar(b.setup, window, out.shape[-1])
    ):
        return False
    call = planar_depthwise(
        b.setup, x, b.reshape(filters, (x.shape[1], *window.kernel)), out, window, pads
    )
    b.emit("depthwise", [x, filters], out, call)
    return True


def _as_matrix_product(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, placement: Placement, out: Mapped
) -> bool:
    """Multiply the filters by planar images where they lie, if that is all that a layer does."""
    groups, outputs, inputs, *_ = filters.shape
    batch, pixels = x.shape[0], math.prod(x.shape[2:])
    is_pointwise = window.taps == max(window.strides) == 1 and not any(
        placement.before + placement.after
    )
    is_planar = (
        x.is_dense(range(2, x.rank)) and out.tensor.is_contiguous and x.dtype == b.setup.dtype
    )
    if not (is_pointwise and is_planar and groups == 1 and pixels >= 8 * b.setup.lanes()):
        return False
    matrix = b.floats(b.reshape(filters, (1, outputs, inputs)), adjacent=-1).broadcast_to(
        (batch, outputs, inputs)
    )
    images = b.reshape(x, (batch, inputs, pixels))
    result = out.viewed(lambda tensor: b.reshape(tensor, (batch, outputs, pixels)))
    b.emit("pointwise", [x, filters], out, matrix_product(b.setup, matrix, images, result))
    return True

"""Layers whose filters read fewer channels than a vector has: depthwise and first layers."""

from __future__ import annotations

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.kernels.conv.groups import Groups
from convolt.kernels.conv.phases import phased_filters, phased_taps, split_phases
from convolt.kernels.conv.planar_depthwise import planar_depthwise
from convolt.kernels.conv.sliding import (
    SlidingFilters,
    SlidingSchedule,
    pack_sliding,
    sliding,
)
from convolt.kernels.conv.stacks import pack_stacks
from convolt.kernels.conv.stem import pack_stem, stem, suits_stem
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.tile import Panels
from convolt.plan.builder import PlanBuilder, split_like
from convolt.plan.bundle import Bundle
from convolt.plan.conv.dense import choose_winograd, directly
from convolt.plan.conv.layer import Layer, Remaining
from convolt.plan.padding import padded_with
from convolt.plan.quantized import in_order
from convolt.plan.values import last_channels
from convolt.runtime import Setup, Tensor, filled_by

_WIDE_PATCH = 8
_MOST_PLANAR_TAPS = 256  # all are straight-line code


def by_planes(b: PlanBuilder, layer: Layer) -> Remaining:
    """Filter a few channels one by one, with vectors along the rows, as blurs and SSIM need."""
    window, lanes, (_, channels, *_, width) = layer.window, b.setup.lanes(), layer.out.shape
    is_few = layer.inputs == layer.outputs == 1 and 4 * channels <= lanes <= width
    is_suited = len(window.kernel) == 2 and window.strides[1] <= 2 and b.setup.dtype.kind == "f"
    if not (is_few and is_suited and 1 < window.taps <= _MOST_PLANAR_TAPS):
        return None
    x, filters = layer.image(b, adjacent=-1), b.reshape(layer.filters, (channels, *window.kernel))
    planes = Tensor.empty(layer.out.shape, b.setup.dtype)
    call = planar_depthwise(b.setup, x, filters, Formula().over(planes), window, layer.pads)
    return layer.done_by(b, "depthwise", call, elementwise(b.setup, planes, layer.out))


def by_sliding(b: PlanBuilder, layer: Layer) -> Remaining:
    groups, lanes = Groups(layer.inputs, layer.outputs), b.setup.lanes()
    # A group that has a vector to itself is better off as a product, unless that is very shallow.
    if layer.groups == 1 or groups.per_vector(lanes) < (1 if 4 * groups.inputs <= lanes else 2):
        return None
    # Integers are packed as constants, so no step may copy them to reshape them.
    filters = b.packed(in_order, layer.filters) if layer.zero else layer.filters
    filters = b.reshape(filters, (layer.out.shape[1], *filters.shape[2:]))
    pieces = b.pieces(layer.x) if groups == (1, 1) else [b.tensor(layer.x)]
    image = Bundle.joined([layer._replace(x=piece).image(b) for piece in pieces])
    dot, window, pads = _dot(b, layer), layer.window, layer.pads
    calls, results = [], split_like(_out(b, layer), image.parts)
    for start, part, result in zip(image.starts, image.parts, results, strict=True):
        source, out = last_channels(part), result.viewed(last_channels)
        schedule = SlidingSchedule.derive(b.setup, source, out.shape, window, pads, groups, dot)
        own = filters.slice(0, start, result.shape[1])
        if schedule.stacks:
            packed = b.packed(
                pack_stacks, own, groups, schedule.stacks, window.lifted(3), schedule.unrolled
            )
        else:
            packed = b.packed(pack_sliding, own, groups)
        weights = SlidingFilters(packed, groups, schedule)
        calls.append(
            sliding(b.setup, "convolve", source, out, window, pads, weights, layer.padding(b))
        )
    return layer.done_by(b, "small groups" if layer.inputs > 1 else "depthwise", *calls)


def by_phases(b: PlanBuilder, layer: Layer) -> Remaining:
    """Run a first layer with stride 2 by Winograd's algorithm, if its kernel is large."""
    (kernel, strides, dilations), pads = layer.window, layer.pads
    is_large = strides[-2:] == (2, 2) and min(kernel[-2:]) >= 5
    if not (is_large and _is_first(layer) and b.setup.dtype.kind == "f"):
        return None
    batch, channels, *depth, height, width = layer.x.shape
    pitch = ceil_div(4 * channels, b.setup.lanes()) * b.setup.lanes()
    shape = (batch, *depth, ceil_div(height, 2), ceil_div(width, 2), pitch)
    halved = Tensor.empty(shape, b.setup.dtype).slice(-1, 0, 4 * channels)
    taps = phased_taps(kernel, pads)
    phased = layer._replace(
        x=halved.move_axis(-1, 1),
        filters=b.packed(phased_filters, layer.filters, (pads[-2] % 2, pads[-1] % 2)),
        window=Window((*kernel[:-2], taps, taps), (*strides[:-2], 1, 1), dilations),
        pads=(*pads[:-2], *(ceil_div(pad, 2) for pad in pads[-2:])),
    )
    if (chosen := choose_winograd(b, phased, rim=1)) is None:
        return None
    split = split_phases(b.setup, last_channels(b.floats(layer.x, adjacent=-1)), halved)
    return layer.done_by(
        b, str(chosen), split, chosen.call(b, phased), precision=chosen.product.precision
    )


def by_patches(b: PlanBuilder, layer: Layer) -> Remaining:
    """Where windows tile the rows of a planar image, each row of one serves as a pixel's channels.

    The image's own channels are then one more axis, and the layer is deep enough for any product.
    """
    (kernel, strides, dilations), width = layer.window, layer.window.kernel[-1]
    is_tiling = strides[-1] == width and dilations[-1] == 1 and layer.pads[-1] == 0
    is_worth = width >= _WIDE_PATCH and layer.outputs >= 4 * b.setup.lanes() and not layer.zero
    count = layer.out.shape[-1]
    if not (is_tiling and is_worth and _is_first(layer) and count * width <= layer.x.shape[-1]):
        return None
    rows = layer.image(b, adjacent=-1).slice(-1, 0, count * width).split_axis(-1, count)
    filters = layer.filters.move_axis(-1, 2)
    patches = layer._replace(
        x=rows.move_axis(-1, 1),
        filters=filters.with_axis(filters.rank),
        window=Window((layer.inputs, *kernel[:-1], 1), (1, *strides[:-1], 1), (1, *dilations)),
        pads=(0, *layer.pads),
        out=layer.out.viewed(lambda t: t.with_axis(2)),
    )
    return directly(b, patches)


def by_stem(b: PlanBuilder, layer: Layer) -> Remaining:
    return _by_stem(b, layer) if _is_first(layer) else None


def by_wide_stem(b: PlanBuilder, layer: Layer) -> Remaining:
    """A planar image of more channels is read in place too, where Winograd does not pay."""
    x, is_single = layer.x, layer.groups == 1 and b.setup.dtype.kind == "f"
    is_planar = isinstance(x, Tensor) and x.strides[-1] == 1 and x.strides[1] != 1
    is_thin = suits_stem(layer.inputs, layer.window, b.setup.lanes() - 1)
    is_worth = layer.window.taps > 1 and layer.outputs >= b.setup.lanes() // 2
    return _by_stem(b, layer) if is_single and is_planar and is_thin and is_worth else None


def _by_stem(b: PlanBuilder, layer: Layer) -> Remaining:
    x, panels = last_channels(layer.image(b, adjacent=-1)), Panels.derive(b.setup, layer.outputs)
    filters, dot = layer.filters.move_axis(1, -1), _dot(b, layer)
    weights = b.packed(pack_stem, panels, filters, dot)
    out = _out(b, layer).viewed(last_channels)
    call = stem(b.setup, x, weights, panels, out, layer.window, layer.pads, dot, layer.zero)
    return layer.done_by(b, "first layer", call)


def by_rows(b: PlanBuilder, layer: Layer) -> Remaining:
    """Each row of a window is one run of a dense, padded image, and so serves as a pixel.

    Finding a tap would otherwise take longer than multiplying its few channels.
    """
    (kernel, strides, dilations), pads = layer.window, layer.pads
    is_thin = layer.groups == 1 and 0 < layer.inputs < b.setup.lanes() and b.setup.dtype.kind == "f"
    is_long = kernel[-1] >= max(3, layer.inputs // 2)
    if not (is_thin and is_long and dilations[-1] == 1 and layer.out.tensor.size):
        return None
    x, count = b.floats(layer.x), layer.out.shape[-1]
    after = (count - 1) * strides[-1] + kernel[-1] - pads[-1] - x.shape[-1]
    if pads[-1] < 0 or not x.size:
        return None
    order = [0, *range(2, x.rank), 1]
    if pads[-1] or after > 0 or not x.is_dense([x.rank - 1, 1]):
        x = padded_with(b, x, {x.rank - 1: (pads[-1], max(0, after))}, b.scalar(0), order)
    batch, channels, *sizes, _ = x.shape
    rows = x.view(
        (batch, kernel[-1] * channels, *sizes, count),
        (x.strides[0], 1, *x.strides[2:-1], strides[-1] * channels),
    )
    joined = layer._replace(
        x=rows,
        filters=b.packed(_rows_as_inputs, layer.filters),
        window=Window((*kernel[:-1], 1), (*strides[:-1], 1), dilations),
        pads=(*pads[:-1], 0),
        idle_taps=layer.idle_taps // kernel[-1],
    )
    return directly(b, joined)


def _rows_as_inputs(setup: Setup, filters: Tensor) -> Tensor:
    groups, outputs, inputs, *kernel, width = filters.shape
    joined = Tensor.empty((groups, outputs, width * inputs, *kernel, 1), filters.dtype)
    parted = Formula().over(joined.split_axis(2, width))
    moved = filters.move_axis(-1, 2).with_axis(filters.rank)
    return filled_by(joined, elementwise(setup, moved, parted))


def _dot(b: PlanBuilder, layer: Layer) -> Dot | None:
    return layer.zero and Dot.fastest(b.setup.target, layer.filters.dtype)


def _out(b: PlanBuilder, layer: Layer) -> Mapped:
    dot = _dot(b, layer)
    return layer.from_offset(b, dot.offset(b.setup.target)) if dot else layer.out


def _is_first(layer: Layer) -> bool:
    """Return whether a layer is best read planar. A pointwise one on pixels is not."""
    x, is_thin = layer.x, layer.groups == 1 and suits_stem(layer.inputs, layer.window)
    return is_thin and isinstance(x, Tensor) and (layer.window.taps > 1 or x.strides[1] != 1)

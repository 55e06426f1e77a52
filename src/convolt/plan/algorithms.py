"""Choose an algorithm for a convolution, and pack its weights."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.kernels.mapped import Mapped
from convolt.kernels.packing import pack_panels
from convolt.kernels.pairing import paired_panels
from convolt.kernels.phases import phased_filters, phased_taps, split_phases
from convolt.kernels.sliding import fits_in_lanes, pack_sliding, sliding
from convolt.kernels.stem import stem, suits_stem
from convolt.kernels.tile import Panels
from convolt.kernels.winograd import winograd
from convolt.kernels.winograd_form import Form, suits_winograd
from convolt.kernels.winograd_weights import pack_winograd, pair_winograd, winograd_panels
from convolt.plan.builder import PlanBuilder, last_channels, split_like
from convolt.plan.bundle import Bundle
from convolt.plan.costs import winograd_form
from convolt.plan.products import product_call
from convolt.runtime import Call, Shape, Tensor

Image = Tensor | Bundle


class Layer(NamedTuple):
    """A checked convolution."""

    filters: Tensor
    """[groups, outputs per group, inputs per group, *kernel]"""
    window: Window
    pads: Shape
    """The padding before each axis. It may be negative; the output's size implies the rest."""
    key: Hashable = None
    """What tells these filters from the others of the same task."""
    gate: Tensor | None = None
    """For a pointwise layer on one tensor: a factor for each input channel."""


def choose(b: PlanBuilder, x: Image, layer: Layer, out: Mapped) -> tuple[str, Sequence[Call]]:
    """Return the name of the fastest algorithm, and its calls."""
    filters, window = layer.filters, layer.window
    groups, outputs, inputs, *_ = filters.shape
    if groups > 1 and fits_in_lanes(b.target, inputs, outputs):
        return "small groups" if inputs > 1 else "depthwise", _sliding(b, x, layer, out)
    is_thin = groups == 1 and suits_stem(inputs, window)
    if is_thin and isinstance(x, Tensor) and (window.taps > 1 or x.strides[1] != 1):
        planar = b.floats(x, adjacent=-1)
        return _by_phases(b, planar, layer, out) or ("first layer", [_stem(b, planar, layer, out)])
    image = b.channels_last(x if groups == 1 else b.tensor(x))
    if not image.is_in_order:
        # Reorder the filters' input channels to match the image's memory.
        key = (layer.key, image.order)
        stored = b.cached(
            key, lambda: Tensor.wrap(filters.contents().take(np.argsort(image.order), 2))
        )
        layer = layer._replace(filters=stored, key=key)
    is_whole = not any([part.shape[1] % b.target.lanes() for part in image.parts])
    if form := fitting_form(b, layer, out.shape, may_pair=is_whole):
        algorithm, call = _winograd(b, image, layer, out, form)
        return algorithm, [call]
    call, is_paired = _direct(b, image, layer, out)
    algorithm = "grouped" if groups > 1 else "direct" if window.taps > 1 else "pointwise"
    return algorithm + " (paired)" * is_paired, [call]


def _direct(b: PlanBuilder, image: Bundle, layer: Layer, out: Mapped) -> tuple[Call, bool]:
    filters, window, pads, key, gate = layer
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
        b, (key, widths), weights, sources, result, None if is_pointwise else window, pads, gate
    )


def _stem(b: PlanBuilder, x: Tensor, layer: Layer, out: Mapped) -> Call:
    filters, window, pads, key, _ = layer
    panels = Panels.derive(b.target, out.shape[1])
    weights = b.packed(
        ("stem", key), filters, lambda: pack_panels(b.target, panels, [filters.move_axis(1, -1)])
    )
    return stem(
        b.target, last_channels(x), weights, panels, out.viewed(last_channels), window, pads
    )


def fitting_form(b: PlanBuilder, layer: Layer, shape: Shape, *, may_pair: bool) -> Form | None:
    """Return the form of Winograd's algorithm to use, if any."""
    filters = layer.filters
    groups = filters.shape[0]
    if not (suits_winograd(layer.window) and b.may_reorder):
        return None
    return winograd_form(
        b.target,
        filters.shape,
        layer.window.strides[-2:],
        shape,
        is_packed_once=filters.is_constant,
        may_pair=may_pair and groups == 1,
    )


def _winograd(
    b: PlanBuilder, image: Bundle, layer: Layer, out: Mapped, form: Form
) -> tuple[str, Call]:
    filters, window, pads, key, _ = layer
    panels, paired = paired_panels(b.target, out.shape[1]), None
    if form.is_paired:
        paired = b.cached((form, key), lambda: pair_winograd(b.target, filters, form, panels))
    if paired is None:
        form = form._replace(is_paired=False)
        panels = winograd_panels(b.target, filters.shape[2], filters.shape[1])
    weights = paired or b.packed(
        (form, key), filters, lambda: pack_winograd(b.target, filters, form, panels)
    )
    sources, result = [last_channels(part) for part in image.parts], out.viewed(last_channels)
    return str(form), winograd(
        b.target, sources, weights, panels, result, form, window, pads, filters.shape[0]
    )


def _by_phases(
    b: PlanBuilder, x: Tensor, layer: Layer, out: Mapped
) -> tuple[str, list[Call]] | None:
    """Run a first layer with stride 2 by Winograd's algorithm, if its kernel is large."""
    filters, (kernel, strides, dilations), pads, key, _ = layer
    if strides[-2:] != (2, 2) or min(kernel[-2:]) < 5 or not filters.is_constant:
        return None
    taps, key = phased_taps(kernel, pads), ("phases", key, pads[-2] % 2, pads[-1] % 2)
    phased = Layer(
        b.cached(key, lambda: Tensor.wrap(phased_filters(filters.contents(), pads))),
        Window((*kernel[:-2], taps, taps), (*strides[:-2], 1, 1), dilations),
        (*pads[:-2], *(ceil_div(pad, 2) for pad in pads[-2:])),
        key,
    )
    form = fitting_form(b, phased, out.shape, may_pair=False)
    if form is None:
        return None
    batch, channels, *depth, height, width = x.shape
    pitch = ceil_div(4 * channels, b.target.lanes()) * b.target.lanes()
    shape = (batch, *depth, ceil_div(height, 2), ceil_div(width, 2), pitch)
    halved = Tensor.empty(shape, x.dtype).slice(-1, 0, 4 * channels)
    algorithm, call = _winograd(b, Bundle.of(halved.move_axis(-1, 1)), phased, out, form)
    return algorithm, [split_phases(b.target, last_channels(x), halved), call]


def _sliding(b: PlanBuilder, x: Image, layer: Layer, out: Mapped) -> list[Call]:
    _, window, pads, key, _ = layer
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

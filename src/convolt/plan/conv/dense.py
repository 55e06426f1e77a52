"""Choose an algorithm for a convolution, and pack its weights."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.kernels.conv.phases import phased_filters, phased_taps, split_phases
from convolt.kernels.conv.sliding import fits_in_lanes, pack_sliding, sliding
from convolt.kernels.conv.stem import stem, suits_stem
from convolt.kernels.conv.winograd.form import Form, suits_winograd
from convolt.kernels.conv.winograd.kernel import winograd
from convolt.kernels.conv.winograd.weights import (
    WinogradWeights,
    pack_taps,
    survey_taps,
    transform_taps,
    winograd_panels,
)
from convolt.kernels.epilogue.mapped import Mapped
from convolt.kernels.products.packing import pack_panels
from convolt.kernels.products.pairing import pair_matrices, paired_panels
from convolt.kernels.products.survey import most_ignored
from convolt.kernels.products.tile import Panels
from convolt.plan.builder import PAIRING, WINOGRAD, PlanBuilder, last_channels, split_like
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
    """What tells these filters from the others of the same origin."""
    gate: Tensor | None = None
    """For a pointwise layer on one tensor: a factor for each input channel."""


def choose(b: PlanBuilder, x: Image, layer: Layer, out: Mapped) -> tuple[str, Sequence[Call]]:
    """Return the name of the fastest algorithm, and its calls."""
    filters, window = layer.filters, layer.window
    groups, outputs, inputs, *_ = filters.shape
    if groups > 1 and fits_in_lanes(b.setup, inputs, outputs):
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
    is_whole = not any([part.shape[1] % b.setup.lanes() for part in image.parts])
    form = fitting_form(b, layer, out.shape, may_pair=is_whole)
    if form and (found := _winograd(b, image, layer, out, form)):
        return found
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
    panels = Panels.derive(b.setup, out.shape[1])
    weights = b.packed(
        ("stem", key), filters, lambda: pack_panels(b.setup, panels, [filters.move_axis(1, -1)])
    )
    return stem(b.setup, last_channels(x), weights, panels, out.viewed(last_channels), window, pads)


def fitting_form(b: PlanBuilder, layer: Layer, shape: Shape, *, may_pair: bool) -> Form | None:
    """Return the form of Winograd's algorithm to use, if any."""
    filters = layer.filters
    groups = filters.shape[0]
    if not (suits_winograd(layer.window) and b.may_use(WINOGRAD)):
        return None
    return winograd_form(
        b.setup,
        filters.shape,
        layer.window.strides[-2:],
        shape,
        is_packed_once=filters.is_constant,
        may_pair=may_pair and groups == 1 and b.may_use(PAIRING),
    )


def _winograd(
    b: PlanBuilder, image: Bundle, layer: Layer, out: Mapped, form: Form
) -> tuple[str, list[Call]] | None:
    """Return None if the padding or the weights would keep the rounding from staying local."""
    window, pads = layer.window, layer.pads
    whole_taps = form.whole_taps[-len(pads) :]
    axes = zip(image.shape[2:], out.shape[2:], window.strides, pads, whole_taps, strict=True)
    if any(
        [pad > t[-1] or (count - 1) * s + t[0] >= size + pad for size, count, s, pad, t in axes]
    ):
        return None  # some window has no pixel of the image to be its witness
    weights = _winograd_weights(b, layer, form) if form.is_paired else None
    weights = weights or _winograd_weights(b, layer, form._replace(is_paired=False))
    if weights is None:
        return None
    sources, result = [last_channels(part) for part in image.parts], out.viewed(last_channels)
    return str(weights.form), [winograd(b.setup, sources, weights, result, window, pads)]


def _winograd_weights(b: PlanBuilder, layer: Layer, form: Form) -> WinogradWeights | None:
    """Constant weights are judged now. Others are judged by the kernel, which doubts them."""
    target, filters, (_, outputs, inputs, *_) = b.setup, layer.filters, layer.filters.shape
    if form.is_paired:
        panels, layout = paired_panels(target, outputs), Panels(outputs, 1, 1, is_ragged=False)
    else:
        panels = layout = winograd_panels(target, inputs, outputs)

    def make() -> WinogradWeights | None:
        taps = b.filled(filters, pack_taps(target, filters, form, layout))
        ignored = b.filled(filters, survey_taps(target, taps, form, layout))
        if filters.is_constant and ignored.contents().max() > most_ignored(inputs):
            return None
        planes = b.filled(filters, transform_taps(target, taps, form, layout))
        packed = pair_matrices(target, planes.contents()[0], panels) if form.is_paired else planes
        return packed and WinogradWeights(form, panels, packed, filters, ignored)

    return b.derived((form, layer.key), filters, make)


def _by_phases(
    b: PlanBuilder, x: Tensor, layer: Layer, out: Mapped
) -> tuple[str, list[Call]] | None:
    """Run a first layer with stride 2 by Winograd's algorithm, if its kernel is large."""
    filters, (kernel, strides, dilations), pads, key, _ = layer
    if strides[-2:] != (2, 2) or min(kernel[-2:]) < 5 or not filters.is_constant:
        return None
    taps, key = phased_taps(kernel, pads), ("phases", key, pads[-2] % 2, pads[-1] % 2)
    phased = Layer(
        b.cached(key, lambda: phased_filters(filters, pads)),
        Window((*kernel[:-2], taps, taps), (*strides[:-2], 1, 1), dilations),
        (*pads[:-2], *(ceil_div(pad, 2) for pad in pads[-2:])),
        key,
    )
    form = fitting_form(b, phased, out.shape, may_pair=False)
    if form is None:
        return None
    batch, channels, *depth, height, width = x.shape
    pitch = ceil_div(4 * channels, b.setup.lanes()) * b.setup.lanes()
    shape = (batch, *depth, ceil_div(height, 2), ceil_div(width, 2), pitch)
    halved = Tensor.empty(shape, x.dtype).slice(-1, 0, 4 * channels)
    found = _winograd(b, Bundle.of(halved.move_axis(-1, 1)), phased, out, form._replace(rim=1))
    return found and (found[0], [split_phases(b.setup, last_channels(x), halved), *found[1]])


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
            functools.partial(pack_sliding, b.setup, own),
        )
        calls.append(
            sliding(
                b.setup,
                "convolve",
                last_channels(part),
                result.viewed(last_channels),
                window,
                pads,
                weights,
            )
        )
    return calls

"""Layers that are matrix products: by Winograd's algorithm, or directly."""

from __future__ import annotations

from typing import NamedTuple

from convolt.kernels.conv.winograd import late, whole
from convolt.kernels.conv.winograd.form import Form, suits_winograd
from convolt.kernels.conv.winograd.kernel import winograd
from convolt.kernels.conv.winograd.weights import WinogradWeights, pack_winograd
from convolt.kernels.products import Product, ranked
from convolt.kernels.products.dots import Dot
from convolt.plan.builder import WINOGRAD, PlanBuilder
from convolt.plan.bundle import Bundle
from convolt.plan.conv.costs import Outline, winograd_forms
from convolt.plan.conv.layer import Layer, Remaining, reordered
from convolt.plan.products import product_call
from convolt.plan.values import last_channels
from convolt.runtime import Call, Tensor


class Winograd(NamedTuple):
    form: Form
    product: Product
    weights: WinogradWeights

    def call(self, b: PlanBuilder, layer: Layer) -> Call:
        sources = [last_channels(part) for part in _image(b, layer).parts]
        out = layer.from_offset(b, whole.OFFSET).viewed(last_channels)
        geometry = layer.window, layer.pads, layer.padding(b)
        return winograd(b.setup, self.form, self.product, sources, self.weights, out, *geometry)

    def __str__(self) -> str:
        return f"{self.form}{self.product.label}"


def by_winograd(b: PlanBuilder, layer: Layer) -> Remaining:
    chosen = choose_winograd(b, layer)
    return chosen and layer.done_by(
        b, str(chosen), chosen.call(b, layer), precision=chosen.product.precision
    )


def faster_forms(b: PlanBuilder, layer: Layer) -> list[Form]:
    """Return the forms of Winograd's algorithm that beat direct convolution, best first."""
    is_possible = b.setup.dtype.kind == "f" or layer.zero is not None
    if WINOGRAD in b.disabled or not (is_possible and suits_winograd(layer.window)):
        return []
    return winograd_forms(b.setup, _outline(b, layer), b.disabled)


def choose_winograd(b: PlanBuilder, layer: Layer, rim: int = 0) -> Winograd | None:
    """Return None also if the padding or the weights would keep the rounding from staying local.

    Integers whose sums might overflow in one form try the next.
    """
    for form in faster_forms(b, layer):
        if not (layer.zero or _has_witnesses(layer, form := form._replace(rim=rim))):
            return None
        filters, problem = _stored_filters(b, layer), _outline(b, layer).problem(form)
        kinds = [] if form.is_late else ranked(b.setup, problem, b.disabled)
        products = [kind.fitted(b.setup, problem) for _, kind in kinds]
        for product in products or [late.product(b.setup, layer.outputs)]:
            if (weights := b.derived(pack_winograd, filters, form, product)) is not None:
                return Winograd(form, product, weights)
    return None


def directly(b: PlanBuilder, layer: Layer) -> Remaining:
    image, filters = _image(b, layer), _stored_filters(b, layer)
    groups, window, out = layer.groups, layer.window, layer.out

    def by_group(tensor: Tensor) -> Tensor:
        (batch, channels, *sizes), (image_step, step, *steps) = tensor.shape, tensor.strides
        share = channels // groups
        return tensor.view((groups, batch, *sizes, share), (share * step, image_step, *steps, step))

    by_tap = filters.permute([0, *range(3, filters.rank), 2, 1])
    weights = [
        by_tap.slice(-2, start, part.shape[1] // groups)
        for start, part in zip(image.starts, image.parts, strict=True)
    ]
    parts, axes = image.parts, zip(image.shape[2:], out.shape[2:], window.strides, strict=True)
    is_inside = all([(count - 1) * stride < size for size, count, stride in axes])
    is_pointwise = window.taps == 1 and is_inside and not any(layer.pads)
    for axis, stride in enumerate(window.strides, 2):
        if is_pointwise and image.shape[axis] != out.shape[axis]:
            parts = tuple(part.slice(axis, 0, out.shape[axis], stride) for part in parts)
    call, product = product_call(
        b,
        weights,
        list(map(by_group, parts)),
        out.viewed(by_group),
        None if is_pointwise else window,
        layer.pads,
        layer.gate,
        layer.zero,
    )
    algorithm = "grouped" if groups > 1 else "direct" if window.taps > 1 else "pointwise"
    return layer.done_by(b, algorithm + product.label, call, precision=product.precision)


def _image(b: PlanBuilder, layer: Layer) -> Bundle:
    return b.channels_last(layer.x if layer.groups == 1 else b.tensor(layer.x))


def _stored_filters(b: PlanBuilder, layer: Layer) -> Tensor:
    """Return the filters with their input channels in the order in which `_image` holds them."""
    x = layer.x
    if layer.groups > 1 or not isinstance(x, Bundle) or x.is_in_order:
        return layer.filters
    return b.packed(reordered, layer.filters, 2, x.order)


def _outline(b: PlanBuilder, layer: Layer) -> Outline:
    filters, widths = layer.filters, tuple([part.shape[1] for part in Bundle.of(layer.x).parts])
    strides, integers = layer.window.strides[-2:], layer.zero and filters.dtype
    lanes = b.setup.lanes() * (Dot.SHORTS.value if integers else 1)
    is_ragged = any([width % lanes for width in widths])
    return Outline(
        filters.shape,
        strides,
        layer.out.shape,
        filters.is_constant,
        is_ragged,
        any([width % lanes for width in widths[:-1]]),
        integers,
    )


def _has_witnesses(layer: Layer, form: Form) -> bool:
    """Return whether every window has a pixel of the image at one of its whole taps."""
    sizes, counts, pads = layer.x.shape[2:], layer.out.shape[2:], layer.pads
    axes = zip(
        sizes, counts, layer.window.strides, pads, form.whole_taps[-len(pads) :], strict=True
    )
    return all(
        [pad <= taps[-1] and (n - 1) * s + taps[0] < size + pad for size, n, s, pad, taps in axes]
    )

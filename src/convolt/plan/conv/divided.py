"""Emit a convolution, whole or divided into simpler ones that are faster together."""

from __future__ import annotations

import itertools
import math

import numpy as np

from convolt.geometry import Placement, Window, tap_outputs, transposed_phases
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.limits import MOST_PHASES, check_limit
from convolt.plan.builder import PlanBuilder, last_channels
from convolt.plan.bundle import Bundle
from convolt.plan.conv.dense import Image, Layer, choose, fitting_form
from convolt.plan.costs import splitting_taps_pays
from convolt.runtime import Shape, Tensor

_MOST_SEPARATE_GROUPS = 8
_MOST_SUBGRIDS = 400
_FEWEST_IN_SUBGRID = 2**15  # elements, to be worth a step


def convolve(b: PlanBuilder, x: Image, layer: Layer, out: Mapped) -> Tensor:
    """Convolve [batch, channels, *spatial] into out, whose channels are adjacent."""
    flops = 2 * out.tensor.size * layer.filters.shape[2] * layer.window.taps
    layer = _without_idle_taps(layer, x.shape, out.shape)
    groups, outputs, inputs, *_ = layer.filters.shape
    if 1 < groups <= _MOST_SEPARATE_GROUPS and min(inputs, outputs) >= 2 * b.setup.lanes():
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
    elif _suits_single_taps(b, x, layer, out.shape):
        _by_taps(b, b.floats(x, adjacent=1), layer, out)
    else:
        algorithm, calls = choose(b, x, layer, out)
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


def _without_idle_taps(layer: Layer, shape: Shape, out_shape: Shape) -> Layer:
    """Drop the outer taps that only ever meet padding."""
    filters, window, pads, key, _ = layer
    if all([span <= size for span, size in zip(window.spans, shape[2:], strict=True)]):
        return layer
    kept = []
    for axis, reached in enumerate(_reached(layer, shape, out_shape)):
        live = [tap for tap, outputs in enumerate(reached) if outputs] or [0]
        kept.append(range(live[0], live[-1] + 1))
        filters = filters.slice(3 + axis, live[0], len(kept[-1]))
    moved = zip(pads, kept, window.dilations, strict=True)
    return layer._replace(
        filters=filters,
        window=window._replace(kernel=filters.shape[3:]),
        pads=tuple(pad - taps.start * dilation for pad, taps, dilation in moved),
        key=(key, *kept),
    )


def _reached(layer: Layer, shape: Shape, out_shape: Shape) -> list[list[range]]:
    """Return, for each axis and tap, the outputs for which the tap lies inside the image."""
    axes = enumerate(zip(shape[2:], out_shape[2:], layer.pads, strict=True))
    return [tap_outputs(size, count, axis, layer.window, pad) for axis, (size, count, pad) in axes]


def _suits_single_taps(b: PlanBuilder, x: Image, layer: Layer, shape: Shape) -> bool:
    groups, _, inputs, *_ = layer.filters.shape
    if groups > 1 or layer.window.taps == 1 or max(layer.window.dilations) == 1:
        return False
    inside = math.prod(sum(map(len, reached)) for reached in _reached(layer, x.shape, shape))
    return splitting_taps_pays(b.setup, inputs, shape, layer.window.taps, inside)


def _by_taps(b: PlanBuilder, x: Tensor, layer: Layer, out: Mapped) -> None:
    """Add up a pointwise layer for each tap, over just the pixels where it is inside the image."""
    filters, (kernel, strides, dilations), pads, key, _ = layer
    rank, reached = len(kernel), _reached(layer, x.shape, out.shape)
    total = b.copy(b.scalar(0), b.new_image(out.shape))
    for taps in np.ndindex(*kernel):
        source, part, picked = x, total, filters
        for axis, (tap, stride) in enumerate(zip(taps, strides, strict=True)):
            outputs = reached[axis][tap]
            first = outputs.start * stride + tap * dilations[axis] - pads[axis]
            source = source.slice(2 + axis, first, len(outputs), stride)
            part = part.slice(2 + axis, outputs.start, len(outputs))
            picked = picked.slice(3 + axis, tap, 1)
        if part.size:
            single = Layer(picked, Window.checked((1,) * rank), (0,) * rank, (key, taps))
            term = convolve(b, source, single, Formula().over(b.new_image(part.shape)))
            b.map([term], Formula().then("Add", part).over(part))
    b.map([total], out)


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
    plain = layer._replace(window=Window.checked(kernel))
    return (
        smallest >= 7
        and filters.shape[0] == 1
        and fitting_form(b, plain, (*shape[:2], *sides), may_pair=False) is not None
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

"""Ways to divide a convolution into simpler ones that are faster together."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator

import numpy as np

from convolt.geometry import Progression, Window
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.products import Problem
from convolt.kernels.products.tile import WIDEST_FOLD
from convolt.plan.builder import WORD_BYTES, PlanBuilder
from convolt.plan.bundle import Bundle
from convolt.plan.chunks import chunk_size, chunks
from convolt.plan.conv.costs import splitting_taps_pays
from convolt.plan.conv.dense import faster_forms
from convolt.plan.conv.layer import Layer, Remaining
from convolt.plan.quantized import as_words, in_whole_words, minus_zero, widened, zero_filled
from convolt.runtime import Tensor

_MOST_SEPARATE_GROUPS = 8
_MOST_SUBGRIDS = 400
_SMALLEST_STACKED = 6  # pixels on a side. With fewer, skipping the padding saves more.
_FEWEST_IN_SUBGRID = 2**15  # elements, to be worth a step


def without_idle_taps(b: PlanBuilder, layer: Layer) -> Remaining:
    """Drop the outer taps that only ever meet padding."""
    filters, window, pads = layer.filters, layer.window, []
    if all([span <= size for span, size in zip(window.spans, layer.x.shape[2:], strict=True)]):
        return None
    for axis, reached in enumerate(layer.reached()):
        live = [tap for tap, outputs in enumerate(reached) if outputs] or [0]
        filters = filters.slice(3 + axis, live[0], live[-1] + 1 - live[0])
        pads.append(layer.pads[axis] - live[0] * window.dilations[axis])
    smaller = window._replace(kernel=filters.shape[3:])
    if smaller == window:
        return None
    idle = layer.idle_taps + window.taps - smaller.taps
    return [layer._replace(filters=filters, window=smaller, pads=tuple(pads), idle_taps=idle)]


def as_image(b: PlanBuilder, layer: Layer) -> Remaining:
    """Winograd tiles the last two axes, so bring there the taps of a signal, or along a depth."""
    if not isinstance(layer.x, Tensor) or len(layer.pads) == 2:
        return None
    flat = _as_row(layer, layer.x) if len(layer.pads) == 1 else _slices_as_rows(layer, layer.x)
    return [flat] if flat and faster_forms(b, flat) else None


def _as_row(layer: Layer, x: Tensor) -> Layer:
    return layer._replace(
        x=x.with_axis(2),
        filters=layer.filters.with_axis(3),
        window=layer.window.lifted(2),
        pads=(0, *layer.pads),
        out=layer.out.viewed(lambda tensor: tensor.with_axis(2)),
    )


def _slices_as_rows(layer: Layer, x: Tensor) -> Layer | None:
    (kernel, strides, dilations), filters, sides = layer.window, layer.filters, x.shape[3:]
    is_flat = kernel[1:] == strides[1:] == (1, 1) and sides == layer.out.shape[3:]
    if not is_flat or any(layer.pads[1:]):
        return None
    views = [
        tensor.reshaped((*tensor.shape[:3], math.prod(sides))) if tensor.shape else tensor
        for tensor in (x, *layer.out.tensors)
    ]
    if not all(views):
        return None
    image, *results = filter(None, views)
    return layer._replace(
        x=image,
        filters=filters.view(filters.shape[:-1], filters.strides[:-1]),
        window=Window(kernel[:2], strides[:2], (dilations[0], 1)),
        pads=layer.pads[:2],
        out=layer.out._replace(tensors=tuple(results)),
    )


def by_groups(b: PlanBuilder, layer: Layer) -> Remaining:
    """Wide groups are layers in their own right, which the faster algorithms can take."""
    # Pointwise floats can only gain pairing, which must repay a pass over the image for each group.
    gains_little = layer.window.taps == 1 and not (layer.zero or b.setup.is_fast)
    is_wide = min(layer.inputs, layer.outputs) >= (6 if gains_little else 2) * b.setup.lanes()
    if not (is_wide and 1 < layer.groups <= _MOST_SEPARATE_GROUPS):
        return None
    image = layer.image(b)
    return [
        layer._replace(
            x=image.slice(1, group * layer.inputs, layer.inputs),
            filters=layer.filters.slice(0, group, 1),
            out=layer.out.sliced(1, group * layer.outputs, layer.outputs),
        )
        for group in range(layer.groups)
    ]


def in_words(b: PlanBuilder, layer: Layer) -> Remaining:
    """Bring bytes into whole words, for each part and group, as the products read them."""
    if layer.zero is None:
        return None
    if layer.groups > 1 and layer.inputs % WORD_BYTES:
        wide = b.packed(widened, layer.filters)
        return [
            layer._replace(x=minus_zero(b, layer.image(b), layer.zero), filters=wide, zero=None)
        ]
    parts = Bundle.of(layer.x).parts if layer.groups == 1 else [b.tensor(layer.x)]
    if all([(view := in_whole_words(x, 1)) and view.shape == x.shape for x in parts]):
        return None if layer.groups == 1 or parts[0] is layer.x else [layer._replace(x=parts[0])]
    x = as_words(b, b.tensor(layer.x), 1)
    filters = b.packed(zero_filled, layer.filters, 2, x.shape[1] // layer.groups)
    return [layer._replace(x=x, filters=filters)]


def by_chunks(b: PlanBuilder, layer: Layer) -> Remaining:
    """Divide the input channels, if they are too many for a fast form or too odd for a fold."""
    (batch, _, *sizes), taps, lanes = layer.out.shape, layer.window.taps, b.setup.lanes()
    if layer.groups > 1 or b.setup.dtype.kind != "f" or layer.gate or not layer.out.tensor.size:
        return None
    inputs, pixels = layer.inputs, batch * math.prod(sizes)
    problem = Problem(inputs * taps, layer.outputs, pixels, layer.filters.is_constant)
    size = chunk_size(b, problem._replace(is_gathered=taps > 1), taps)
    is_idle = 2 * layer.outputs * math.gcd(inputs, WIDEST_FOLD) <= lanes
    if is_idle and inputs >= 4 * WIDEST_FOLD and isinstance(layer.x, Tensor):
        size = inputs - inputs % WIDEST_FOLD
    if size >= inputs:
        return None
    image = layer.image(b)
    return [
        layer._replace(
            x=image.slice(1, start, count), filters=layer.filters.slice(2, start, count), out=total
        )
        for start, count, total in chunks(inputs, size, layer.out, b.new_image)
    ]


def by_subgrids(b: PlanBuilder, layer: Layer) -> Remaining:
    """Every dilation-th pixel forms an undilated layer, whose windows overlap."""
    _, strides, dilations = layer.window
    if max(dilations) == 1 or strides != (1, 1) or math.prod(dilations) > _MOST_SUBGRIDS:
        return None
    sides = [size // step for size, step in zip(layer.out.shape[2:], dilations, strict=True)]
    smallest = min(*sides, *(size // max(dilations) for size in layer.x.shape[2:]))
    plain = layer._replace(window=Window.checked(layer.window.kernel))
    if layer.inputs == layer.outputs == 1:
        is_large = math.prod(sides) * layer.out.shape[1] >= _FEWEST_IN_SUBGRID
        pays = smallest >= 4 and is_large and isinstance(layer.x, Tensor)
    else:
        one = plain._replace(out=layer.out.sliced(2, 0, sides[0]).sliced(3, 0, sides[1]))
        is_dense = layer.groups == 1 and layer.filters.is_constant  # others are best stacked
        pays = smallest >= 7 and is_dense and bool(faster_forms(b, one))
    return _subgrids(layer.image(b), plain, dilations) if pays else None


def by_stacked_subgrids(b: PlanBuilder, layer: Layer) -> Remaining:
    """Sub-grids too small to repay reading the weights share them, as the slices of a volume."""
    (kernel, strides, dilations), (batch, channels, *sizes) = layer.window, layer.out.shape
    is_dense = layer.groups == 1 and b.setup.dtype.kind == "f" and strides == (1, 1)
    is_dilated = dilations[-1] > 2 if layer.filters.is_constant else max(dilations) > 1
    if not (is_dense and is_dilated and math.prod(dilations) <= _MOST_SUBGRIDS):
        return None
    sides = [size // step for size, step in zip(sizes, dilations, strict=True)]
    if min(sides) < _SMALLEST_STACKED or any(map(operator.lt, layer.x.shape[2:], dilations)):
        return None
    volume = layer._replace(window=Window.checked((1, *kernel)), filters=layer.filters.with_axis(3))
    stack = Formula().over(Tensor.empty((batch, channels, dilations[1], *sides)))
    if not faster_forms(b, volume._replace(out=stack)):
        return None
    x = layer.image(b)

    def stacked(first: Layer, count: int) -> Layer:
        def view(grid: Tensor) -> Tensor:
            shape, steps = grid.shape, grid.strides
            column = steps[3] // dilations[1]
            return grid.view((*shape[:2], count, *shape[2:]), (*steps[:2], column, *steps[2:]))

        return volume._replace(
            x=view(first.image(b)), pads=(0, *first.pads), out=first.out.viewed(view)
        )

    grids, step = list(_subgrids(x, layer, dilations)), dilations[1]
    runs = [
        list(run)
        for start in range(0, len(grids), step)
        for _, run in itertools.groupby(
            grids[start : start + step], lambda grid: (grid.pads, grid.x.shape, grid.out.shape)
        )
    ]
    return [stacked(run[0], len(run)) for run in runs]


def _subgrids(x: Tensor, layer: Layer, dilations: tuple[int, ...]) -> Iterator[Layer]:
    for firsts in np.ndindex(*dilations):
        source, out, pads = x, layer.out, []
        for axis, (first, step, pad) in enumerate(
            zip(firsts, dilations, layer.pads, strict=True), 2
        ):
            shift, start = divmod(first - pad, step)
            source = source.slice(
                axis, start, Progression.between(start, x.shape[axis], step).length, step
            )
            out = out.sliced(
                axis, first, Progression.between(first, out.shape[axis], step).length, step
            )
            pads.append(-shift)
        yield layer._replace(x=source, pads=tuple(pads), out=out)


def by_taps(b: PlanBuilder, layer: Layer) -> Remaining:
    """Add up a pointwise layer for each tap, over just the pixels where it is inside the image."""
    if layer.groups > 1 or layer.window.taps == 1 or max(layer.window.dilations) == 1:
        return None
    inside = layer.taps_inside()
    pays = splitting_taps_pays(b.setup, layer.inputs, layer.out.shape, layer.window.taps, inside)
    return _taps(b, layer.image(b), layer) if pays else None


def _taps(b: PlanBuilder, x: Tensor, layer: Layer) -> Iterator[Layer]:
    total = b.copy(b.scalar(0), b.new_image(layer.out.shape))
    for source, part, picked in layer.by_tap(x, total):
        if part.size:
            term, single = b.new_image(part.shape), Window.checked(picked.shape[3:])
            yield Layer(
                source,
                picked,
                single,
                (0,) * len(layer.pads),
                Formula().over(term),
                zero=layer.zero,
            )
            b.map([term], Formula().then("Add", part).over(part))
    b.map([total], layer.out)

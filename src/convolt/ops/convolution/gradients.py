"""Plans for a convolution's weight gradient.

Pixels are summed in slabs, whose number follows from the shapes alone, and then the slabs are
added. So the bits do not depend on the threads.
"""

from __future__ import annotations

from convolt.geometry import Placement, Window
from convolt.kernels import gathered
from convolt.kernels.conv import depthwise_gradient
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.ops.convolution.division import panel_spans, pieces
from convolt.ops.convolution.operands import as_factor, share_inside, window_view
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import Layer
from convolt.plan.parts import Part, in_parts
from convolt.plan.reduction import reduce_into, reduced
from convolt.plan.values import last_channels
from convolt.plan.windows import windows_of
from convolt.runtime import Shape, Tensor

_MOST_INSIDE = 0.88  # of the taps, since separate products copy dy once each
_FEWEST_SAVED = 40  # pixels
_MOST_PRODUCTS = 25


def weight_gradient(
    b: PlanBuilder, x: Tensor, dy: Tensor, window: Window, placement: Placement, out: Tensor
) -> None:
    """Out is contiguous: [groups, outputs per group, inputs per group, *kernel]."""
    if not (dy.size and out.size):
        b.copy(b.scalar(0), out)
        return
    if _skips_padding(b, layer := Layer(x, out, window, placement.before, Formula().over(dy))):
        _by_taps(b, layer)
        return
    _, outputs, inputs, *_ = out.shape
    is_narrow = depthwise_gradient.shares_vectors(b.setup, *out.shape[:3])
    plan, cut = (
        _by_channels if is_narrow else _by_product,
        pieces(b.setup, out.shape, window, x, dy),
    )
    is_ready = all(image.strides[1] == 1 and image.dtype == b.setup.dtype for image in (x, dy))
    if len(cut) == 1 or (is_narrow and is_ready):
        plan(b, x, dy, Formula().over(out), window, placement.before, False)
        return
    numbers = {band: n for n, band in enumerate(dict.fromkeys(piece.band for piece in cut))}
    slabs = _new_slabs(b, len(numbers), out)
    parts = []
    for piece in cut:
        image, pads = piece.band.under(x.slice(*piece.channels(inputs)), window, placement.before)
        slab = piece.filters(b.reshape(slabs.slice(0, numbers[piece.band], 1), out.shape))
        parts.append(Part(image, piece.of(dy, outputs), Formula().over(slab), (window, pads, True)))
    in_parts(b, plan, parts)
    _add_slabs(b, slabs, out)


def _by_channels(
    b: PlanBuilder, x: Tensor, dy: Tensor, out: Mapped, window: Window, pads: Shape, is_part: bool
) -> None:
    pixels, grads = (last_channels(b.floats(image, adjacent=1)) for image in (x, dy))
    by_tap = b.reshape(out.tensor, (dy.shape[1], out.shape[2], window.taps)).move_axis(0, -1)
    count = depthwise_gradient.slab_count(grads, is_shared=not is_part)
    slabs = Tensor.empty((count, *by_tap.shape), b.setup.dtype)
    call = depthwise_gradient.depthwise_gradient(b.setup, pixels, grads, slabs, window, pads)
    b.emit("depthwise", [x, dy], Formula().over(slabs), call)
    _add_slabs(b, slabs, by_tap)


def _by_product(
    b: PlanBuilder, x: Tensor, dy: Tensor, out: Mapped, window: Window, pads: Shape, is_part: bool
) -> None:
    """Multiply the matrix of windows by dy."""
    groups, outputs, inputs, *kernel = out.shape
    if _suits_rows(b, x, out.shape, window):
        _by_rows(b, x, dy, out.tensor, window, pads, is_part)
        return
    windows = window_view(b, x, window, pads, dy.shape[2:])
    left = windows.split_axis(1, groups).move_axis(0, 2 + len(kernel))
    right = as_factor(b, dy).split_axis(1, groups).move_axis(1, 0).move_axis(2, -1)
    whole = b.reshape(out.tensor, (groups, outputs, inputs * window.taps))
    depth = dy.size // dy.shape[1]
    count = gathered.slab_count(groups, whole.shape[2], outputs, depth, is_shared=not is_part)
    slabs = _new_slabs(b, count, whole)
    result = Formula().over(slabs.move_axis(2, 3))
    call = gathered.gathered_product(b.setup, left, 1 + len(kernel), right, result)
    b.emit("matmul", [x, dy], result, call)
    _add_slabs(b, slabs, whole)


def _skips_padding(b: PlanBuilder, layer: Layer) -> bool:
    """Return whether so many taps lie in the padding that each is worth a product of its own."""
    saved = (_MOST_INSIDE - share_inside(layer)) * layer.out.tensor.size // layer.out.shape[1]
    is_wide = layer.groups == 1 and min(layer.inputs, layer.outputs) >= 2 * b.setup.lanes()
    return is_wide and 1 < layer.window.taps <= _MOST_PRODUCTS and saved >= _FEWEST_SAVED


def _by_taps(b: PlanBuilder, layer: Layer) -> None:
    """Each tap is a pointwise layer, on just the pixels for which it is inside the image."""
    out, rank = layer.filters, len(layer.pads)
    sums = Tensor.empty(out.shape, b.setup.dtype, [*range(3, 3 + rank), 0, 1, 2])
    images = layer.image(b), b.floats(layer.out.tensor, adjacent=1)
    pointwise, parts = (Window.checked((1,) * rank), (0,) * rank, True), []
    for x, dy, place in layer._replace(filters=sums).by_tap(*images):
        if not dy.size:
            b.copy(b.scalar(0), place)
            continue
        for run in panel_spans(b.setup, layer.outputs):
            span = 1, run.start, len(run)
            parts.append(Part(x, dy.slice(*span), Formula().over(place.slice(*span)), pointwise))
    in_parts(b, _by_product, parts)
    b.copy(sums, out)


def _suits_rows(b: PlanBuilder, x: Tensor, shape: Shape, window: Window) -> bool:
    if window.taps == 1 and x.strides[1] != 1:  # its windows stay planar
        return False
    (groups, outputs, inputs, *kernel), lanes = shape, b.setup.lanes()
    width = inputs * (kernel[-1] if window.dilations[-1] == 1 else 1)
    is_narrow = outputs < 2 * lanes and width >= 3 * lanes
    return is_narrow and len(kernel) == 2 and groups * kernel[-1] <= _MOST_PRODUCTS


def _by_rows(
    b: PlanBuilder, x: Tensor, dy: Tensor, out: Tensor, window: Window, pads: Shape, is_part: bool
) -> None:
    """A few filters would make narrow tiles. So vectors run along the rows of the windows."""
    groups, outputs, inputs, height, width = out.shape
    joined = width if window.dilations[-1] == 1 else 1
    depth, shape = dy.size // dy.shape[1], (height, outputs, joined * inputs)
    count = gathered.slab_count(*shape, depth, is_shared=not is_part)
    slabs = Tensor.empty((count, groups * width // joined, *shape), b.setup.dtype)
    for group in range(groups):
        image = b.floats(x.slice(1, group * inputs, inputs))
        windows = windows_of(b, image, window, pads, dy.shape[2:], 1)
        if joined > 1 and windows.strides[3] != inputs:
            dense = b.copy(image, Tensor.empty(image.shape, image.dtype, [0, 2, 3, 1]))
            windows = windows_of(b, dense, window, pads, dy.shape[2:], 1)
        grads = b.floats(dy.slice(1, group * outputs, outputs)).move_axis(1, 0)
        left = grads.broadcast_to((height, *grads.shape))
        for number in range(width // joined):
            taps = windows.slice(3, number * joined, joined).permute([2, 0, 4, 5, 3, 1])
            right = b.reshape(taps, (*taps.shape[:4], joined * inputs))
            own = slabs.slice(1, group * (width // joined) + number, 1)
            result = Formula().over(b.reshape(own, (count, *shape)))
            b.emit(
                "matmul",
                [x, dy],
                result,
                gathered.gathered_product(b.setup, left, 1, right, result),
            )
    _add_slabs(b, slabs, out.split_axis(4, width // joined).permute([0, 4, 3, 1, 5, 2]))


def _new_slabs(b: PlanBuilder, count: int, out: Tensor) -> Tensor:
    """A single slab is out itself."""
    return out.with_axis(0) if count == 1 else Tensor.empty((count, *out.shape), b.setup.dtype)


def _add_slabs(b: PlanBuilder, slabs: Tensor, out: Tensor) -> None:
    if slabs.buffer is out.buffer:
        return
    if slabs.shape[0] == 1:
        b.copy(b.reshape(slabs, out.shape), out)
    elif out.is_contiguous:
        rows, total = b.reshape(slabs, (slabs.shape[0], out.size)), b.reshape(out, (1, out.size))
        reduce_into(b, "sum", Formula().over(rows), Formula().over(total), [0])
    else:
        _add_slabs(b, reduced(b, "sum", Formula().over(slabs), [0], Formula()), out)

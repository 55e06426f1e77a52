"""Plans for a convolution's weight gradient.

Pixels are summed in slabs, whose number follows from the shapes alone, and then the slabs are
added. So the bits do not depend on the threads.
"""

from __future__ import annotations

from convolt.geometry import Placement, Window
from convolt.kernels import gathered
from convolt.kernels.conv import depthwise_gradient
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.ops.convolution.division import pieces
from convolt.ops.convolution.operands import as_factor, window_view
from convolt.plan.builder import PlanBuilder
from convolt.plan.parts import Part, in_parts
from convolt.plan.reduction import reduce_into, reduced
from convolt.plan.values import last_channels
from convolt.runtime import Shape, Tensor


def weight_gradient(
    b: PlanBuilder, x: Tensor, dy: Tensor, window: Window, placement: Placement, out: Tensor
) -> None:
    """Out is contiguous: [groups, outputs per group, inputs per group, *kernel]."""
    if not (dy.size and out.size):
        b.copy(b.scalar(0), out)
        return
    _, outputs, inputs, *_ = out.shape
    is_narrow = depthwise_gradient.shares_vectors(b.setup, *out.shape[:3])
    plan, cut = _by_channels if is_narrow else _by_product, pieces(b.setup, out.shape, x, dy)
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

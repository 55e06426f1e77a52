"""Plans for a convolution's weight gradient.

Pixels are summed in slabs, whose number follows from the shapes alone, and then the slabs are
added. So the bits do not depend on the threads.
"""

from __future__ import annotations

from convolt.geometry import Placement, Window
from convolt.kernels import gathered
from convolt.kernels.conv import depthwise_gradient
from convolt.kernels.epilogue.mapped import Formula
from convolt.ops.convolution.operands import as_factor, channel_bands, window_view
from convolt.plan.builder import PlanBuilder
from convolt.plan.reduction import reduced
from convolt.plan.values import last_channels
from convolt.runtime import Tensor


def weight_gradient(
    b: PlanBuilder, x: Tensor, dy: Tensor, window: Window, placement: Placement, out: Tensor
) -> None:
    """Out is contiguous: [groups, outputs per group, inputs per group, *kernel]."""
    if not (dy.size and out.size):
        b.copy(b.scalar(0), out)
    elif depthwise_gradient.shares_vectors(b.setup, *out.shape[:3]):
        filters = b.reshape(out, (dy.shape[1], out.shape[2], window.taps))
        for band in channel_bands(b, x, dy):
            part = filters.slice(0, band.start, len(band))
            some_x, some_dy = (image.slice(1, band.start, len(band)) for image in (x, dy))
            _by_channels(b, some_x, some_dy, window, placement, part)
    else:
        _by_product(b, x, dy, window, placement, out)


def _by_channels(
    b: PlanBuilder, x: Tensor, dy: Tensor, window: Window, placement: Placement, out: Tensor
) -> None:
    pixels, grads = (last_channels(b.floats(image, adjacent=1)) for image in (x, dy))
    by_tap = out.move_axis(0, -1)
    slabs = Tensor.empty((depthwise_gradient.slab_count(grads), *by_tap.shape), b.setup.dtype)
    call = depthwise_gradient.depthwise_gradient(
        b.setup, pixels, grads, slabs, window, placement.before
    )
    b.emit("depthwise", [x, dy], Formula().over(slabs), call)
    _add_slabs(b, slabs, by_tap)


def _by_product(
    b: PlanBuilder, x: Tensor, dy: Tensor, window: Window, placement: Placement, out: Tensor
) -> None:
    """Multiply the matrix of windows by dy."""
    groups, outputs, inputs, *kernel = out.shape
    windows = window_view(b, x, window, placement.before, dy.shape[2:])
    left = windows.split_axis(1, groups).move_axis(0, 2 + len(kernel))
    right = as_factor(b, dy).split_axis(1, groups).move_axis(1, 0).move_axis(2, -1)
    shape = (groups, outputs, inputs * window.taps)
    count = gathered.slab_count(groups, shape[2], outputs, dy.size // dy.shape[1])
    whole = b.reshape(out, shape)
    slabs = whole.with_axis(0) if count == 1 else Tensor.empty((count, *shape), b.setup.dtype)
    result = Formula().over(slabs.move_axis(2, 3))
    call = gathered.gathered_product(b.setup, left, 1 + len(kernel), right, result)
    b.emit("matmul", [x, dy], result, call)
    if count > 1:
        _add_slabs(b, slabs, whole)


def _add_slabs(b: PlanBuilder, slabs: Tensor, out: Tensor) -> None:
    total = (
        reduced(b, "sum", Formula().over(slabs), [0], Formula()) if slabs.shape[0] > 1 else slabs
    )
    b.copy(b.reshape(total, out.shape), out)

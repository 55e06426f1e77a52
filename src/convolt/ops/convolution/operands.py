"""Bring images into the forms that kernels read, copying as little as can be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.geometry import Window
from convolt.kernels.conv.winograd.form import suits_winograd
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import Layer
from convolt.plan.windows import windows_of
from convolt.runtime import Setup, Shape, Tensor, filled_by


def window_view(
    b: PlanBuilder, x: Tensor, window: Window, pads: Sequence[int], output: Shape
) -> Tensor:
    """Return [batch, channels, *kernel, *output]. Any padded copy has the layout of x."""
    along = None if x.strides[1] == 1 and x.shape[1] > 1 else -1
    return windows_of(b, b.floats(x), window, pads, output, along)


def as_factor(b: PlanBuilder, image: Tensor) -> Tensor:
    """Return an image with adjacent channels, or adjacent pixels."""
    is_planar = image.strides[-1] == 1 and image.shape[-1] > 1
    return b.floats(image, adjacent=-1 if is_planar else 1)


def with_taps_apart(b: PlanBuilder, filters: Tensor) -> Tensor:
    """Return filters of which a few taps can be packed without gathering each weight alone."""
    is_quick = filters.is_constant or 1 in filters.strides[1:3]
    return (
        filters
        if is_quick or filters.shape[1] < b.setup.lanes()
        else b.packed(_outputs_last, filters)
    )


def _outputs_last(setup: Setup, filters: Tensor) -> Tensor:
    moved = filters.move_axis(1, -1)
    copy = Tensor.empty(moved.shape, moved.dtype)
    return filled_by(copy, elementwise(setup, moved, Formula().over(copy))).move_axis(-1, 1)


def is_transformed(window: Window) -> bool:
    """Return whether Winograd's algorithm would save much, given enough pixels."""
    return (
        max(window.strides) == 1
        and max(window.dilations) <= 2
        and suits_winograd(Window.checked(window.kernel))
    )


def share_inside(layer: Layer) -> float:
    """Return the share of taps that are not in the padding."""
    return layer.taps_inside() / (layer.window.taps * math.prod(layer.out.shape[2:]))

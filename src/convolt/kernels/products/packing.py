"""Arrange weights as the kernels read them, by generated copies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import INT32
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.filler import filler
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.products.tile import Panels
from convolt.runtime import Setup, Shape, Tensor, filled_by


class UnfitWeightsError(Exception):
    """Packing found that weights rule out the fast form that was planned for them."""


def pack_panels(setup: Setup, panels: Panels, parts: Sequence[Tensor]) -> Tensor:
    """Join parts of [groups, *depth axes, channels] into [groups, panels, depth, pitch]."""
    groups, channels, fold = parts[0].shape[0], parts[0].shape[-1], panels.fold
    depths = [math.prod(part.shape[1:-1]) for part in parts]
    dtype = INT32 if parts[0].dtype == INT32 else setup.dtype
    packed = Tensor.empty((groups, panels.count(channels), sum(depths), panels.pitch), dtype)
    whole, rest = divmod(channels, panels.width)
    calls = []
    if rest:
        last = packed.slice(1, whole, 1)
        zeros = filler(dtype, 0.0).view(last.shape, (0,) * 4)
        calls.append(elementwise(setup, zeros, Formula().over(last)))
    filled = 0
    for part, depth in zip(parts, depths, strict=True):
        for first, count, width in ((0, whole, panels.width), (whole, 1, rest)):
            if count and width and depth:
                source = part.slice(-1, first * panels.width, count * width).split_axis(-1, count)
                source = source.move_axis(-2, 1).split_axis(-2, part.shape[-2] // fold)
                steps = Tensor.empty((*source.shape[2:-2], panels.pitch * fold)).strides[:-1]
                strides = (*packed.strides[:2], *steps, 1, fold)
                place = packed.view(
                    source.shape, strides, first * packed.strides[1] + filled * panels.pitch
                )
                calls.append(elementwise(setup, source, Formula().over(place)))
        filled += depth
    return filled_by(packed, *calls)


def pack_words(
    setup: Setup, panels: Panels, shape: Shape, make: Callable[[], NDArray[np.int32]]
) -> Tensor:
    """Pack words of [groups, *depth axes, channels], which are made only when they are needed."""
    words = Tensor.deferred(shape, INT32, lambda: np.ascontiguousarray(make()))
    return pack_panels(setup, panels, [words])

"""Transposed convolutions, as plain ones."""

from __future__ import annotations

import itertools
import math

import numpy as np

from convolt.codegen import UINT8
from convolt.geometry import Placement, Window, transposed_phases
from convolt.kernels.epilogue.mapped import Mapped
from convolt.limits import MOST_PHASES, check_limit
from convolt.plan.builder import PlanBuilder
from convolt.plan.bundle import Bundle
from convolt.plan.conv.choice import convolve
from convolt.plan.conv.layer import Image, Layer
from convolt.plan.values import last_channels
from convolt.runtime import Setup, Tensor


def convolve_transposed(
    b: PlanBuilder,
    x: Image,
    filters: Tensor,
    window: Window,
    placement: Placement,
    out: Mapped,
    zero: Tensor | None = None,
) -> Tensor:
    """Run one plain convolution for each phase of the stride. The rest is as in `Layer`."""
    check_limit("the product of the strides", math.prod(window.strides), MOST_PHASES)
    rank, image = (
        len(window.kernel),
        x if isinstance(x, Bundle) else b.arranged(x, UINT8 if zero else b.setup.dtype, 1),
    )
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
        _by_rows(b, image, filters, out, zero)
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
            plain = Window(picked.shape[3:], (1,) * rank, spacings)
            convolve(b, Layer(image, picked, plain, before, part, zero=zero))
        else:
            b.map([b.scalar(0)], part)
    return out.tensor


def _by_rows(b: PlanBuilder, x: Tensor, filters: Tensor, out: Mapped, zero: Tensor | None) -> None:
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

    by_row = b.packed(_taps_first, filters)
    for number, phase in enumerate(np.ndindex(*kernel[:-1])):
        part = out
        for axis, (first, stride) in enumerate(zip(phase, kernel, strict=False), 2):
            part = part.sliced(axis, first, x.shape[axis], stride)
        row = b.reshape(by_row, (math.prod(kernel[:-1]), shape[1], inputs, *ones)).slice(
            0, number, 1
        )
        pads = (0,) * len(kernel)
        convolve(b, Layer(x, row, Window.checked(ones), pads, part.viewed(widened), zero=zero))


def _taps_first(setup: Setup, filters: Tensor) -> Tensor:
    moved = filters.permute([0, *range(3, filters.rank), 1, 2])
    return Tensor.deferred(moved.shape, moved.dtype, lambda: moved.contents().copy())

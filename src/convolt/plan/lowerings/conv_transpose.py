"""Transposed convolution, as one plain convolution for each phase of the stride."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Window, check_filters, place_transposed, transposed_phases
from convolt.kernels.mapped import Mapped
from convolt.limits import MOST_PHASES, check_limit
from convolt.plan.builder import PlanBuilder, Static, Value, last_channels
from convolt.plan.bundle import Bundle
from convolt.plan.lowerings.conv import (
    Layer,
    bias_formula,
    convolve,
    filter_window,
    has_up_to_three_axes,
)
from convolt.plan.registry import lowering
from convolt.runtime import Tensor


@lowering("ConvTranspose", has_epilogue=True, condition=has_up_to_three_axes)
def conv_transpose(
    b: PlanBuilder,
    x: Value,
    filters: Static,
    bias: Static | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = filter_window(filters, kernel_shape, strides, dilations)
    check_limit("the product of the strides", math.prod(window.strides), MOST_PHASES)
    rank = len(window.kernel)
    wanted = None if output_shape is None else output_shape[-rank:]
    placement = place_transposed(
        x.shape[2:], window, pads, auto_pad, output_padding=output_padding, output_shape=wanted
    )
    forward = b.cached("forward", lambda: _as_forward(filters, group))
    check_filters(x.shape[1], forward.shape, group)
    shape = (x.shape[0], len(forward), *placement.output)
    out = b.finish(b.new_image(shape), bias_formula(b, bias, shape))
    image = x if isinstance(x, Bundle) else b.floats(x, adjacent=1)
    is_tiling = window.kernel == window.strides and max(window.dilations) == 1 and group == 1
    is_tiling &= not any(placement.before + placement.after) and not any(output_padding or ())
    if (
        is_tiling
        and out.tensor.size
        and out.tensor.strides[-1] == len(forward)
        and not isinstance(image, Bundle)
    ):
        _by_rows(b, image, forward, out)
        return out.tensor
    for phases in itertools.product(
        *(transposed_phases(axis, window, placement) for axis in range(rank))
    ):
        part, picked = out, forward
        for axis, (phase, stride) in enumerate(zip(phases, window.strides, strict=True), 2):
            part = part.sliced(axis, phase.first, phase.outputs, stride)
            if phase.taps:
                picked = picked[
                    (slice(None),) * axis + (slice(phase.taps.start, None, phase.taps.step),)
                ]
        _, _, taps, spacings, before = zip(*phases, strict=True)
        if all(taps):
            convolve(
                b,
                image,
                Layer(picked, group, Window(picked.shape[2:], (1,) * rank, spacings), before, taps),
                part,
            )
        else:
            b.map([b.scalar(0)], part)
    return out.tensor


def _by_rows(b: PlanBuilder, x: Tensor, filters: Static, out: Mapped) -> None:
    """Where windows tile the output, each row of one is a wider pointwise layer."""
    channels, _, *kernel = filters.shape
    shape = (x.shape[0], kernel[-1] * channels, *x.shape[2:])

    def widened(tensor: Tensor) -> Tensor:
        # Only what varies is rearranged, so that a bias stays small.
        sizes = [
            size if stride else 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True)
        ]
        width = tensor.shape[-1] if tensor.strides[-1] else kernel[-1]
        if not any(tensor.strides):
            return tensor.view(shape, tensor.strides)
        rows = last_channels(tensor.view((sizes[0], channels, *sizes[2:-1], width), tensor.strides))
        merged = b.reshape(rows, (*rows.shape[:-2], width // kernel[-1], shape[1]))
        return merged.move_axis(-1, 1).broadcast_to(shape)

    for phase in np.ndindex(*kernel[:-1]):
        part = out
        for axis, (first, stride) in enumerate(zip(phase, kernel, strict=False), 2):
            part = part.sliced(axis, first, x.shape[axis], stride)
        row = np.moveaxis(filters[:, :, *phase], -1, 0).reshape(shape[1], -1, *[1] * len(kernel))
        layer = Layer(row, 1, Window.checked(row.shape[2:]), (0,) * len(kernel), ("row", phase))
        convolve(b, x, layer, part.viewed(widened))


def _as_forward(filters: Static, groups: int) -> Static:
    """Rearrange [inputs, outputs per group, ...] as [outputs, inputs per group, ...]."""
    inputs, outputs, *kernel = filters.shape
    if groups < 1 or inputs % groups:
        raise ShapeError(f"filters for {inputs} channels cannot be divided into {groups} groups")
    by_group = filters.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    return by_group.reshape(groups * outputs, inputs // groups, *kernel)

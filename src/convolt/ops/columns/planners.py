"""Plan im2col and col2im, for a plain matrix and for the fractal layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convolt.codegen import FLOAT32
from convolt.geometry import (
    FRACTAL_ROWS,
    Padding,
    PerAxis,
    Placement,
    Taps,
    Window,
    folded_fractal_shape,
    folded_shape,
    fractal_shape,
    place_columns,
)
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import as_bits
from convolt.kernels.movement.planar_unfold import planar_unfold, suits_planar_unfold
from convolt.ops.launch import check_types
from convolt.ops.layout import as_given, as_image, new_image
from convolt.plan.bands import bands
from convolt.plan.builder import PlanBuilder
from convolt.plan.resampling import resample_into
from convolt.plan.windows import rearrange, sum_windows, windows_of
from convolt.runtime import Shape, Tensor

_LARGEST_TABLE = 2**14  # elements of one channel's windows


def _as_windows(matrix: Tensor, channels_last: bool, window: Window, output: Shape) -> Tensor:
    """View a matrix of columns as [N, C, *kernel, *output]."""
    batch, rows, count = matrix.strides
    if channels_last:
        rows, count = count, rows
    channels = matrix.shape[2 if channels_last else 1] // window.taps
    tap, channel = (rows * channels, rows) if channels_last else (rows, rows * window.taps)
    within, between = (
        [unit * s for s in Tensor.empty(shape).strides]
        for unit, shape in ((tap, window.kernel), (count, output))
    )
    return matrix.view(
        (matrix.shape[0], channels, *window.kernel, *output), (batch, channel, *within, *between)
    )


def _spread(
    b: PlanBuilder, x: Tensor, window: Window, placement: Placement, out: Tensor, along: int
) -> None:
    """Copy the windows of [N, *lead, *spatial] in bands, which keep the padded copy small."""
    rank = len(window.kernel)
    row_bytes = x.size // max(1, x.shape[0]) // placement.output[0] * x.dtype.itemsize
    for band in bands(x.shape[0], placement.output[0], row_bytes, b.setup.target.l2_bytes):
        part, pads = band.under(x, window, placement.before, x.rank - rank)
        result = band.of(out, out.rank - rank)
        windows = windows_of(b, part, window, pads, result.shape[-rank:], along)
        if along != -1 or not _pick(b, windows, result):
            b.copy(windows, result)


def _unfold(b: PlanBuilder, x: Tensor, window: Window, placement: Placement, out: Tensor) -> None:
    """Copy the windows of [N, C, H, W] into dense planes."""
    planar = x if x.strides[-1] == 1 else rearrange(b, x, Tensor.empty(x.shape, x.dtype))
    call = planar_unfold(b.setup, as_bits(planar), as_bits(out), window, placement.before)
    b.emit("unfold", [planar], Formula().over(out), call)


def _pick(b: PlanBuilder, windows: Tensor, out: Tensor) -> bool:
    """Copy planar windows by picking lanes, if their rows are too short or spaced to be loaded."""
    step, width, lanes = windows.strides[-1], windows.shape[-1], b.setup.lanes()
    is_awkward = step in (2, 3, 4) or (step == 1 and width <= lanes // 2)
    if not (is_awkward and out.size and out.dtype == FLOAT32 and min(windows.strides[2:]) >= 0):
        return False
    size = math.prod(out.shape[2:])
    is_small = size <= _LARGEST_TABLE and out.is_dense(range(2, out.rank))
    lead = 2 if is_small else out.rank - 1  # the axes that the table leaves alone
    steps = zip(windows.shape[lead:], windows.strides[lead:], strict=True)
    offsets = functools.reduce(np.add.outer, [np.arange(n) * stride for n, stride in steps]).ravel()
    source = windows.view((*out.shape[:lead], int(offsets[-1]) + 1), (*windows.strides[:lead], 1))
    rows = out.view((*out.shape[:lead], offsets.size), (*out.strides[:lead], 1))
    resample_into(b, source, {lead: Taps.picking(offsets.tolist())}, Formula().over(rows), lead)
    return True


def _collect(
    b: PlanBuilder, windows: Tensor, window: Window, placement: Placement, out: Tensor, along: int
) -> None:
    """Sum windows into [N, C, ...], a few images or channels at a time."""
    plane_bytes = math.prod(out.shape[2:]) * b.setup.itemsize
    whole = along == 1  # adjacent channels stay together
    for band in bands(
        out.shape[0],
        1 if whole else out.shape[1],
        plane_bytes * (out.shape[1] if whole else 1),
        b.setup.target.l2_bytes,
    ):
        part = band._replace(rows=range(out.shape[1])) if whole else band
        sum_windows(b, part.of(windows, 1), window, placement.before, part.of(out, 1), along)


def im2col(
    b: PlanBuilder,
    x: Tensor,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    channels_last: bool,
) -> Tensor:
    check_types(None, x=x)
    image = as_image(x, channels_last)
    window, placement = place_columns(image.shape[2:], kernel, stride, padding, dilation)
    sizes = (image.shape[1] * window.taps, math.prod(placement.output))
    matrix = Tensor.empty((x.shape[0], *(sizes[::-1] if channels_last else sizes)), x.dtype)
    windows = _as_windows(matrix, channels_last, window, placement.output)
    is_planar = not channels_last and x.dtype.itemsize == b.setup.itemsize
    if is_planar and x.size and suits_planar_unfold(window):
        _unfold(b, image, window, placement, windows)
    elif is_planar and window.strides == window.kernel:
        along = 1 if image.strides[1] == 1 else -1
        patches = windows_of(b, image, window, placement.before, placement.output, along)
        rearrange(b, patches, windows)
    else:
        _spread(b, image, window, placement, windows, 1 if channels_last else -1)
    return matrix


def col2im(
    b: PlanBuilder,
    columns: Tensor,
    size: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    channels_last: bool,
) -> Tensor:
    check_types(columns=columns)
    window, placement = place_columns(size, kernel, stride, padding, dilation)
    shape = folded_shape(columns.shape, size, window, placement, channels_last=channels_last)
    image = new_image(shape, columns.dtype, channels_last)
    windows = _as_windows(columns, channels_last, window, placement.output)
    _collect(b, windows, window, placement, image, 1 if channels_last else -1)
    return as_given(image, channels_last)


class _Part(NamedTuple):
    """One block of channels of one image, on its way through a buffer of unbroken rows."""

    image: Tensor
    fractal: Tensor
    rows: Tensor
    """The buffer, in the shape of fractal."""
    windows: Tensor
    """The buffer's used rows, as the windows of image."""
    surplus: Tensor
    """Its other rows, which fill up the last block."""


def _parts(x: Tensor, fractal: Tensor, window: Window, output: Shape) -> Iterator[_Part]:
    blocks, lanes, count = fractal.shape[1], fractal.shape[-1], math.prod(output)
    for image, group in np.ndindex(x.shape[:2]):
        rows = Tensor.empty((1, window.taps, blocks * FRACTAL_ROWS, lanes), fractal.dtype)
        used = rows.slice(2, 0, count).move_axis(3, 1)
        windows = used.reshaped((1, lanes, 1, *window.kernel, *output))
        assert windows is not None, "only axes are split"
        yield _Part(
            image=x.slice(0, image, 1).slice(1, group, 1).move_axis(-1, 2),
            fractal=fractal.slice(0, image, 1).slice(2, group * window.taps, window.taps),
            rows=rows.split_axis(2, blocks).move_axis(2, 1),
            windows=windows.move_axis(1, 2),
            surplus=rows.slice(2, count, rows.shape[2] - count),
        )


def im2col_fractal(
    b: PlanBuilder, x: Tensor, kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> Tensor:
    check_types(None, x=x)
    window, placement = place_columns(x.shape[2:-1], kernel, stride, padding, dilation)
    fractal = Tensor.empty(fractal_shape(x.shape, window.taps, placement.output), x.dtype)
    for part in _parts(x, fractal, window, placement.output):
        b.copy(b.tensor(np.zeros((), x.dtype)), part.surplus)
        _spread(b, part.image, window, placement, part.windows, along=2)
        b.copy(part.rows, part.fractal)
    return fractal


def col2im_fractal(
    b: PlanBuilder,
    columns: Tensor,
    size: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> Tensor:
    check_types(columns=columns)
    window, placement = place_columns(size, kernel, stride, padding, dilation)
    x = Tensor.empty(folded_fractal_shape(columns.shape, size, window, placement), columns.dtype)
    for part in _parts(x, columns, window, placement.output):
        b.copy(part.fractal, part.rows)
        sum_windows(b, part.windows, window, placement.before, part.image, along=2)
    return x

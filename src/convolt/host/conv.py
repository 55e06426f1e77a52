"""Convolutions of any rank, as one matrix product per tap."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt.geometry import (
    Window,
    check_filters,
    filter_window,
    folded_shape,
    place_transposed,
    place_windows,
    transposed_filter_shape,
)
from convolt.host.arrays import Array, AutoPad, along, expect_shape, filled, integers
from convolt.host.registry import host_operator
from convolt.host.taps import each_tap


@host_operator("Conv", grows=True)
def conv(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = filter_window(filters.shape, kernel_shape, strides, dilations)
    before, _, counts = place_windows(x.shape[2:], window, pads, auto_pad)
    check_filters(x.shape[1], filters.shape, group)
    result = starting_from(bias, (len(x), len(filters), *counts), x)
    by_group = filters.reshape(group, -1, *filters.shape[1:])
    for tap, windows, pixels in each_tap(x.shape[2:], counts, window, before):
        result[windows] += mixed(by_group[tap], x[pixels])
    return result


@host_operator("ConvTranspose", grows=True)
def conv_transpose(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = filter_window(filters.shape, kernel_shape, strides, dilations)
    wanted = None if output_shape is None else output_shape[-len(window.kernel) :]
    before, _, sizes = place_transposed(
        x.shape[2:], window, pads, auto_pad, output_padding=output_padding, output_shape=wanted
    )
    forward = transposed_filter_shape(filters.shape, group)
    check_filters(x.shape[1], forward, group)
    result = starting_from(bias, (len(x), forward[0], *sizes), x)
    by_group = filters.reshape(group, -1, *filters.shape[1:]).swapaxes(1, 2)
    for tap, windows, pixels in each_tap(sizes, x.shape[2:], window, before):
        result[pixels] += mixed(by_group[tap], x[windows])
    return result


@host_operator("Col2Im", grows=True)
def columns_to_image(
    columns: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    sizes, window = (
        tuple(integers(image_shape)),
        Window.checked(integers(block_shape), strides, dilations),
    )
    before, _, counts = placement = place_windows(sizes, window, pads)
    batch, channels, *_ = folded_shape(columns.shape, sizes, window, placement)
    blocks = columns.reshape(batch, channels, window.taps, *counts)
    blocks = np.moveaxis(blocks, 2, -1).reshape(batch, channels, *counts, *window.kernel)
    result = filled((batch, channels, *sizes), 0, columns.dtype)
    for tap, windows, pixels in each_tap(sizes, counts, window, before):
        result[pixels] += blocks[tap][windows]
    return result


def starting_from(bias: Array | None, shape: tuple[int, ...], x: Array) -> Array:
    """Return an image of x's type, for the taps to add to."""
    expect_shape("the bias", bias, shape[1:2])
    return filled(shape, 0 if bias is None else along(bias, 1, len(shape)), x.dtype)


def mixed(weights: Array, image: Array) -> Array:
    """Apply weights of shape [groups, outputs, inputs] to the channels of each pixel."""
    (groups, outputs, inputs), pixels = weights.shape, image.shape[2:]
    rows = image.reshape(len(image), groups, inputs, math.prod(pixels))
    products = weights * rows if inputs == 1 else np.ascontiguousarray(weights) @ rows
    return products.reshape(len(image), groups * outputs, *pixels)

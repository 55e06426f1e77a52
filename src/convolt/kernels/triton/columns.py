"""im2col and col2im on two spatial axes, as a plain matrix and in the fractal layout.

An image is [channels, height, width, inner], where inner is 1 unless the layout is fractal. Its
matrix is [blocks, channels * taps, run]: a plain one has a single block, whose run holds all the
windows. A line of the tile is a channel.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from convolt.geometry import FRACTAL_ROWS, Placement, Window, covering_windows, fractal_blocks
from convolt.kernels.triton.launch import Launch, sum_type, upload
from convolt.kernels.triton.tiles import (
    THREADS,
    Tile,
    choose_tile,
    elements_of,
    index_types,
    line_block,
    lines_of,
    own_slots,
    vector_length,
)

_ELEMENTS = 16  # per thread and tap
_SUMS = 8  # per thread; more would take so many registers that few threads could run
_TRANSPOSED_CHANNELS = 32
_SIZES = ["batch", "height", "width", "slots", "run", "across"]


class Columns(NamedTuple):
    """An image and its windows."""

    image: tuple[int, ...]
    """[N, C, H, W], or in the fractal layout [N, C1, H, W, C0]."""
    window: Window
    placement: Placement
    dtype: torch.dtype

    @property
    def is_fractal(self) -> bool:
        return len(self.image) == 5

    @property
    def adjacent(self) -> int:
        return math.prod(self.image[4:])

    @property
    def vector(self) -> int:
        return vector_length(self.adjacent, self.dtype)

    @property
    def inner(self) -> int:
        return self.adjacent // self.vector

    @property
    def stored_windows(self) -> int:
        output = self.placement.output
        return fractal_blocks(output) * FRACTAL_ROWS if self.is_fractal else math.prod(output)

    @property
    def matrix_size(self) -> int:
        """The elements in one image's matrix."""
        return self.image[1] * self.window.taps * self.stored_windows * self.adjacent

    @property
    def index_types(self) -> tuple[Any, torch.dtype]:
        blocks = self.image[0] * self.image[1] * self.window.kernel[0]
        reach = max(map(math.prod, zip(self.placement.output, self.window.strides, strict=True)))
        return index_types(blocks, reach, math.prod(self.image[1:]), self.matrix_size)

    def arguments(self) -> dict[str, Any]:
        """Return what both kernels take."""
        return {
            **dict(zip(("batch", "channels", "height", "width"), self.image, strict=False)),
            "run": (FRACTAL_ROWS if self.is_fractal else self.stored_windows) * self.inner,
            "across": self.placement.output[1],
            "inner": self.inner,
            "kernel_height": self.window.kernel[0],
            "kernel_width": self.window.kernel[1],
            "is_fractal": self.is_fractal,
            "index": self.index_types[0],
        }


def unfold(columns: Columns, *, channels_last: bool) -> Launch:
    """Spread a dense image into its matrix. A program copies one row of the kernel."""
    (batch, channels, *_), window, placement, dtype = columns
    slots, repeats = columns.stored_windows * columns.inner, batch * window.kernel[0]
    alignment = 1
    if channels_last:
        # The tile is transposed in shared memory, so both sides can move whole vectors.
        lines = min(_TRANSPOSED_CHANNELS, triton.next_power_of_2(channels))
        tile, alignment = Tile(lines, _ELEMENTS * THREADS // lines, 1), vector_length(slots, dtype)
    else:
        # With a stride, the later taps need what the first brought into the cache: keep it small.
        elements = _ELEMENTS // triton.next_power_of_2(window.strides[1])
        tile = choose_tile(channels, slots, columns.vector, elements=elements, repeats=repeats)
    return Launch(
        _unfold,
        tile.grid(repeats * triton.cdiv(channels, tile.lines), slots),
        (batch * columns.matrix_size, dtype),
        slots=slots,
        windows=math.prod(placement.output),
        top=placement.before[0],
        left=placement.before[1],
        row_stride=window.strides[0],
        column_stride=window.strides[1],
        row_dilation=window.dilations[0],
        column_dilation=window.dilations[1],
        channels_last=channels_last,
        alignment=alignment,
        **columns.arguments(),
        **tile.arguments(),
    )


def fold(columns: Columns, device: torch.device) -> Launch:
    """Sum a dense matrix into its image. Each pixel gathers from the windows that cover it."""
    (batch, channels, height, width, *_), window, placement, dtype = columns
    slots = height * width * columns.inner
    tile = choose_tile(channels, slots, columns.vector, elements=_SUMS, repeats=batch)
    down, across = (
        covering_windows(size, axis, window, placement) for axis, size in enumerate((height, width))
    )
    return Launch(
        _fold,
        tile.grid(batch * triton.cdiv(channels, tile.lines), slots),
        (math.prod(columns.image), dtype),
        row_covers=upload(down, columns.index_types[1], device),
        column_covers=upload(across, columns.index_types[1], device),
        slots=slots,
        matrix_stride=columns.matrix_size // columns.vector,
        row_turns=len(down),
        column_turns=len(across),
        total_type=tl.float64 if sum_type(dtype) == torch.float64 else tl.float32,
        **columns.arguments(),
        **tile.arguments(),
    )


@triton.jit(do_not_specialize=[*_SIZES, "windows", "top", "left"])
def _unfold(
    x: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    run: tl.tensor,
    across: tl.tensor,
    windows: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    inner: tl.constexpr,
    kernel_height: tl.constexpr,
    kernel_width: tl.constexpr,
    row_stride: tl.constexpr,
    column_stride: tl.constexpr,
    row_dilation: tl.constexpr,
    column_dilation: tl.constexpr,
    is_fractal: tl.constexpr,
    channels_last: tl.constexpr,
    alignment: tl.constexpr,
    index: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_slots: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    # This changes neither, but tells the compiler what divides them.
    slots, run = slots // alignment * alignment, run // alignment * alignment
    block, slot = line_block(index), own_slots(tile_slots, index)
    kernel_row = block % kernel_height
    image, channel = _image_and_channels(block // kernel_height, channels, tile_lines)
    if image >= batch:
        return
    is_stored = (channel < channels) & (slot < slots)

    window = slot // inner
    row = window // across * row_stride + kernel_row * row_dilation - top
    column = window % across * column_stride - left
    is_in_rows = (window < windows) & (row >= 0) & (row < height)
    x += image * channels * height * width * (inner * vector)
    if channels_last:
        plane_stride, pixel_stride = 1, channels
    else:
        plane_stride, pixel_stride = height.to(index) * width * inner, inner
    source = x + channel * plane_stride * vector

    taps: tl.constexpr = kernel_height * kernel_width
    out += image * channels * taps * slots * vector
    target = out + (channel * taps + kernel_row * kernel_width) * run * vector
    place = _place_in_matrix(slot, channels, run, taps, is_fractal)
    for _ in range(kernel_width):
        offset = (row * width + column) * pixel_stride + slot % inner
        is_read = is_in_rows & (column >= 0) & (column < width) & (channel < channels)
        value = tl.load(source + elements_of(offset, vector), is_read, 0)
        tl.store(target + elements_of(place, vector), value, is_stored)
        column += column_dilation
        place += run


@triton.jit(do_not_specialize=[*_SIZES, "channels", "matrix_stride"])
def _fold(
    x: tl.tensor,
    out: tl.tensor,
    row_covers: tl.tensor,
    column_covers: tl.tensor,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    run: tl.tensor,
    across: tl.tensor,
    matrix_stride: tl.tensor,
    inner: tl.constexpr,
    kernel_height: tl.constexpr,
    kernel_width: tl.constexpr,
    row_turns: tl.constexpr,
    column_turns: tl.constexpr,
    is_fractal: tl.constexpr,
    total_type: tl.constexpr,
    index: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_slots: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    image, channel = _image_and_channels(line_block(index), channels, tile_lines)
    if image >= batch:
        return
    slot = own_slots(tile_slots, index)
    target = out + (image * channels + channel) * slots * vector + elements_of(slot, vector)
    is_stored = (channel < channels) & (slot < slots)
    # What overhangs repeats the last output, so that it reads inside the tables and the matrix.
    channel, slot = tl.minimum(channel, channels - 1), tl.minimum(slot, slots - 1)

    taps: tl.constexpr = kernel_height * kernel_width
    source = x + (image * matrix_stride + channel * taps * run) * vector
    row, column = slot // inner // width, slot // inner % width
    total = tl.zeros(target.shape, total_type)
    for row_turn in range(row_turns):
        row_tap, row_window = _cover(row_covers, row_turn, height, row)
        for column_turn in range(column_turns):
            column_tap, column_window = _cover(column_covers, column_turn, width, column)
            source_slot = (row_window * across + column_window) * inner + slot % inner
            offset = _place_in_matrix(source_slot, channels, run, taps, is_fractal)
            offset += (row_tap * kernel_width + column_tap) * run
            is_read = (row_tap >= 0) & (column_tap >= 0)
            total += tl.load(source + elements_of(offset, vector), is_read, 0).to(total_type)
    tl.store(target, total.to(out.dtype.element_ty), is_stored)


@triton.jit
def _image_and_channels(block: tl.tensor, channels: tl.tensor, tile_lines: tl.constexpr) -> Any:
    blocks = tl.cdiv(channels, tile_lines)
    return (block // blocks).to(tl.int64), lines_of(block % blocks, tile_lines)


@triton.jit
def _place_in_matrix(
    slot: tl.tensor,
    channels: tl.tensor,
    run: tl.tensor,
    taps: tl.constexpr,
    is_fractal: tl.constexpr,
) -> tl.tensor:
    """Return where a slot of the first channel and tap lies."""
    return slot // run * run * channels * taps + slot % run if is_fractal else slot


@triton.jit
def _cover(table: tl.tensor, turn: tl.tensor, size: tl.tensor, pixel: tl.tensor) -> Any:
    entry = table + 2 * (size.to(tl.int64) * turn + pixel)
    return tl.load(entry), tl.load(entry + 1)

"""Resize channels-last images by two tables of taps. Vectors run along each pixel's channels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from convolt.codegen import Array, Int, Mask, ceil_div
from convolt.geometry import Taps
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.movement.taps import TapTable, reader, tap_table
from convolt.kernels.sweeps import tile_sweep
from convolt.runtime import Call, Integers, Kernel, KernelBuilder, Setup, Tensor, Work

_MOST_UNROLLED_VECTORS = 4
_LOADS_THAT_MEMORY_HIDES = 4.5  # for each vector of the larger image


def resize_channels_last(setup: Setup, x: Tensor, out: Mapped, rows: Taps, columns: Taps) -> Call:
    """Resize [..., height, width, channels], with adjacent channels."""
    *lead, width, channels = out.shape
    vectors = ceil_div(channels, setup.lanes())
    down, across = len(rows.indices), len(columns.indices)
    steps = x.shape[-2] * down + width * (2 + across)

    is_ragged = channels % setup.lanes() > 0  # then most loads take two cache lines
    loads = (1 + is_ragged) * down * across * out.tensor.size / max(x.size, out.tensor.size)
    # Blending the rows into a line first pays only if each blended pixel is then read often.
    is_reused = width * across * (down - 1) > x.shape[-2] * (down + 1)
    keeps_line = is_reused and loads > _LOADS_THAT_MEMORY_HIDES

    def read(outputs: Integers) -> tuple[Integers, Integers]:
        return rows.indices[:, outputs].min(axis=0), rows.indices[:, outputs].max(axis=0)

    work = Work(
        math.prod(lead),
        math.prod(lead) * steps * vectors,
        x.shape[-2] * vectors * setup.target.vector_bytes,
        lambda: tile_sweep([x], out, 1, read, (1, width)),
    )
    return _channels_last.call(
        setup,
        work,
        vectors if vectors <= _MOST_UNROLLED_VECTORS else None,
        is_ragged,
        keeps_line,
        keeps_line and x.strides[-2] == channels,
        x=x,
        out=out.argument(),
        rows=tap_table(rows, setup.dtype),
        columns=tap_table(columns, setup.dtype),
    )


@Kernel
def _channels_last(
    k: KernelBuilder,
    unrolled: int | None,
    is_ragged: bool,
    keeps_line: bool,
    is_line_dense: bool,
    /,
    *,
    x: Array,
    out: MappedArray,
    rows: TapTable,
    columns: TapTable,
) -> None:
    *lead, width, channels = out.shape
    pitch = channels if keeps_line else x.strides[-2]

    def vectors() -> Iterator[tuple[Int, Mask | None]]:
        if not unrolled:
            yield from k.vectors(channels, ragged=is_ragged)
        for number in range(unrolled or 0):
            offset, is_partial = k.integer(number * k.lanes), is_ragged and number + 1 == unrolled
            yield offset, k.lanes_below(channels - offset) if is_partial else None

    for *point, y in k.tasks(*lead):
        read = rows.sampler(k, y, x.strides[-3], reader(k, x.at(*point)))
        if is_line_dense:
            for offset, mask in k.vectors(x.shape[-2] * channels, ragged=is_ragged):
                (k.scratch + offset).store(read(offset, mask))
        elif keeps_line:
            for column in k.range(x.shape[-2]):
                for channel, mask in vectors():
                    value = read(column * x.strides[-2] + channel, mask)
                    (k.scratch + column * pitch + channel).store(value, mask)
        if keeps_line:
            read = reader(k, k.scratch)
        start = out.at(*point, y)
        for column in k.range(width):
            place, sample = out.moved(start, -2, column), columns.sampler(k, column, pitch, read)
            for channel, mask in vectors():
                out.column(place, channel, mask).store(place, sample(channel, mask))

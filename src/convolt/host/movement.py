"""Operators that rearrange elements of any type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Progression, broadcast_shape, resolve_axis, resolve_reshape
from convolt.geometry.creation import kept_diagonals
from convolt.geometry.movement import (
    deepened_shape,
    flattened_shape,
    inserted_axes,
    joining_axis,
    pad_margins,
    resolve_permutation,
    resolve_slices,
    shuffled_channels,
    split_ranges,
    squeezed_shape,
    tiled_shape,
    widened_shape,
)
from convolt.host.arrays import (
    Array,
    along,
    check_range,
    check_size,
    expect_rank,
    expect_shape,
    filled,
    integers,
    scalar,
    zero_of,
)
from convolt.host.registry import host_operator


@host_operator("Identity")
def identity(x: Any) -> Any:
    return x


@host_operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@host_operator("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@host_operator("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(resolve_reshape(x.shape, integers(shape), allow_zero=bool(allowzero)))


@host_operator("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(flattened_shape(x.shape, axis))


@host_operator("Squeeze")
def squeeze(x: Array, axes_input: Array | None = None, *, axes: Sequence[int] = ()) -> Array:
    return x.reshape(squeezed_shape(x.shape, integers(axes_input) or axes))


@host_operator("Unsqueeze")
def unsqueeze(x: Array, axes_input: Array | None = None, *, axes: Sequence[int] = ()) -> Array:
    return np.expand_dims(x, inserted_axes(x.ndim, integers(axes_input) or axes))


@host_operator("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(resolve_permutation(x.ndim, perm))


@host_operator("Expand", grows=True)
def expand(x: Array, shape: Array) -> Array:
    result = broadcast_shape([x.shape, tuple(integers(shape))])
    check_size(result, x.dtype)
    return np.broadcast_to(x, result)


@host_operator("Tile", grows=True)
def tile(x: Array, repeats: Array) -> Array:
    check_size(tiled_shape(x.shape, integers(repeats)), x.dtype)
    return np.tile(x, integers(repeats))


@host_operator("Slice")
def slice_(
    x: Array,
    starts_input: Array | None = None,
    ends_input: Array | None = None,
    axes_input: Array | None = None,
    steps_input: Array | None = None,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] = (),
) -> Array:
    starts, ends = integers(starts_input) or starts, integers(ends_input) or ends
    axes, steps = integers(axes_input) or axes, integers(steps_input)
    for axis, picks in resolve_slices(x.shape, starts, ends, axes, steps).items():
        x = sliced(x, axis, picks)
    return x


def sliced(x: Array, axis: int, picks: Progression) -> Array:
    stop = None if picks.stop < 0 else picks.stop
    return x[(*[slice(None)] * axis, slice(picks.start, stop, picks.step) if picks else slice(0))]


@host_operator("Split")
def split_(
    x: Array,
    split_input: Array | None = None,
    *,
    output_count: int,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> tuple[Array, ...]:
    axis, sizes = resolve_axis(axis, x.ndim), integers(split_input) or split
    parts = split_ranges(x.shape[axis], sizes, output_count, is_uneven=num_outputs is not None)
    return tuple(sliced(x, axis, part) for part in parts)


@host_operator("Concat")
def concat(*parts: Array, axis: int) -> Array:
    axis = joining_axis([x.shape for x in parts], axis)
    check_size([sum([x.size for x in parts])], parts[0].dtype)
    return np.concatenate(parts, axis)


@host_operator("Pad", grows=True)
def pad(
    x: Array,
    pads_input: Array | None = None,
    fill: Array | None = None,
    axes: Array | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Array:
    amounts, chosen = integers(pads_input) or pads, None if axes is None else integers(axes)
    margins = pad_margins(x.shape, amounts, chosen, mode)
    shape, inner = list(x.shape), [slice(None)] * x.ndim
    for axis, (kept, before, after) in margins.items():
        x = sliced(x, axis, kept)
        shape[axis], inner[axis] = before + kept.length + after, slice(before, before + kept.length)
    if mode == "constant":
        number = value or zero_of(x.dtype)
        result = filled(
            shape,
            number if fill is None or not fill.size else scalar("constant_value", fill),
            x.dtype,
        )
        result[tuple(inner)] = x
        return result
    check_size(shape, x.dtype)
    for axis, (kept, before, after) in margins.items():
        if before or after:
            x = x.take(np.pad(np.arange(kept.length), (before, after), mode), axis)
    return x


@host_operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    shape, block = widened_shape(x.shape, blocksize), (blocksize, blocksize)
    if mode == "DCR":
        blocks = x.reshape(len(x), *block, shape[1], *x.shape[2:]).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(len(x), shape[1], *block, *x.shape[2:]).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(shape)


@host_operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    shape = deepened_shape(x.shape, blocksize)
    blocks = x.reshape(*x.shape[:2], shape[2], blocksize, shape[3], blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(shape)


@host_operator("ChannelShuffle")
def channel_shuffle(x: Array, groups: Array) -> Array:
    return x.take(shuffled_channels(x.shape, scalar("groups", groups)), 1)


@host_operator("Trilu")
def triangle(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    diagonals = kept_diagonals(x.shape, 0 if k is None else scalar("k", k), is_upper=bool(upper))
    is_kept = np.ndarray(x.shape[-2:], bool, diagonals, x.shape[-2], (-1, 1))
    return np.where(is_kept, x, np.array(zero_of(x.dtype), x.dtype))


@host_operator("ReverseSequence")
def reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Array:
    expect_rank("the input", x, 2)
    if batch_axis == time_axis:
        raise ShapeError(f"batch_axis and time_axis must differ, got {batch_axis} for both")
    expect_shape("sequence_lens", lengths, [x.shape[batch_axis]])
    check_range("sequence_lens", lengths, 0, x.shape[time_axis])
    steps, ends = along(np.arange(x.shape[time_axis]), time_axis, 2), along(lengths, batch_axis, 2)
    sources = np.where(steps < ends, ends - 1 - steps, steps)
    return np.take_along_axis(x, sources.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), time_axis)

"""Operators that rearrange elements. Most are views, free until a reader needs a copy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from convolt.codegen import FLOAT32, INT64
from convolt.errors import ShapeError
from convolt.geometry import Progression, broadcast_shape, resolve_axis, resolve_reshape
from convolt.geometry.movement import (
    deepened_shape,
    flattened_shape,
    inserted_axes,
    joining_axis,
    resolve_permutation,
    resolve_slices,
    shuffled_channels,
    split_ranges,
    squeezed_shape,
    tiled_shape,
    widened_shape,
)
from convolt.graph.nodes import NUMBERS
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.bundle import Bundle
from convolt.plan.values import Planned, Static, integers, is_channels_last, static_integers
from convolt.runtime import Tensor


@lowering("Shape", dtypes=NUMBERS)
def shape_of(b: PlanBuilder, x: Planned, *, start: int = 0, end: int | None = None) -> Static:
    sizes = x.shape[start:end]
    return static_integers(sizes, (len(sizes),), INT64)


@lowering("Size", dtypes=NUMBERS)
def size_of(b: PlanBuilder, x: Planned) -> Static:
    return static_integers([math.prod(x.shape)], (), INT64)


@lowering("Identity", dtypes=NUMBERS)
def identity(b: PlanBuilder, x: Planned) -> Planned:
    return x


@lowering("Reshape", dtypes=NUMBERS)
def reshape(b: PlanBuilder, x: Planned, shape: Static, *, allowzero: int = 0) -> Tensor:
    source, sizes = (
        b.tensor(x),
        resolve_reshape(x.shape, integers(shape), allow_zero=bool(allowzero)),
    )
    if len(sizes) == 4 and source.reshaped(sizes) is None and not b.origin.is_final:
        # Patches that become an image keep their channels adjacent, as its readers want them.
        image = b.new_image(sizes, source.dtype)
        seen = image.reshaped(source.shape)
        axes = zip(source.shape, source.strides, seen.strides if seen else (), strict=False)
        if seen and (sizes[1], 1, 1) in axes:
            b.copy(source, seen)
            return image
    return b.reshape(source, sizes)


@lowering("Flatten", dtypes=NUMBERS)
def flatten(b: PlanBuilder, x: Planned, *, axis: int = 1) -> Tensor:
    return b.reshape(x, flattened_shape(x.shape, axis))


@lowering("Squeeze", dtypes=NUMBERS)
def squeeze(
    b: PlanBuilder, x: Planned, axes_input: Static | None = None, *, axes: Sequence[int] = ()
) -> Tensor:
    return b.reshape(x, squeezed_shape(x.shape, integers(axes_input) or axes))


@lowering("Unsqueeze", dtypes=NUMBERS)
def unsqueeze(
    b: PlanBuilder, x: Planned, axes_input: Static | None = None, *, axes: Sequence[int] = ()
) -> Tensor:
    result = b.tensor(x)
    for axis in inserted_axes(result.rank, integers(axes_input) or axes):
        result = result.with_axis(axis)
    return result


@lowering("Transpose", dtypes=NUMBERS)
def transpose(b: PlanBuilder, x: Planned, *, perm: Sequence[int] | None = None) -> Tensor:
    return b.tensor(x).permute(resolve_permutation(len(x.shape), perm))


@lowering("Expand", dtypes=NUMBERS)
def expand(b: PlanBuilder, x: Planned, shape: Static) -> Tensor:
    return b.tensor(x).broadcast_to(broadcast_shape([x.shape, tuple(integers(shape))]))


@lowering("Slice", dtypes=NUMBERS)
def slice_(
    b: PlanBuilder,
    x: Planned,
    starts_input: Static | None = None,
    ends_input: Static | None = None,
    axes_input: Static | None = None,
    steps_input: Static | None = None,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] = (),
) -> Planned:
    starts, ends = integers(starts_input) or starts, integers(ends_input) or ends
    axes, steps = integers(axes_input) or axes, integers(steps_input)
    for axis, picks in resolve_slices(x.shape, starts, ends, axes, steps).items():
        x = _sliced(b, x, axis, picks)
    return x


@lowering("Split", dtypes=NUMBERS, condition=lambda node: True)
def split_(
    b: PlanBuilder,
    x: Planned,
    split_input: Static | None = None,
    *,
    output_count: int,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> list[Planned]:
    axis = resolve_axis(axis, len(x.shape))
    sizes = integers(split_input) or split
    parts = split_ranges(x.shape[axis], sizes, output_count, is_uneven=num_outputs is not None)
    return [_sliced(b, x, axis, part) for part in parts]


@lowering("Concat", dtypes=NUMBERS)
def concat(b: PlanBuilder, *values: Planned, axis: int) -> Planned:
    axis = joining_axis([x.shape for x in values], axis)
    images = [x for x in values if isinstance(x, Tensor | Bundle) and is_channels_last(x)]
    if axis == 1 and len(images) == len(values):
        return Bundle.joined(images)
    return join(b, [b.tensor(value) for value in values], axis)


@lowering("ChannelShuffle", dtypes=NUMBERS)
def channel_shuffle(b: PlanBuilder, x: Planned, count: Static) -> Planned:
    (groups,) = integers(count)
    order = shuffled_channels(x.shape, groups)
    if is_channels_last(x):
        return b.channels_last(x).select(order)
    return b.reshape(b.tensor(x).split_axis(1, groups).move_axis(1, 2), x.shape)


@lowering("Tile", dtypes=NUMBERS)
def tile(b: PlanBuilder, x: Planned, repeats: Static) -> Tensor:
    counts, view = integers(repeats), b.tensor(x)
    shape = tiled_shape(x.shape, counts)
    for axis in reversed(range(view.rank)):
        view = view.with_axis(axis)
    repeated = view.broadcast_to(tuple(itertools.chain(*zip(counts, x.shape, strict=True))))
    return b.reshape(repeated, shape)


@lowering("DepthToSpace", dtypes=NUMBERS)
def depth_to_space(b: PlanBuilder, x: Planned, *, blocksize: int, mode: str = "DCR") -> Tensor:
    deep = b.tensor(x)
    wide = b.new_like(deep, widened_shape(x.shape, blocksize), deep.dtype)
    b.copy(_deep_blocks(deep, blocksize, mode), _wide_blocks(wide, blocksize))
    return wide


@lowering("SpaceToDepth", dtypes=NUMBERS)
def space_to_depth(b: PlanBuilder, x: Planned, *, blocksize: int, mode: str = "DCR") -> Tensor:
    wide = b.tensor(x)
    deep = b.new_like(wide, deepened_shape(x.shape, blocksize), wide.dtype)
    b.copy(_wide_blocks(wide, blocksize), _deep_blocks(deep, blocksize, mode))
    return deep


def _wide_blocks(image: Tensor, size: int) -> Tensor:
    """View an image as [batch, channels, block rows, size, block columns, size]."""
    height, width = image.shape[2:]
    batch, channel, row, column = image.strides
    shape = (*image.shape[:2], height // size, size, width // size, size)
    return image.view(shape, (batch, channel, row * size, row, column * size, column))


def _deep_blocks(image: Tensor, size: int, mode: str) -> Tensor:
    """View an image whose channels hold the blocks in the same way."""
    channels = image.shape[1] // size**2
    if mode == "DCR":
        return image.split_axis(1, size).split_axis(2, size).permute((0, 3, 4, 1, 5, 2))
    if mode == "CRD":
        return image.split_axis(1, max(1, channels)).split_axis(2, size).permute((0, 1, 4, 2, 5, 3))
    raise ShapeError(f"mode must be DCR or CRD, got {mode!r}")


def join(b: PlanBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Copy tensors side by side, in the layout of the largest."""
    largest = max(parts, key=lambda part: part.size)
    *starts, total = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    shape = (*largest.shape[:axis], total, *largest.shape[axis + 1 :])
    dtype = largest.dtype if len({part.dtype for part in parts}) == 1 else FLOAT32
    out = Formula().over(
        Tensor.empty(shape, dtype) if b.origin.is_final else b.new_like(largest, shape, dtype)
    )
    calls = [
        elementwise(b.setup, part, out.sliced(axis, start, part.shape[axis]))
        for start, part in zip(starts, parts, strict=True)
    ]
    return b.emit("concat", parts, out, *calls)


def _sliced(b: PlanBuilder, x: Planned, axis: int, picks: Progression) -> Planned:
    if isinstance(x, Bundle) and axis == 1 and picks and picks.step == 1:
        return x.select(list(picks))
    start, step = (picks.start if picks else 0), (picks.step if picks.length > 1 else 1)
    return b.tensor(x).slice(axis, start, picks.length, step)

"""What the operators that rearrange elements do to a shape."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from convolt.errors import ShapeError
from convolt.geometry.shapes import Progression, resolve_axes, resolve_axis, resolve_slice
from convolt.symbols import least, most

Shape = tuple[int, ...]


def flattened_shape(shape: Shape, axis: int) -> Shape:
    rank = len(shape)
    # Unlike most operators, Flatten allows axis == rank.
    if not -rank <= axis <= rank:
        raise ShapeError(f"axis must be in [{-rank}, {rank}], got {axis}")
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def squeezed_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    """Drop these axes or, if there are none, all of size 1."""
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    dropped = resolve_axes(axes or ones, len(shape))
    if not set(dropped) <= set(ones):
        raise ShapeError(f"cannot squeeze axes {dropped} of {list(shape)}")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def inserted_axes(rank: int, axes: Sequence[int]) -> list[int]:
    """Return where new axes lie in the result, in the order in which to insert them."""
    return sorted(resolve_axes(axes, rank + len(axes)))


def resolve_permutation(rank: int, perm: Sequence[int] | None) -> list[int]:
    """Return an order of the axes, by default the reverse."""
    axes = list(range(rank))
    if perm is not None and sorted(perm) != axes:
        raise ShapeError(f"perm must be a permutation of {axes}, got {list(perm)}")
    return axes[::-1] if perm is None else list(perm)


def resolve_slices(
    shape: Shape,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int],
    steps: Sequence[int],
) -> dict[int, Progression]:
    """Return the indices kept on each sliced axis. Axes and steps may be empty."""
    axes, steps = resolve_axes(axes or range(len(starts)), len(shape)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError(
            f"starts {starts}, ends {ends}, axes {axes} and steps {steps} differ in length"
        )
    return {
        axis: resolve_slice(shape[axis], start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def split_ranges(
    size: int, sizes: Sequence[int], count: int, *, is_uneven: bool
) -> list[Progression]:
    """Divide an axis into parts. Without sizes they are equal, but an uneven last is smaller."""
    if not sizes and count:
        share = -(-size // count) if is_uneven else size // count
        sizes = [*[share] * (count - 1), size - share * (count - 1) if is_uneven else share]
    if sum(sizes) != size or min(sizes, default=0) < 0 or len(sizes) != count:
        raise ShapeError(f"cannot split {size} elements into {count} parts of sizes {list(sizes)}")
    return list(map(Progression, itertools.accumulate(sizes, initial=0), sizes))


def joining_axis(shapes: Sequence[Shape], axis: int) -> int:
    """Return the axis of a concatenation, on which alone the shapes may differ."""
    axis = resolve_axis(axis, len(shapes[0]))
    first, *others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
    if any(other != first for other in others):
        raise ShapeError(f"shapes {[list(shape) for shape in shapes]} differ off axis {axis}")
    return axis


def tiled_shape(shape: Shape, repeats: Sequence[int]) -> Shape:
    if len(repeats) != len(shape) or min(repeats, default=0) < 0:
        raise ShapeError(f"repeats must be {len(shape)} counts, got {list(repeats)}")
    return tuple(map(operator.mul, repeats, shape))


def widened_shape(shape: Shape, block: int) -> Shape:
    """Return the shape of an image whose channels are spread over square blocks of pixels."""
    if len(shape) != 4 or block < 1 or shape[1] % block**2:
        raise ShapeError(f"cannot spread the channels of {list(shape)} over blocks of {block}")
    return shape[0], shape[1] // block**2, shape[2] * block, shape[3] * block


def deepened_shape(shape: Shape, block: int) -> Shape:
    """Return the shape of an image whose square blocks of pixels become channels."""
    if len(shape) != 4 or block < 1 or any(size % block for size in shape[2:]):
        raise ShapeError(f"cannot divide the pixels of {list(shape)} into blocks of {block}")
    return shape[0], shape[1] * block**2, shape[2] // block, shape[3] // block


def shuffled_channels(shape: Shape, groups: int) -> list[int]:
    """Return the input channel that each channel of a shuffled image comes from."""
    channels = shape[1] if len(shape) > 2 else 0
    if groups < 1 or not channels or channels % groups:
        raise ShapeError(f"the channels of {list(shape)} cannot be divided into {groups} groups")
    members = channels // groups
    return [group * members + member for member in range(members) for group in range(groups)]


class Margins(NamedTuple):
    """One axis of a padding: what negative pads leave, and what is then added around it."""

    kept: Progression
    before: int
    after: int


def pad_margins(
    shape: Shape, pads: Sequence[int], axes: Sequence[int] | None, mode: str
) -> dict[int, Margins]:
    """Pads lists all the beginnings, then all the ends, by default of every axis."""
    chosen = resolve_axes(range(len(shape)) if axes is None else axes, len(shape))
    if len(pads) != 2 * len(chosen):
        raise ShapeError(f"pads must have {2 * len(chosen)} values, got {list(pads)}")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ShapeError(f"mode must be constant, edge, reflect or wrap, got {mode!r}")
    margins = {}
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :], strict=False):
        size = shape[axis]
        if size + before + after < 0:
            raise ShapeError(
                f"pads {before} and {after} remove more than the {size} elements of axis {axis}"
            )
        kept = resolve_slice(size, most(0, -before), most(0, size + after), 1) or Progression(0, 0)
        added = size + before + after - kept.length
        if added and not kept and mode != "constant":
            raise ShapeError(f"axis {axis} is empty, so mode {mode!r} has nothing to repeat")
        first = least(added, most(0, before))
        margins[axis] = Margins(kept, first, added - first)
    return margins

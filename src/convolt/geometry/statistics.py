"""The axes and parameters of reductions and normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.errors import ShapeError
from convolt.geometry.shapes import broadcast_shape, resolve_axes, resolve_axis

Shape = tuple[int, ...]


def reduced_axes(rank: int, axes: Sequence[int], *, empty_is_none: bool) -> Sequence[int]:
    """Return the axes of a reduction. An empty list usually stands for all."""
    return resolve_axes(axes, rank) if axes or empty_is_none else range(rank)


def trailing_axes(axis: int, rank: int) -> range:
    return range(resolve_axis(axis, rank), rank)


def check_per_channel(shape: Shape, *parameters: Shape) -> None:
    for parameter in parameters:
        if len(shape) < 2 or parameter != shape[1:2]:
            raise ShapeError(
                f"a parameter of shape {list(parameter)} is not one per channel of {list(shape)}"
            )


def check_per_element(shape: Shape, *parameters: Shape) -> None:
    if broadcast_shape([shape, *parameters]) != shape:
        raise ShapeError(f"the scale and bias must broadcast to {list(shape)}")


def group_size(shape: Shape, groups: int, *per_group: Shape) -> int:
    """Return the channels in each group, and check the parameters that are one per group."""
    if len(shape) < 2 or groups < 1 or shape[1] % groups:
        raise ShapeError(f"the channels of {list(shape)} cannot be divided into {groups} groups")
    for parameter in per_group:
        if parameter != (groups,):
            raise ShapeError(
                f"a parameter of shape {list(parameter)} is not one for each of {groups} groups"
            )
    return shape[1] // groups


def neighbouring_channels(shape: Shape, size: int) -> tuple[int, int]:
    """Return how many channels before and after its own a local normalisation reads."""
    if size < 1 or len(shape) < 2:
        raise ShapeError(
            f"size must be at least 1 and the rank at least 2, got {size} and {len(shape)}"
        )
    return min((size - 1) // 2, shape[1]), min(size // 2, shape[1])

"""Plan the moves to and from the blocked layout, [N, C1, *spatial, C0]."""

from __future__ import annotations

import numpy as np

from convolt.codegen import ceil_div
from convolt.errors import ShapeError
from convolt.geometry import whole_number
from convolt.ops.launch import check_types
from convolt.ops.layout import as_given, as_image, new_image
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Tensor


def _in_blocks(image: Tensor, blocked: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return matching views of the whole blocks, and of the used part of the last."""
    block, blocks = blocked.shape[-1], blocked.move_axis(-1, 2)
    whole, rest = divmod(image.shape[1], block)
    return [
        (
            image.slice(1, first * block, count * width).split_axis(1, count),
            blocks.slice(1, first, count).slice(2, 0, width),
        )
        for first, count, width in ((0, whole, block), (whole, 1, rest))
        if count and width
    ]


def to_blocked(b: PlanBuilder, x: Tensor, block: int, channels_last: bool) -> Tensor:
    check_types(None, x=x)
    if x.rank < 3 or whole_number("block", block) < 1:
        raise ShapeError(
            f"x must have rank 3 or more and block be positive, got {list(x.shape)} and {block}"
        )
    image = as_image(x, channels_last)
    batch, channels, *sizes = image.shape
    blocked = Tensor.empty((batch, ceil_div(channels, block), *sizes, block), x.dtype)
    if channels % block:
        b.copy(b.tensor(np.zeros((), x.dtype)), blocked.slice(1, channels // block, 1))
    for plain, in_blocks in _in_blocks(image, blocked):
        b.copy(plain, in_blocks)
    return blocked


def from_blocked(b: PlanBuilder, x: Tensor, channels: int, channels_last: bool) -> Tensor:
    check_types(None, x=x)
    if (
        x.rank < 4
        or not x.shape[-1]
        or not 0 <= whole_number("channels", channels) <= x.shape[1] * x.shape[-1]
    ):
        raise ShapeError(
            f"x must be [N, C1, *spatial, C0] with room for {channels} "
            f"channels, got {list(x.shape)}"
        )
    shape = (x.shape[0], channels, *x.shape[2:-1])
    image = new_image(shape, x.dtype, channels_last)
    for plain, in_blocks in _in_blocks(image, x):
        b.copy(in_blocks, plain)
    return as_given(image, channels_last)

"""Channel shuffle."""

from __future__ import annotations

from convolt.geometry import check_shuffle as check_shuffle
from convolt.geometry import shuffle_taps as shuffle_taps
from convolt.kernels.epilogue.mapped import Formula as Formula
from convolt.kernels.movement.elementwise import as_bits as as_bits
from convolt.ops.launch import Array, ArrayLike, Threads, launch
from convolt.ops.launch import check_types as check_types
from convolt.ops.layout import as_given as as_given
from convolt.ops.layout import as_image as as_image
from convolt.ops.layout import new_image_like as new_image_like
from convolt.ops.shuffle import planners
from convolt.plan.builder import PlanBuilder as PlanBuilder
from convolt.plan.builder import last_channels as last_channels
from convolt.plan.resampling import resample_into as resample_into
from convolt.runtime import Schedule
from convolt.runtime import Tensor as Tensor
from convolt.runtime import coalesce as coalesce


def channel_shuffle(
    x: ArrayLike,
    groups: int,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Interleave groups of channels: channel `g * (C / groups) + i` moves to `i * groups + g`."""
    return launch(planners.shuffle, (x,), (groups, channels_last, False), out, threads, schedule)


def channel_shuffle_grad(
    dy: ArrayLike,
    groups: int,
    *,
    channels_last: bool = False,
    out: ArrayLike | None = None,
    threads: Threads = None,
    schedule: Schedule | None = None,
) -> Array:
    """Return the gradient of `channel_shuffle`'s input, which is the inverse shuffle."""
    return launch(planners.shuffle, (dy,), (groups, channels_last, True), out, threads, schedule)

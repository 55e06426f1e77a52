"""Channel shuffle."""

from __future__ import annotations

from convolt.ops.launch import Array, ArrayLike, Threads, launch
from convolt.ops.shuffle import planners
from convolt.runtime import Schedule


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

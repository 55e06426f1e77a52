"""Channel shuffle."""

from __future__ import annotations

from convolt.geometry import check_shuffle, shuffle_taps
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import as_bits
from convolt.ops.launch import Array, ArrayLike, Threads, check_types, launch
from convolt.ops.layout import as_given, as_image, new_image_like
from convolt.plan.builder import PlanBuilder, last_channels
from convolt.plan.resampling import resample_into
from convolt.runtime import Schedule, Tensor, coalesce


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
    return launch(_shuffle, (x,), (groups, channels_last, False), out, threads, schedule)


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
    return launch(_shuffle, (dy,), (groups, channels_last, True), out, threads, schedule)


def _shuffle(
    b: PlanBuilder, x: Tensor, groups: int, channels_last: bool, is_inverse: bool
) -> Tensor:
    check_types(None, x=x)
    check_shuffle(x.shape, groups, channels_last=channels_last)
    image = as_image(x, channels_last)
    result, channels = new_image_like(image, image.shape, channels_last), image.shape[1]
    if result.size:
        groups = channels // groups if is_inverse else groups
        if (
            image.strides[1] == result.strides[1] == 1
            and as_bits(x).dtype.itemsize <= b.setup.itemsize
        ):
            # Within a pixel, picking lanes is faster than transposing.
            source, rows = coalesce(
                [as_bits(last_channels(t)) for t in (image, result)], 0, x.rank - 1
            )
            resample_into(
                b,
                source,
                {source.rank - 1: shuffle_taps(channels, groups)},
                Formula().over(rows),
                source.rank - 1,
            )
        else:
            b.copy(
                image.split_axis(1, groups).move_axis(1, 2),
                result.split_axis(1, channels // groups),
            )
    return as_given(result, channels_last)

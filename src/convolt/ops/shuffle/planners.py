"""Plan a channel shuffle, or its inverse."""

from __future__ import annotations

from convolt.geometry import check_shuffle, shuffle_taps
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import as_bits
from convolt.ops.launch import check_types
from convolt.ops.layout import as_given, as_image, new_image_like
from convolt.plan.builder import PlanBuilder
from convolt.plan.resampling import resample_into
from convolt.plan.values import last_channels
from convolt.runtime import Tensor, coalesce


def shuffle(
    b: PlanBuilder, x: Tensor, groups: int, channels_last: bool, is_inverse: bool
) -> Tensor:
    check_types(None, x=x)
    check_shuffle(x.shape, groups, channels_last=channels_last)
    image = as_image(x, channels_last)
    result, channels = new_image_like(image, image.shape, channels_last), image.shape[1]
    if not result.size:
        return as_given(result, channels_last)
    groups = channels // groups if is_inverse else groups
    are_adjacent = image.strides[1] == result.strides[1] == 1
    if are_adjacent and as_bits(x).dtype.itemsize <= b.setup.itemsize:
        # Within a pixel, picking lanes is faster than transposing.
        source, rows = coalesce([as_bits(last_channels(t)) for t in (image, result)], 0, x.rank - 1)
        axis = source.rank - 1
        resample_into(b, source, {axis: shuffle_taps(channels, groups)}, Formula().over(rows), axis)
    else:
        members = image.split_axis(1, groups).move_axis(1, 2)
        b.copy(members, result.split_axis(1, channels // groups))
    return as_given(result, channels_last)

"""The ways in which a caller can ask for a size."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import Stretch, per_axis, resized_sizes
from convolt.runtime import Shape


class Sizing(NamedTuple):
    """Options of `resize`, not yet checked."""

    size: Any
    scale: Any
    like: Shape | None
    keep_odd: bool
    round_to: str | None
    roi: Any
    channels_last: bool

    def stretches(self, shape: Shape) -> dict[int, Stretch]:
        """Return the stretch of each resized axis."""
        size, scale, like, keep_odd, round_to, roi, channels_last = self
        given = [name for name in ("size", "scale", "like") if getattr(self, name) is not None]
        if len(given) > 1 or not (given or round_to) or (keep_odd and scale is None):
            raise ShapeError(
                f"give one of size, scale (perhaps with keep_odd), like and round_to, got {given}"
            )
        trailing, count = bool(channels_last), self._count_axes(shape)
        stop = len(shape) - trailing
        if not 1 <= count <= min(3, stop) or (like is not None and len(like) < count + trailing):
            raise ShapeError(f"cannot resize {count} axes of shape {list(shape)}")
        before = shape[stop - count : stop]
        if like is not None:
            size = like[len(like) - trailing - count :][:count]
        if scale is not None:
            scale = scale if isinstance(scale, Sequence) else (scale,) * count
            if not all(isinstance(factor, numbers.Real) for factor in scale):
                raise TypeError(f"scale must be numbers, got {scale!r}")
        wanted = before if size is None else per_axis("size", size, count)
        if min(wanted) < 1:
            raise ShapeError(f"sizes must be at least 1, got {list(wanted)}")
        after = resized_sizes(wanted, scale=scale, keep_odd=keep_odd, round_to=round_to)
        if scale is not None and not keep_odd and round_to is None:
            stretches = list(map(Stretch.by_scale, before, scale))
        else:
            stretches = list(map(Stretch.to_size, before, [new or 0 for new in after]))
        return dict(enumerate(stretches if roi is None else _cropped(stretches, roi), stop - count))

    def _count_axes(self, shape: Shape) -> int:
        for listed in (self.size, self.scale):
            if isinstance(listed, Sequence):
                return len(listed)
        if self.roi:
            return len(self.roi) // 2
        # With no list to count them, they are those after a batch and channels, if there are any.
        if len(shape) > 3:
            return len(shape) - 2
        if len(shape) == 3 and self.like is None and not self.channels_last:
            raise ShapeError(
                f"shape {list(shape)} could be [N, C, W] or [C, H, W]; "
                "give one size or scale per axis"
            )
        return min(2, len(shape) - bool(self.channels_last))


def _cropped(stretches: Sequence[Stretch], roi: Sequence[float]) -> list[Stretch]:
    count = len(stretches)
    if len(roi) != 2 * count or not np.isfinite(roi).all():
        raise ShapeError(f"roi must be {count} starts and then {count} ends, got {list(roi)}")
    crops = zip(roi[:count], roi[count:], strict=True)
    return [stretch._replace(crop=crop) for stretch, crop in zip(stretches, crops, strict=True)]

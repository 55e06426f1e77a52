"""How GridSample and RoiAlign place their samples, and which shapes they take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import ShapeError
from convolt.geometry.window import Window, check_filters

FARTHEST = 2.0**40
"""Places are clipped to this many pixels, so that they still convert to indices."""
CUBIC_COEFFICIENT = -0.75

_STEPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class GridSampling(NamedTuple):
    mode: str
    """Nearest, linear or cubic."""
    padding: str
    """Zeros, border, reflection (on the image's edge) or mirror (on its last pixel's centre)."""
    aligns_corners: bool = False
    is_in_pixels: bool = False
    """Whether places count pixels, and do not run from -1 to 1."""

    @staticmethod
    def of(mode: str, padding_mode: str, align_corners: int) -> GridSampling:
        """Translate ONNX's attributes."""
        padding = "mirror" if padding_mode == "reflection" and align_corners else padding_mode
        return GridSampling(mode.removeprefix("bi"), padding, bool(align_corners))

    @property
    def steps(self) -> tuple[int, ...]:
        """Where the taps lie along an axis, counted from the pixel at or before a place."""
        return _STEPS[self.mode]


def sampled_shape(image: Sequence[int], grid: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of GridSample's result."""
    if len(image) < 3:
        raise ShapeError(f"the input must have at least 3 axes, got shape {list(image)}")
    if len(grid) != len(image) or (grid[0], grid[-1]) != (image[0], len(image) - 2):
        raise ShapeError(f"a grid of shape {list(grid)} does not fit {list(image)}")
    shape = (*image[:2], *grid[1:-1])
    if 0 in image[2:] and 0 not in shape:
        raise ShapeError(f"an image of shape {list(image)} has no pixels to sample")
    return shape


def region_shape(
    image: Sequence[int], boxes: Sequence[int], batch_indices: Sequence[int], bins: Sequence[int]
) -> tuple[int, ...]:
    """Return the shape of what is pooled from boxes."""
    if len(image) != 4:
        raise ShapeError(f"the input must have rank 4, got shape {list(image)}")
    if len(batch_indices) != 1:
        raise ShapeError(f"the batch indices must have rank 1, got shape {list(batch_indices)}")
    if tuple(boxes) != (batch_indices[0], 4):
        raise ShapeError(f"rois must have shape {[batch_indices[0], 4]}, got {list(boxes)}")
    if len(bins) != 2 or min(*bins, *image[2:]) < 1:
        raise ShapeError(f"cannot pool images of {list(image[2:])} into {list(bins)} bins")
    return (boxes[0], image[1], *bins)


def check_deformable(
    x: Sequence[int],
    filters: tuple[int, ...],
    counts: Sequence[int],
    offsets: Sequence[int],
    bias: Sequence[int] | None,
    mask: Sequence[int] | None,
    groups: tuple[int, int],
) -> None:
    """Check the shapes of a deformable convolution. Groups are the filters' and the offsets'."""
    check_filters(x[1], filters, groups[0])
    if groups[1] < 1 or x[1] % groups[1]:
        raise ShapeError(f"{x[1]} channels cannot be divided into {groups[1]} offset groups")
    if 0 in x[2:]:
        raise ShapeError(f"an image of shape {list(x)} has no pixels to sample")
    samples = groups[1] * math.prod(filters[2:])
    for name, given, expected in (
        ("offsets", offsets, [x[0], samples * len(counts), *counts]),
        ("mask", mask, [x[0], samples, *counts]),
        ("bias", bias, [filters[0]]),
    ):
        if given is not None and list(given) != expected:
            raise ShapeError(f"the {name} must have shape {expected}, got {list(given)}")


def undeformed_places(
    window: Window, before: Sequence[int], counts: Sequence[int]
) -> NDArray[np.float32]:
    """Return the pixel that each tap of each window reads, as [taps, axes, windows]."""
    taps, windows = (
        np.indices(sizes).reshape(len(sizes), -1).T for sizes in (window.kernel, counts)
    )
    places = (taps * window.dilations)[..., None] + (windows * window.strides - before).T
    return np.asarray(places, np.float32)

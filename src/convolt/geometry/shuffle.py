"""Where a channel shuffle takes each channel from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry.convolution import whole_number
from convolt.geometry.resize import Taps


def check_shuffle(shape: Sequence[int], groups: int, *, channels_last: bool = False) -> None:
    axis = -1 if channels_last else 1
    if len(shape) < 2 or whole_number("groups", groups) < 1 or shape[axis] % groups:
        raise ShapeError(f"groups must divide the channels, got {groups} for shape {list(shape)}")


def shuffle_taps(channels: int, groups: int) -> Taps:
    """Return the table that interleaves the groups."""
    return Taps.picking(np.arange(channels).reshape(groups, -1).T.ravel().tolist())

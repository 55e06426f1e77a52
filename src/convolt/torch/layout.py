"""Which memory format a result has. The rule is the same on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.shape[1] > 1 and math.prod(x.shape[2:]) > 1


def image_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return an empty image in the memory format of x."""
    if is_channels_last(x):
        return x.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)
    return x.new_empty(shape)

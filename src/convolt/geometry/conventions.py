"""Resize as PyTorch, Paddle and MXNet do it: by a step per pixel, in their own precision."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from convolt.geometry.resize import Sampling, Stretch


def framework_resize(
    shape: Sequence[int],
    sizes: Sequence[int],
    scales: Sequence[float],
    mode: str,
    coordinates: str,
    antialias: bool,
    *,
    is_gradient: bool,
    is_double: bool,
) -> tuple[dict[int, Stretch], Sampling]:
    """Describe resizing the last axes to sizes, which for a gradient are the original input's.

    A scale of 0 stands for the ratio of the sizes. Nearest always rounds down.
    """
    # With antialiasing, PyTorch takes only the step from align_corners, and keeps half pixels.
    aligns_step = antialias and coordinates == "align_corners"
    stretches = {}
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), len(shape) - len(sizes)):
        before, after = (size, shape[axis]) if is_gradient else (shape[axis], size)
        stretch = Stretch.to_size(before, after)
        if aligns_step:
            stretch = stretch._replace(
                scale=Fraction(after - 1, before - 1) if min(before, after) > 1 else Fraction(2**60)
            )
        stretches[axis] = (
            stretch._replace(scale=Fraction(scale)) if scale and not aligns_step else stretch
        )
    return stretches, Sampling(
        mode,
        "half_pixel" if aligns_step else coordinates,
        "floor",
        antialias=antialias,
        exclude_outside=antialias,
        cubic_coefficient=-0.5 if antialias else -0.75,
        precision=np.float64 if is_double and mode != "nearest" else np.float32,
    )

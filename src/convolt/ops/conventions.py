"""Resize as PyTorch, Paddle and MXNet do it: by a step per pixel, in their own precision."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from convolt.geometry import Sampling, Stretch
from convolt.ops.launch import Array, ArrayLike, Threads, launch
from convolt.ops.resizing import resample
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Tensor


def interpolate(
    x: ArrayLike,
    sizes: Sequence[int],
    scales: Sequence[float],
    mode: str,
    coordinates: str,
    antialias: bool,
    is_gradient: bool = False,
    threads: Threads = None,
) -> Array:
    """Resize the last axes to sizes. For a gradient, sizes are those of the original input.

    A scale of 0 stands for the ratio of the sizes. Nearest always rounds down.
    """
    options = tuple(sizes), tuple(scales), mode, coordinates, antialias, is_gradient
    return launch(_interpolate, (x,), options, None, threads)


def _interpolate(
    b: PlanBuilder,
    x: Tensor,
    sizes: Sequence[int],
    scales: Sequence[float],
    mode: str,
    coordinates: str,
    antialias: bool,
    is_gradient: bool,
) -> Tensor:
    # With antialiasing, PyTorch takes only the step from align_corners, and keeps half pixels.
    aligns_step = antialias and coordinates == "align_corners"
    stretches = {}
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), x.rank - len(sizes)):
        before, after = (size, x.shape[axis]) if is_gradient else (x.shape[axis], size)
        stretch = Stretch.to_size(before, after)
        if aligns_step:
            stretch = stretch._replace(
                scale=Fraction(after - 1, before - 1) if min(before, after) > 1 else Fraction(2**60)
            )
        stretches[axis] = (
            stretch._replace(scale=Fraction(scale)) if scale and not aligns_step else stretch
        )
    precision = np.float64 if x.dtype == np.float64 and mode != "nearest" else np.float32
    sampling = Sampling(
        mode,
        "half_pixel" if aligns_step else coordinates,
        "floor",
        antialias=antialias,
        exclude_outside=antialias,
        cubic_coefficient=-0.5 if antialias else -0.75,
        precision=precision,
    )
    return resample(b, x, stretches, sampling, is_gradient=is_gradient)

"""Resize arrays with the coordinates of PyTorch, Paddle and MXNet."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from convolt.geometry import framework_resize
from convolt.ops.launch import Array, ArrayLike, Threads, launch
from convolt.ops.resizing.planners import resample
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
    """Resize the last axes to sizes. `framework_resize` explains the arguments."""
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
    stretches, sampling = framework_resize(
        x.shape,
        sizes,
        scales,
        mode,
        coordinates,
        antialias,
        is_gradient=is_gradient,
        is_double=x.dtype == np.float64,
    )
    return resample(b, x, stretches, sampling, is_gradient=is_gradient)

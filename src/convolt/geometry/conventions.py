"""Resize as PyTorch, Paddle and MXNet do it: by a step per pixel, in their own precision."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from convolt.geometry.convolution import per_axis
from convolt.geometry.resize import Sampling, Stretch

TORCH_NEAREST = {
    ("nearest", False): "torch_nearest",
    ("nearest", True): "torch_nearest_last",
    ("nearest-exact", False): "torch_exact",
    ("nearest-exact", True): "torch_exact_last",
}
"""The coordinates for a mode, and for whether the input is densely channels-last with four or more
channels. PyTorch's CPU has two kernels that round differently, and that helps decide which runs."""

_TORCH_KINDS = {name: kind for kind, name in TORCH_NEAREST.items()}
_LARGEST_SMALL_RESULT = 128  # height plus width, up to which the channels-last kernel always runs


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

    A scale of 0 stands for the ratio of the sizes. With ONNX's coordinates, nearest rounds down.
    """
    first = len(shape) - len(sizes)
    given, other = shape[first:], per_axis("size", sizes, len(sizes))
    befores, afters = (other, given) if is_gradient else (given, other)
    # With antialiasing, PyTorch takes only the step from align_corners, and keeps half pixels.
    aligns_step = antialias and coordinates == "align_corners"
    # At these ratios of sizes, PyTorch ignores the scale. No other framework has "half_pixel".
    shortcuts = [1] if coordinates == "half_pixel" and (mode == "linear" or antialias) else []
    if coordinates in _TORCH_KINDS:
        sampling, shortcuts = _torch_nearest(*_TORCH_KINDS[coordinates], afters, is_double)
    else:
        sampling = Sampling(
            mode,
            "half_pixel" if aligns_step else coordinates,
            "floor",
            antialias=antialias,
            exclude_outside=antialias,
            cubic_coefficient=-0.5 if antialias else -0.75,
            precision=np.float64 if is_double and mode != "nearest" else np.float32,
        )
    stretches = {}
    for axis, (before, after, scale) in enumerate(zip(befores, afters, scales, strict=True), first):
        stretch = Stretch.to_size(before, after)
        if aligns_step:
            stretch = stretch._replace(
                scale=Fraction(after - 1, before - 1) if min(before, after) > 1 else Fraction(2**60)
            )
        elif scale and stretch.scale not in shortcuts:
            stretch = stretch._replace(scale=Fraction(scale))
        stretches[axis] = stretch
    return stretches, sampling


def _torch_nearest(
    mode: str, is_last: bool, sizes: Sequence[int], is_double: bool
) -> tuple[Sampling, list[int]]:
    """Return how the kernel that PyTorch would run samples, and its shortcuts."""
    is_small = len(sizes) == 2 and sum(sizes) <= _LARGEST_SMALL_RESULT
    runs_last = is_small or (is_last and len(sizes) > 1)
    precision = np.float64 if is_double and not runs_last else np.float32
    if mode == "nearest":
        shortcuts = [1, 2] if runs_last else []
        return Sampling("nearest", "asymmetric", "floor", precision=precision), shortcuts
    if runs_last:
        return Sampling("nearest", "tf_half_pixel_for_nn", "floor", precision=precision), []
    return Sampling("nearest", "half_pixel", "round_prefer_ceil", precision=precision), []

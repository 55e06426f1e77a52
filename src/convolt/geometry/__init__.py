"""Pure shape, padding and coordinate rules."""

from convolt.geometry.resize import Sampling, Stretch, Taps, resize_taps
from convolt.geometry.shapes import (
    broadcast_shape,
    resolve_axes,
    resolve_axis,
    resolve_reshape,
    resolve_slice,
)
from convolt.geometry.window import (
    Placement,
    Window,
    check_filters,
    count_offsets,
    place_transposed,
    place_windows,
    taps_inside,
    transposed_phases,
)

__all__ = [
    "Placement",
    "Sampling",
    "Stretch",
    "Taps",
    "Window",
    "broadcast_shape",
    "check_filters",
    "count_offsets",
    "place_transposed",
    "place_windows",
    "resize_taps",
    "resolve_axes",
    "resolve_axis",
    "resolve_reshape",
    "resolve_slice",
    "taps_inside",
    "transposed_phases",
]

"""Pure shape, padding and coordinate rules."""

from convolt.geometry.convolution import (
    ConvShape,
    Padding,
    PerAxis,
    conv_shape,
    explicit_or_named,
    per_axis,
    place,
    whole_number,
    window_of,
)
from convolt.geometry.resize import Sampling, Stretch, Taps, resize_taps
from convolt.geometry.shapes import (
    broadcast_shape,
    resolve_axes,
    resolve_axis,
    resolve_reshape,
    resolve_slice,
)
from convolt.geometry.sizes import ROUNDINGS, resized_sizes
from convolt.geometry.window import (
    Placement,
    Window,
    check_filters,
    count_offsets,
    place_transposed,
    place_windows,
    tap_outputs,
    taps_inside,
    transposed_filter_shape,
    transposed_phases,
)

__all__ = [
    "ROUNDINGS",
    "ConvShape",
    "Padding",
    "PerAxis",
    "Placement",
    "Sampling",
    "Stretch",
    "Taps",
    "Window",
    "broadcast_shape",
    "check_filters",
    "conv_shape",
    "count_offsets",
    "explicit_or_named",
    "per_axis",
    "place",
    "place_transposed",
    "place_windows",
    "resize_taps",
    "resized_sizes",
    "resolve_axes",
    "resolve_axis",
    "resolve_reshape",
    "resolve_slice",
    "tap_outputs",
    "taps_inside",
    "transposed_filter_shape",
    "transposed_phases",
    "whole_number",
    "window_of",
]

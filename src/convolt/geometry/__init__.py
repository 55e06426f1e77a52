"""Pure shape, padding and coordinate rules."""

from convolt.geometry.columns import (
    FRACTAL_ROWS,
    covering_windows,
    folded_fractal_shape,
    folded_shape,
    fractal_blocks,
    fractal_shape,
    place_columns,
)
from convolt.geometry.conventions import framework_resize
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
from convolt.geometry.resize import Sampling, Stretch, Taps, resize_tables, resize_taps
from convolt.geometry.shapes import (
    broadcast_shape,
    resolve_axes,
    resolve_axis,
    resolve_reshape,
    resolve_slice,
)
from convolt.geometry.shuffle import check_shuffle, shuffle_taps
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
    "FRACTAL_ROWS",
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
    "check_shuffle",
    "conv_shape",
    "count_offsets",
    "covering_windows",
    "explicit_or_named",
    "folded_fractal_shape",
    "folded_shape",
    "fractal_blocks",
    "fractal_shape",
    "framework_resize",
    "per_axis",
    "place",
    "place_columns",
    "place_transposed",
    "place_windows",
    "resize_tables",
    "resize_taps",
    "resized_sizes",
    "resolve_axes",
    "resolve_axis",
    "resolve_reshape",
    "resolve_slice",
    "shuffle_taps",
    "tap_outputs",
    "taps_inside",
    "transposed_filter_shape",
    "transposed_phases",
    "whole_number",
    "window_of",
]

"""What a convolution's options mean for given shapes, and whether they fit them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from convolt.errors import ShapeError
from convolt.geometry import (
    Padding,
    PerAxis,
    Placement,
    Window,
    check_filters,
    conv_shape,
    explicit_or_named,
    per_axis,
    place,
    place_transposed,
    transposed_filter_shape,
    whole_number,
    window_of,
)
from convolt.runtime import Shape


class ConvOptions(NamedTuple):
    """As the caller gave them. They reach a planner as a plain tuple, which can key a plan."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    channels_last: bool

    def result_shape(
        self, input_shape: Sequence[int | None], weight_shape: Shape
    ) -> Sequence[int | None]:
        return conv_shape(input_shape, weight_shape, **self._asdict()).output

    def place(
        self, input_shape: Shape, weight_shape: Shape, result: Shape | None = None
    ) -> tuple[Window, Placement]:
        """Check a convolution and, if one is given, the shape of its result."""
        input_shape, weight_shape = _whole(input_shape), _whole(weight_shape)
        found = self.result_shape(input_shape, weight_shape)
        if min(input_shape) < 0 or result not in (None, found):
            raise ShapeError(
                f"an input of {list(input_shape)} gives {list(found)}, but the "
                f"gradient is {list(result or ())}"
            )
        window = window_of(weight_shape[2:], self.stride, self.dilation)
        sizes = input_shape[1:-1] if self.channels_last else input_shape[2:]
        return window, place(sizes, window, self.padding)

    def place_transposed(
        self, image: Shape, weight_shape: Shape, output_padding: PerAxis
    ) -> tuple[Window, Placement, int]:
        """Check a transposed convolution of [N, C, *spatial]. The last result is its channels."""
        if not 3 <= len(image) <= 5 or len(weight_shape) != len(image):
            raise ShapeError(
                "x and the weights must share a rank of 3 to 5, got "
                f"{list(image)} and {list(weight_shape)}"
            )
        rank = len(image) - 2
        filters = transposed_filter_shape(weight_shape, whole_number("groups", self.groups))
        check_filters(image[1], filters, self.groups)
        window = window_of(weight_shape[2:], self.stride, self.dilation)
        extra = per_axis("output_padding", output_padding, rank)
        padding = explicit_or_named(self.padding, rank)
        placement = place_transposed(image[2:], window, *padding, output_padding=extra)
        return window, placement, filters[0]

    def place_adjoint(
        self, small: Shape, large: Shape, weight_shape: Shape
    ) -> tuple[Window, Placement]:
        """Return the convolution from large to small that a transposed one is the adjoint of."""
        small = _whole(small)
        window, placement, channels = self.place_transposed(small, _whole(weight_shape), 0)
        is_fitting = len(large) == len(small) and large[:2] == (small[0], channels)
        if not is_fitting or any(map(operator.lt, large[2:], placement.output)):
            raise ShapeError(
                f"dy of {list(large)} is not the result for an input of {list(small)}, "
                "channels first"
            )
        return window, placement._replace(output=small[2:])


def _whole(shape: Shape) -> Shape:
    return per_axis("a shape", shape, len(shape))

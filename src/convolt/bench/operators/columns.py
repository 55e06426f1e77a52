"""im2col, plain and fractal, with the fields of Paddle's `unfold`."""

from __future__ import annotations

import math
from typing import Any

from convolt import ops
from convolt.bench.problem import Problem, as_first, as_given
from convolt.geometry import fractal_shape, per_axis, place, window_of
from convolt.runtime import Shape


def unfold(
    is_fractal: bool,
    *,
    x: Shape,
    channels_last: bool,
    kernel_sizes: Any,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    data_format: str = "",
) -> Problem:
    """A fractal case's x is the blocked [N, C1, H, W, C0]."""
    sizes = x[2:-1] if is_fractal else x[2:]
    kernel = per_axis("kernel_sizes", kernel_sizes, len(sizes))
    window = window_of(kernel, strides, dilations)
    placement = place(sizes, window, paddings)
    options = {"kernel": kernel, "stride": strides, "padding": paddings, "dilation": dilations}
    if is_fractal:
        return Problem(
            inputs=[x],
            output=fractal_shape(x, window.taps, placement.output),
            channels_last=False,
            convolt=lambda image, **how: ops.im2col_fractal(image, **options, **how),
            gradients=[lambda dy, image, **how: ops.col2im_fractal(dy, sizes, **options, **how)],
            functional=lambda f, image: f.im2col_fractal(image, **options),
            offered_by=("gpu",),
        )

    # Whatever the image's layout, the columns are those of PyTorch.
    def forward(image: Any, **how: Any) -> Any:
        return as_given(ops.im2col(as_first(image, channels_last), **options, **how), channels_last)

    def backward(dy: Any, image: Any, **how: Any) -> Any:
        dx = ops.col2im(as_first(dy, channels_last), sizes, **options, **how)
        return as_given(dx, channels_last)

    taps, steps, gaps = list(kernel), list(window.strides), list(window.dilations)
    pads = list(placement.before)

    def in_torch(f: Any, image: Any) -> Any:
        return f.unfold(image, taps, gaps, pads, steps)

    def in_paddle(f: Any, image: Any) -> Any:
        return f.unfold(image, taps, steps, pads, gaps)

    is_common = len(sizes) == 2 and placement.before == placement.after
    return Problem(
        inputs=[x],
        output=(x[0], x[1] * window.taps, math.prod(placement.output)),
        channels_last=channels_last,
        convolt=forward,
        gradients=[backward],
        functional=in_torch if is_common else None,
        paddle=in_paddle if is_common and not channels_last else None,
    )

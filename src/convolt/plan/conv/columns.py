"""Transposed convolutions to a few channels, which would leave lanes idle, so pixels fill them.

One product gives what each pixel adds to its window, and then the windows are summed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.gathered import DEEPEST_SLAB, gathered_product
from convolt.plan.builder import PlanBuilder
from convolt.plan.windows import sum_windows
from convolt.runtime import Shape, Tensor
from convolt.symbols import fixed, least, most

_MOST_BANDS = 16  # each takes a step for every tap, and so time to plan


def suits_columns(b: PlanBuilder, shape: Shape, filters: Tensor, crops: Sequence[int]) -> bool:
    (groups, outputs, inputs, *kernel), lanes = filters.shape, b.setup.lanes()
    is_thin = groups == 1 and 0 < outputs <= lanes // 4 < inputs <= DEEPEST_SLAB
    return is_thin and math.prod(kernel) > 1 and math.prod(shape[2:]) >= lanes and min(crops) >= 0


def by_columns(
    b: PlanBuilder, x: Tensor, filters: Tensor, window: Window, crops: Sequence[int], out: Mapped
) -> Tensor:
    """The image has adjacent channels, or adjacent pixels."""
    (_, outputs, inputs, *kernel), pixels = filters.shape, math.prod(x.shape[2:])
    left, rows = b.floats(filters).move_axis(2, -1), outputs * window.taps
    fitting = b.setup.target.l2_bytes // (b.setup.itemsize * rows * pixels)
    step = fixed(least(max(1, x.shape[0]), most(fitting, ceil_div(x.shape[0], _MOST_BANDS) or 1)))
    for first in range(0, x.shape[0], step):
        count = min(step, x.shape[0] - first)
        right = b.reshape(x.slice(0, first, count), (count, inputs, pixels))
        columns = Formula().over(Tensor.empty((1, count, rows, pixels), b.setup.dtype))
        lefts = left.broadcast_to((count, *left.shape[1:]))
        call = gathered_product(b.setup, lefts, 1 + len(kernel), right, columns)
        windows = b.emit("columns", [x, filters], columns, call, flops=2 * rows * right.size)
        part = out.sliced(0, first, count)
        is_direct = part.tensor.strides[-1] == 1 and not part.expression
        planes = part.tensor if is_direct else Tensor.empty(part.shape, b.setup.dtype)
        windows = b.reshape(windows, (count, outputs, *kernel, *x.shape[2:]))
        sum_windows(b, windows, window, crops, planes, -1)
        if not is_direct:
            b.map([planes], part)
    return out.tensor

"""Reductions as steps of a plan."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.reduce import Reduction, reduce
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Shape, Tensor

_TWO_PASS_ELEMENTS = 16_384


def reduced(
    b: PlanBuilder, reduction: Reduction, x: Mapped, axes: Sequence[int], after: Formula
) -> Tensor:
    """Return a new tensor with size 1 on the axes, to which after has been applied."""
    return reduce_into(
        b,
        reduction,
        x,
        after.over(b.new_like(x.tensor, kept_shape(x.shape, axes), b.setup.dtype)),
        axes,
    )


def reduce_into(
    b: PlanBuilder, reduction: Reduction, x: Mapped, out: Mapped, axes: Sequence[int]
) -> Tensor:
    calls, source = [], x.tensor
    order = [axis for axis in x.tensor.order if x.shape[axis] > 1]
    long_axes = [axis for axis in order if axis in axes]
    if len(long_axes) > 1 and order[-1] not in axes and x.tensor.size > _TWO_PASS_ELEMENTS:
        # Reducing each row first lets threads share an image by rows, as they made it.
        rows = Formula().over(
            b.new_like(x.tensor, kept_shape(x.shape, long_axes[1:]), b.setup.dtype)
        )
        calls.append(reduce(b.setup, reduction, x, rows, long_axes[1:]))
        x = rows
    return b.emit(
        "reduce",
        [source],
        out,
        *calls,
        reduce(b.setup, reduction, x, out, axes),
        flops=source.size,
    )


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])

"""Surround a tensor with a constant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Tensor


def padded_with(
    b: PlanBuilder,
    x: Tensor,
    margins: Mapping[int, tuple[int, int]],
    fill: Tensor,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Return x with margins around some axes, in fill's type and by default in x's layout."""
    shape = tuple(size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape))
    result = (
        b.new_like(x, shape, fill.dtype)
        if order is None
        else Tensor.empty(shape, fill.dtype, order)
    )
    inner = out = Formula().over(result)
    calls = []
    for axis, (before, after) in margins.items():
        for start, count in ((0, before), (before + x.shape[axis], after)):
            if count:
                border = inner.sliced(axis, start, count)
                calls.append(elementwise(b.setup, fill.broadcast_to(border.shape), border))
        inner = inner.sliced(axis, before, x.shape[axis])
    return b.emit("pad", [x], out, *calls, elementwise(b.setup, x, inner))

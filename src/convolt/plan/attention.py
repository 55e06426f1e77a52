"""Bring the tensors of an attention into one stack of heads, as its kernel takes them."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.kernels.attention import attention
from convolt.kernels.epilogue.mapped import TABLE, Formula, Mapped
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Unwritten, broadcasts
from convolt.runtime import Setup, Shape, Tensor, filled_by


def attend(
    b: PlanBuilder,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    stages: Sequence[tuple[Shape, Formula]],
    after: Formula,
    scale: float,
    zeroes_nan: bool,
) -> Unwritten | None:
    """Return softmax(scale * queries @ keys) @ values, or None if the shapes do not suit.

    Before the softmax the scores take each stage's shape, and go through its formula. That may
    only divide the stack of heads in another way, as Swin does to add a mask to each window.
    """
    first, last = stages[0][0], stages[-1][0]
    # Splitting an axis needs no copy, so the kernel works on the most divided stack.
    stack = max([shape for shape, _ in stages], key=len)[:-2]

    def stacked(x: Tensor, shape: Shape) -> Tensor | None:
        return x.broadcast_to((*shape[:-2], *x.shape[-2:])).reshaped((*stack, *x.shape[-2:]))

    if not (
        queries.shape[-1] <= LONGEST_PLAIN_RUN
        and all(shape[-2:] == first[-2:] for shape, _ in stages)
        and all(broadcasts(x.shape, shape) for shape, f in stages for x in f.operands)
        and all(x.dtype != TABLE for _, formula in stages for x in formula.operands)
        and broadcasts(values.shape[:-2], last[:-2])
        and all(broadcasts(x.shape, (*last[:-1], 1)) for x in after.operands)
    ):
        return None
    queries, keys = b.floats(queries, adjacent=-1), b.floats(keys).move_axis(-1, -2)
    values, scores = b.floats(values), Formula()
    q, k, v = stacked(queries, first), stacked(keys, first), stacked(values, last)
    if not (q and k and v):
        return None
    for shape, formula in stages:
        views = [stacked(_by_keys(b, x.broadcast_to(shape)), shape) for x in formula.operands]
        if not all(views):
            return None
        scores += Formula(formula.expression, tuple(_unless_uniform(x) for x in views if x))

    def write(out: Mapped) -> Tensor:
        seen = out.viewed(lambda x: b.reshape(x, (*stack, *x.shape[-2:])))
        call = attention(
            b.setup,
            q,
            k,
            v,
            scores,
            seen,
            scale=b.scalar(scale),
            zeroes_nan=zeroes_nan,
        )
        flops = 2 * out.tensor.size // values.shape[-1] * first[-1]
        flops *= queries.shape[-1] + values.shape[-1]
        return b.emit("attention", [queries, keys, values], out, call, flops=flops)

    shape = (*last[:-1], values.shape[-1])
    # Heads that were divided from one row are most likely to be joined again.
    order = [axis for axis in queries.order if axis != queries.rank - 1] + [queries.rank - 1]
    result = Tensor.empty(shape, order=order if queries.rank == len(shape) else None)
    if b.origin.is_final or not stacked(result, last):
        result = Tensor.empty(shape)
    return Unwritten(result, write, after)


def _by_keys(b: PlanBuilder, operand: Tensor) -> Tensor:
    """View [..., queries, keys] as [..., keys, queries], with the queries adjacent."""
    turned = operand.move_axis(-1, -2)
    if turned.strides[-1] in (0, 1) or turned.shape[-1] == 1:
        return turned
    return b.packed(_contiguous, turned.unbroadcast()).broadcast_to(turned.shape)


def _contiguous(setup: Setup, x: Tensor) -> Tensor:
    copy = Tensor.empty(x.shape, x.dtype)
    return filled_by(copy, elementwise(setup, x, Formula().over(copy)))


def _unless_uniform(x: Tensor) -> Tensor:
    return x if any(x.strides) else x.view((), ())

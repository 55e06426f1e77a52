"""Matrix products, on the direct convolution's kernel."""

from __future__ import annotations

import math

from convolt.errors import ShapeError
from convolt.geometry import broadcast_shape
from convolt.kernels.conv.direct import direct, direct_panels
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder, Planned
from convolt.plan.products import product_call
from convolt.runtime import Tensor


@lowering("Gemm", has_epilogue=True)
def gemm(
    b: PlanBuilder,
    left: Planned,
    right: Planned,
    addend: Planned | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803 (ONNX's spelling)
    transB: int = 0,  # noqa: N803
) -> Tensor:
    if not left.shape or len(right.shape) != 2:
        raise ShapeError(
            f"A must have an axis and B be a matrix, got {list(left.shape)} and {list(right.shape)}"
        )
    x, y = (
        factor.move_axis(-1, -2) if is_transposed and factor.rank > 1 else factor
        for factor, is_transposed in ((b.tensor(left), transA), (b.tensor(right), transB))
    )
    shape = (*x.shape[:-1], y.shape[1])
    formula = Formula() if alpha == 1 else Formula().then("Mul", b.scalar(alpha))
    if addend is not None and beta != 0:
        if broadcast_shape([addend.shape, shape]) != shape:
            raise ShapeError(f"C of shape {list(addend.shape)} does not broadcast to {list(shape)}")
        formula = formula.then("AddMul", b.tensor(addend), b.scalar(beta))
    return multiply(b, x, y, b.finish(Tensor.empty(shape), formula), is_fixed=b.is_constant(right))


@lowering("MatMul", has_epilogue=True)
def matmul(b: PlanBuilder, left: Planned, right: Planned) -> Tensor:
    x, y = b.tensor(left), b.tensor(right)
    if not x.rank or not y.rank:
        raise ShapeError("the factors must not be scalars")
    shape = broadcast_shape([x.shape[:-2], y.shape[:-2]]) + x.shape[-2:-1] + y.shape[1:][-1:]
    out = b.finish(Tensor.empty(shape))
    # A vector is a matrix whose extra axis the result lacks.
    if y.rank == 1:
        y, out = y.with_axis(1), out.viewed(lambda t: t.with_axis(t.rank))
    return b.reshape(multiply(b, x, y, out, is_fixed=b.is_constant(right)), shape)


def multiply(b: PlanBuilder, x: Tensor, y: Tensor, out: Mapped, *, is_fixed: bool) -> Tensor:
    """Multiply stacks of matrices. A fixed y is a view of a constant, which is packed once."""
    if x.rank == 1:
        row = out.viewed(lambda t: t.with_axis(t.rank - 1))
        multiply(b, x.with_axis(0), y, row, is_fixed=is_fixed)
        return out.tensor
    depth, columns = y.shape[-2:]
    if x.shape[-1] != depth:
        raise ShapeError(f"cannot multiply {list(x.shape)} by {list(y.shape)}")
    if not out.tensor.size:
        return out.tensor
    *stack, rows, _ = out.shape
    x = b.floats(x, adjacent=-1).broadcast_to((*stack, rows, depth))
    source, result = x.with_axis(0), out.viewed(lambda t: t.with_axis(0))
    count = math.prod(stack) if math.prod(y.shape[:-2]) > 1 else 1
    if is_fixed and count == 1:
        matrix = b.reshape(y, (1, depth, columns))
        call, is_paired = product_call(b, None, [matrix], [source], result)
    else:
        y = b.floats(y, adjacent=-1)
        if count > 1:
            y, source = y.broadcast_to((*stack, depth, columns)), b.reshape(x, (count, rows, depth))
            result = out.viewed(lambda t: b.reshape(t, (count, rows, columns)))
        panels, is_paired = direct_panels(b.setup, depth, columns), False
        weights = panels.view(b.reshape(y, (count, depth, columns)))
        call = direct(b.setup, [source], weights, panels, result, is_packed=False)
    return b.emit(
        "matmul" + " (paired)" * is_paired, [x, y], out, call, flops=2 * out.tensor.size * depth
    )

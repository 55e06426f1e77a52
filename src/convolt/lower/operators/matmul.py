"""Matrix products, on the direct convolution's kernel."""

from __future__ import annotations

import functools
import math

from convolt.codegen import INT32
from convolt.geometry.shapes import check_addend, check_gemm, product_shape
from convolt.kernels.conv.direct import matrix_product
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.products import Problem, Product
from convolt.lower.integers import BYTES, factors
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.chunks import chunk_size, chunks
from convolt.plan.products import product_call
from convolt.plan.quantized import QUANTIZED, as_words, zero_filled
from convolt.plan.values import Planned, Unwritten
from convolt.runtime import Call, Tensor


@lowering("Gemm")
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
) -> Unwritten:
    check_gemm(left.shape, right.shape)
    x, y = (
        factor.move_axis(-1, -2) if is_transposed and factor.rank > 1 else factor
        for factor, is_transposed in ((b.tensor(left), transA), (b.tensor(right), transB))
    )
    shape = product_shape(x.shape, y.shape)
    formula = Formula() if alpha == 1 else Formula().then("Mul", b.scalar(alpha))
    if addend is not None and beta != 0:
        check_addend(addend.shape, shape)
        formula = formula.then("AddMul", b.tensor(addend), b.scalar(beta))
    return Unwritten(
        Tensor.empty(shape), functools.partial(multiply, b, x, y), formula, is_retypable=True
    )


@lowering("MatMul")
def matmul(b: PlanBuilder, left: Planned, right: Planned) -> Unwritten:
    x, y = b.tensor(left), b.tensor(right)
    return _mixing_planes(b, x, y) or _product(b, x, y, None)


def _mixing_planes(b: PlanBuilder, x: Tensor, y: Tensor) -> Unwritten | None:
    """Mix a few planes that a Transpose has brought last, such as heads, where they lie."""
    is_thin = y.rank == 2 and x.rank > 2 and 0 < 2 * y.shape[1] <= b.setup.lanes()
    if not is_thin or b.origin.is_final or x.strides[-1] == 1:
        return None
    (batch, *sizes, columns), planes = product_shape(x.shape, y.shape), x.move_axis(-1, 1)
    if not planes.is_contiguous or math.prod(sizes) < b.setup.lanes():
        return None

    def flat(tensor: Tensor) -> Tensor:
        return b.reshape(tensor.move_axis(-1, 1), (batch, tensor.shape[-1], math.prod(sizes)))

    def write(out: Mapped) -> Tensor:
        multiply(b, y.move_axis(0, 1), flat(x), out.viewed(flat))
        return out.tensor

    return Unwritten(Tensor.empty((batch, columns, *sizes)).move_axis(1, -1), write)


@lowering("MatMulInteger", dtypes=BYTES)
def integer_matmul(
    b: PlanBuilder,
    left: Planned,
    right: Planned,
    left_zero: Planned | None = None,
    right_zero: Planned | None = None,
) -> Unwritten:
    b, is_matrix = b.computing_in(INT32), len(right.shape) == 2
    x, y, zero = factors(b, (left, right), (left_zero, right_zero), (-2, -1), can_pack=is_matrix)
    return _product(b, b.tensor(x), y, zero)


def _product(b: PlanBuilder, x: Tensor, y: Tensor, zero: Tensor | None) -> Unwritten:
    shape = product_shape(x.shape, y.shape)
    write = functools.partial(multiply, b, x, y, zero=zero)
    return Unwritten(Tensor.empty(shape, b.setup.dtype), write, is_retypable=True)


def multiply(
    b: PlanBuilder, x: Tensor, y: Tensor, out: Mapped, zero: Tensor | None = None
) -> Tensor:
    """Multiply stacks of matrices. A vector is a matrix whose extra axis the result lacks."""
    if y.rank == 1:
        multiply(b, x, y.with_axis(1), out.viewed(lambda t: t.with_axis(t.rank)))
        return out.tensor
    if x.rank == 1:
        multiply(b, x.with_axis(0), y, out.viewed(lambda t: t.with_axis(t.rank - 1)), zero)
        return out.tensor
    depth, columns = y.shape[-2:]
    if not out.tensor.size:
        return out.tensor
    *stack, rows, _ = out.shape
    if zero is not None:
        x = as_words(b, x, -1)
        weights = b.packed(zero_filled, y, 0, x.shape[-1]).with_axis(0)
        result = out.viewed(lambda t: t.with_axis(0))
        call, product = product_call(b, [weights], [x.with_axis(0)], result, zero=zero)
        flops = 2 * out.tensor.size * depth
        return b.emit("matmul" + product.label, [x, y], out, call, flops=flops, precision=QUANTIZED)
    x = b.floats(x, adjacent=-1).broadcast_to((*stack, rows, depth))
    source, result = x.with_axis(0), out.viewed(lambda t: t.with_axis(0))
    count = math.prod(stack) if math.prod(y.shape[:-2]) > 1 else 1
    if y.is_weight and count == 1:
        calls, product = _by_weights(b, source, b.reshape(y, (1, depth, columns)), result)
        algorithm, precision = "matmul" + product.label, product.precision
    else:
        y = b.floats(y, adjacent=-1)
        if count > 1:
            y, source = y.broadcast_to((*stack, depth, columns)), b.reshape(x, (count, rows, depth))
            result = out.viewed(lambda t: b.reshape(t, (count, rows, columns)))
        calls = [matrix_product(b.setup, source, b.reshape(y, (count, depth, columns)), result)]
        algorithm, precision = "matmul", None
    return b.emit(
        algorithm, [x, y], out, *calls, flops=2 * out.tensor.size * depth, precision=precision
    )


def _by_weights(
    b: PlanBuilder, x: Tensor, weights: Tensor, out: Mapped
) -> tuple[list[Call], Product]:
    """Return a call for each chunk of the depth, and the last one's product."""
    (_, depth, columns), calls = weights.shape, []
    problem = Problem(depth, columns, math.prod(out.shape[:-1]), weights.is_constant)
    for start, size, total in chunks(depth, chunk_size(b, problem), out, Tensor.empty):
        factors = [weights.slice(1, start, size)], [x.slice(x.rank - 1, start, size)]
        call, product = product_call(b, *factors, total)
        calls.append(call)
    return calls, product

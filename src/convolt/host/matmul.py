"""Products of matrices and tensors, and determinants."""

from __future__ import annotations

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry.einsum import Equation
from convolt.geometry.shapes import check_addend, check_gemm, product_shape
from convolt.host.arrays import Array, accumulator, check_size
from convolt.host.registry import host_operator


@host_operator("MatMul")
def matmul(x: Array, y: Array) -> Array:
    check_size(product_shape(x.shape, y.shape), x.dtype)
    return np.matmul(x, y)


@host_operator("Gemm")
def gemm(
    x: Array,
    y: Array,
    addend: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803 (ONNX's spelling)
    transB: int = 0,  # noqa: N803
) -> Array:
    check_gemm(x.shape, y.shape)
    product = _scaled(matmul(x.mT if transA and x.ndim > 1 else x, y.T if transB else y), alpha)
    if addend is not None and beta != 0:
        check_addend(addend.shape, product.shape)
        product = product + _scaled(addend, beta)
    return product.astype(x.dtype, copy=False)


def _scaled(x: Array, factor: float) -> Array:
    """A whole factor keeps integers exact."""
    is_whole = x.dtype.kind != "f" and factor % 1 == 0
    return x * (np.array(int(factor)).astype(x.dtype) if is_whole else factor)


@host_operator("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    terms, output, sizes = Equation.of(equation, [x.shape for x in operands])
    check_size([sizes[label] for label in output], operands[0].dtype)
    # Outside BLAS, NumPy adds the terms one by one.
    is_summed = len(output) < len(sizes)
    dtype = accumulator(operands[0].dtype) if is_summed else operands[0].dtype
    wide = [x.astype(dtype, copy=False) for x in operands]
    result = np.einsum(f"{','.join(terms)}->{output}", *wide, optimize=len(operands) > 1)
    return np.asarray(result).astype(operands[0].dtype, copy=False)


@host_operator("Det")
def determinant(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"the input must hold square matrices, got shape {list(x.shape)}")
    return np.linalg.det(x)

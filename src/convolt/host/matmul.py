"""Products of matrices and tensors, and determinants."""

from __future__ import annotations

import re
import string

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import broadcast_shape
from convolt.host.arrays import Array, accumulator, check_size, expect_rank
from convolt.host.registry import host_operator

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


@host_operator("MatMul")
def matmul(x: Array, y: Array) -> Array:
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[-2:][0]:
        raise ShapeError(f"cannot multiply {list(x.shape)} by {list(y.shape)}")
    stack = broadcast_shape([x.shape[:-2], y.shape[:-2]])
    check_size(stack + x.shape[-2:-1] + y.shape[1:][-1:], x.dtype)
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
    expect_rank("A", x, 1)
    expect_rank("B", y, 2, 2)
    product = _scaled(matmul(x.mT if transA and x.ndim > 1 else x, y.T if transB else y), alpha)
    if addend is not None and beta != 0:
        if broadcast_shape([addend.shape, product.shape]) != product.shape:
            raise ShapeError(
                f"C of shape {list(addend.shape)} does not broadcast to {list(product.shape)}"
            )
        product = product + _scaled(addend, beta)
    return product.astype(x.dtype, copy=False)


def _scaled(x: Array, factor: float) -> Array:
    """A whole factor keeps integers exact."""
    is_whole = x.dtype.kind != "f" and factor % 1 == 0
    return x * (np.array(int(factor)).astype(x.dtype) if is_whole else factor)


@host_operator("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    terms, output = _without_ellipses(equation.replace(" ", ""), [x.ndim for x in operands])
    sizes: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != x.shape[term.index(label)]:
                shapes = [list(x.shape) for x in operands]
                raise ShapeError(f"shapes {shapes} do not fit the equation {equation!r}")
    check_size([sizes[label] for label in output], operands[0].dtype)
    # Outside BLAS, NumPy adds the terms one by one.
    is_summed = len(output) < len(sizes)
    dtype = accumulator(operands[0].dtype) if is_summed else operands[0].dtype
    wide = [x.astype(dtype, copy=False) for x in operands]
    result = np.einsum(f"{','.join(terms)}->{output}", *wide, optimize=len(operands) > 1)
    return np.asarray(result).astype(operands[0].dtype, copy=False)


def _without_ellipses(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with a letter for every axis."""
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, t) for t in (*terms, output)):
        raise ShapeError(f"{equation!r} is not an equation for {len(ranks)} operand(s)")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [t.replace("...", spare[:n][::-1]) for t, n in zip(terms, hidden, strict=True)]
    output = output.replace("...", spare[: max(hidden)][::-1])
    is_known = set(output) <= set("".join(terms)) and len(set(output)) == len(output)
    if list(map(len, terms)) != ranks or not is_known:
        raise ShapeError(f"operands of rank {ranks} do not fit the equation {equation!r}")
    return terms, output


@host_operator("Det")
def determinant(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"the input must hold square matrices, got shape {list(x.shape)}")
    return np.linalg.det(x)

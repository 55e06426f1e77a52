"""What layers on bytes need besides their products: zero points, and whole words of channels.

Kernels multiply the bytes as they are, and pad with the zero point. Its share of each sum is the
zero point times the sum of the filter, which joins the bias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convolt.codegen import INT8, INT16, INT32, UINT8, ceil_div
from convolt.kernels.epilogue.mapped import Apply, Formula, Mapped
from convolt.kernels.filler import filler, named_integer
from convolt.kernels.movement.elementwise import elementwise
from convolt.plan.builder import WORD_BYTES, PlanBuilder
from convolt.runtime import Setup, Tensor, filled_by

QUANTIZED = "int8"
"""The precision of a step that multiplies bytes, whichever product serves it."""


def padding(b: PlanBuilder, zero: Tensor, channels: int) -> Tensor:
    """Return a pixel of at least so many zero points."""
    if zero.is_constant:
        return filler(UINT8, zero.contents().item(), channels)
    shape = (ceil_div(channels, WORD_BYTES) * WORD_BYTES,)
    return b.copy(zero.broadcast_to(shape), Tensor.empty(shape, UINT8))


def corrected(
    b: PlanBuilder, out: Mapped, axes: Sequence[int], totals: Tensor, zero: Tensor, offset: int
) -> Mapped:
    """Let out start from sums of inputs less offset, instead of inputs less the zero point.

    Totals has the filters' sums, which differ along those axes of out.
    """
    if zero.is_constant and zero.contents().item() == offset:
        return out
    kept = [axis % len(out.shape) for axis in axes]
    shape = tuple([size if axis in kept else 1 for axis, size in enumerate(out.shape)])
    totals, formula = b.reshape(totals, shape), out.formula
    bias = formula.operands[0].broadcast_to(out.shape) if formula.starts_with_bias else None
    if bias is None or any(
        [s and size < n for s, size, n in zip(bias.strides, shape, out.shape, strict=True)]
    ):
        correction = b.packed(_correction, totals, zero, offset)
        return (Formula().then("Add", correction) + formula).over(out.tensor)
    merged = b.packed(_correction, totals, zero, offset, bias.view(shape, bias.strides))
    return Formula(formula.expression, (merged, *formula.operands[1:])).over(out.tensor)


def filter_totals(setup: Setup, axes: tuple[int, ...], *parts: Tensor) -> Tensor:
    """Add up weights, which may come in parts, over all but some axes."""
    kept = [axis % parts[0].rank for axis in axes]
    others = tuple(axis for axis in range(parts[0].rank) if axis not in kept)
    return Tensor.deferred(
        tuple(parts[0].shape[axis] for axis in kept),
        INT32,
        lambda: np.ascontiguousarray(sum(x.contents().sum(others, np.int32) for x in parts)),
    )


def centred(setup: Setup, weights: Tensor, zero: Tensor) -> Tensor:
    """Return weights less their zero point, in 8 bits if the type's whole range then fits."""
    middle = 0 if weights.dtype == INT8 else 128
    dtype = INT8 if (zero.contents() == middle).all() else INT16
    if dtype == weights.dtype:
        return weights
    return Tensor.deferred(
        weights.shape,
        dtype,
        lambda: (weights.contents().astype(INT16) - zero.contents()).astype(dtype, order="C"),
    )


def minus_zero(b: PlanBuilder, x: Tensor, zero: Tensor) -> Tensor:
    """Return integers less their zero point as int32, for what no product of bytes can take."""
    words = (Apply("Cast", (number,), (("to", "int32"),)) for number in (0, -1))
    formula = Formula((*words, Apply("Sub", (1, 2))), (zero,))
    return b.map([x], formula.over(b.new_like(x, x.shape, INT32)))


def in_order(setup: Setup, weights: Tensor) -> Tensor:
    """Return weights as a contiguous constant."""
    if weights.is_contiguous:
        return weights
    return Tensor.deferred(weights.shape, weights.dtype, lambda: weights.contents().copy())


def widened(setup: Setup, weights: Tensor) -> Tensor:
    return Tensor.deferred(
        weights.shape, INT32, lambda: weights.contents().astype(INT32, order="C")
    )


def in_whole_words(x: Tensor, axis: int) -> Tensor | None:
    """Return a view of bytes in whole words along an axis, if their place in memory allows that.

    It may reach past their end. Those bytes get weights of zero.
    """
    shape, axis = list(x.shape), axis % x.rank
    shape[axis] = ceil_div(shape[axis], WORD_BYTES) * WORD_BYTES
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
    is_adjacent, strides[axis] = x.shape[axis] == 1 or strides[axis] == 1, 0
    is_aligned = not any([number % WORD_BYTES for number in (x.offset, *strides)])
    strides[axis] = 1
    last = x.offset + sum([(n - 1) * max(s, 0) for n, s in zip(shape, strides, strict=True)])
    return x.view(shape, strides) if is_adjacent and is_aligned and last < x.buffer.nbytes else None


def as_words(b: PlanBuilder, x: Tensor, axis: int) -> Tensor:
    """Return `in_whole_words` of some bytes, or of a copy."""
    if (view := in_whole_words(x, axis)) is not None:
        return view
    *lead, count = x.move_axis(axis, -1).shape
    whole = Tensor.empty((*lead, ceil_div(count, WORD_BYTES) * WORD_BYTES), UINT8).move_axis(
        -1, axis
    )
    b.copy(x, whole.slice(axis, 0, count))
    return whole


def zero_filled(setup: Setup, weights: Tensor, axis: int, size: int) -> Tensor:
    """Return weights that zeros have lengthened to a size along an axis."""
    if weights.shape[axis] == size:
        return weights
    margins = [(0, size - n if i == axis else 0) for i, n in enumerate(weights.shape)]
    shape = (*weights.shape[:axis], size, *weights.shape[axis + 1 :])
    return Tensor.deferred(
        shape, weights.dtype, lambda: np.ascontiguousarray(np.pad(weights.contents(), margins))
    )


def _correction(setup: Setup, totals: Tensor, zero: Tensor, offset: int, *bias: Tensor) -> Tensor:
    result = Tensor.empty(totals.shape, INT32)
    formula = Formula().then("Recentre", zero, named_integer(INT32, offset))
    formula = formula.then("Add", *bias) if bias else formula
    return filled_by(result, elementwise(replace(setup, dtype=INT32), totals, formula.over(result)))

"""Prepare the factors of ConvInteger and MatMulInteger for the planner."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from convolt.codegen import INT8, UINT8
from convolt.errors import ShapeError
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.filler import named_integer
from convolt.plan.builder import PlanBuilder
from convolt.plan.bundle import Bundle
from convolt.plan.quantized import centred, minus_zero
from convolt.plan.values import Planned
from convolt.runtime import Tensor

BYTES = frozenset({ir.DataType.UINT8, ir.DataType.INT8})


class Factors(NamedTuple):
    """Unsigned bytes with their zero point, or else int32 without one."""

    x: Tensor | Bundle
    weights: Tensor
    zero: Tensor | None


def factors(
    b: PlanBuilder,
    values: tuple[Planned, Planned],
    zeros: tuple[Planned | None, Planned | None],
    axes: tuple[int, int],
    *,
    can_pack: bool = True,
) -> Factors:
    """Each zero point is one number, or has one for each place on its axis."""
    x, weights = values[0], b.tensor(values[1])
    x_zero, weight_zero = (
        _zero_point(b, value, zero, axis)
        for value, zero, axis in zip(values, zeros, axes, strict=True)
    )
    if not (
        can_pack
        and weights.is_weight
        and weights.size
        and weight_zero.is_constant
        and not x_zero.rank
    ):
        return Factors(
            minus_zero(b, b.tensor(x), x_zero), minus_zero(b, weights, weight_zero), None
        )
    if x.dtype == INT8:
        x, x_zero = _unsigned(b, b.tensor(x)), _unsigned(b, x_zero)
    image = x if isinstance(x, Bundle) else b.tensor(x)
    return Factors(image, b.packed(centred, weights, weight_zero), x_zero)


def _zero_point(b: PlanBuilder, x: Planned, zero: Planned | None, axis: int) -> Tensor:
    """Return a view that broadcasts to x."""
    if zero is None:
        return named_integer(x.dtype, 0)
    point = b.tensor(zero)
    if point.size == 1:
        return point.view((), ())
    if point.rank == 1 and len(x.shape) > 1:
        point = point.view(
            (point.size, *[1] * (len(x.shape) - 1 - axis % len(x.shape))),
            point.strides * (len(x.shape) - axis % len(x.shape)),
        )
    fits = point.rank <= len(x.shape) and all(
        [size in (1, whole) for size, whole in zip(point.shape[::-1], x.shape[::-1], strict=False)]
    )
    if not fits:
        raise ShapeError(
            f"a zero point of shape {list(zero.shape)} does not fit axis {axis} of {list(x.shape)}"
        )
    return point


def _unsigned(b: PlanBuilder, x: Tensor) -> Tensor:
    if x.is_constant and not x.rank:
        return named_integer(UINT8, x.contents().item() + 128)
    return b.map([x], Formula().then("FlipSign", to="uint8").over(b.new_like(x, x.shape, UINT8)))

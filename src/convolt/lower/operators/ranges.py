"""Quantising by a tensor's own range. Products of integers are beside those of floats."""

from __future__ import annotations

import onnx_ir as ir

from convolt.codegen import UINT8
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.ranges import byte_grid
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Planned
from convolt.runtime import Tensor


@lowering(
    "DynamicQuantizeLinear", dtypes=frozenset({ir.DataType.FLOAT}), condition=lambda node: True
)
def quantize_dynamically(b: PlanBuilder, x: Planned) -> list[Planned]:
    floats = b.floats(x)
    in_order = floats.permute(floats.order)
    scale, zero, point = Tensor.empty(()), Tensor.empty(()), Tensor.empty((), UINT8)
    calls = byte_grid(
        b.setup, b.floats(b.reshape(in_order, (floats.size,)), adjacent=0), scale, zero, point
    )
    b.emit("range", [x], Formula().over(scale), *calls, flops=2 * floats.size)
    out = Formula().then("Quantize", scale, zero).over(b.new_like(floats, floats.shape, UINT8))
    return [b.map([floats], out), scale, point]

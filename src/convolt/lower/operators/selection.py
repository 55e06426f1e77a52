"""TopK."""

from __future__ import annotations

import math

import onnx_ir as ir

from convolt.codegen import INT64
from convolt.geometry import resolve_axis
from convolt.geometry.indexing import best_count
from convolt.graph.nodes import WORDS
from convolt.host.arrays import scalar
from convolt.kernels.epilogue.mapped import Formula, working_type
from convolt.kernels.indexing.top_k import top_k
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Planned, Static
from convolt.runtime import Tensor


@lowering(
    "TopK", dtypes=WORDS - {ir.DataType.UINT32, ir.DataType.UINT64}, condition=lambda node: True
)
def top_k_(
    b: PlanBuilder,
    x: Planned,
    k_input: Static | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,  # noqa: A002 (a sorted result is right in any case)
) -> list[Planned]:
    axis, dtype = resolve_axis(axis, len(x.shape)), working_type(x.dtype)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = best_count(k if k_input is None else scalar("k", k_input), size)
    outer = math.prod(before), math.prod(after)
    rows = b.reshape(b.tensor(x).move_axis(axis, -1), (*outer, size))
    if rows.dtype != dtype or rows.strides[-1] != 1:
        rows = b.copy(rows, Tensor.empty(rows.shape, dtype))
    values, indices = (Tensor.empty((*outer, count), kind, (0, 2, 1)) for kind in (dtype, INT64))
    call = top_k(b.setup, rows, values, indices, is_largest=bool(largest))
    b.emit("top-k", [rows], Formula().over(values), call)
    return [b.reshape(out.move_axis(-1, 1), (*before, count, *after)) for out in (values, indices)]

"""CumSum and CumProd."""

from __future__ import annotations

import math

from convolt.geometry import resolve_axis
from convolt.graph.nodes import WORDS
from convolt.host.arrays import scalar
from convolt.kernels.epilogue.mapped import Formula, working_type
from convolt.kernels.running import accumulate
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Planned, Static
from convolt.runtime import Tensor


def _register(op_type: str, function: str) -> None:
    @lowering(op_type, dtypes=WORDS)
    def lower(
        b: PlanBuilder, x: Planned, axis_input: Static, *, exclusive: int = 0, reverse: int = 0
    ) -> Tensor:
        axis = resolve_axis(scalar("axis", axis_input), len(x.shape))
        steps, columns = x.shape[axis], math.prod(x.shape[axis + 1 :])
        terms = b.reshape(x, (math.prod(x.shape[:axis]), steps, columns))
        if columns > 1 and terms.strides[-1] != 1:
            terms = b.contiguous(terms)
        out = Tensor.empty(terms.shape, working_type(x.dtype))
        source, target = (t.slice(1, steps - 1, steps, -1) if reverse else t for t in (terms, out))
        call = accumulate(b.setup, function, source, target, is_exclusive=bool(exclusive))
        result = Formula().over(b.reshape(out, x.shape))
        return b.emit("running total", [x], result, call, flops=out.size)


_register("CumSum", "Add")
_register("CumProd", "Mul")

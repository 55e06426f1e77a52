"""Take a product's depth a chunk at a time. Each chunk adds those before it as it stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from convolt.codegen import ceil_div
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.products import Problem, ranked
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN
from convolt.kernels.sums import RUN
from convolt.plan.builder import PlanBuilder
from convolt.runtime import Shape, Tensor

_DEEPEST_CHUNK = 2048
_DEEPEST_WHOLE_ROW = 2560  # beyond it, a block of strips and a panel overflow L2


def chunk_size(b: PlanBuilder, problem: Problem, taps: int = 1) -> int:
    """Return how many input channels to take at once. No fast form takes a long sum whole."""
    inputs, lanes = problem.depth // taps, b.setup.lanes()
    is_row = taps == 1 and not b.rounds
    if problem.depth <= (_DEEPEST_WHOLE_ROW if is_row else LONGEST_PLAIN_RUN):
        return max(1, inputs)
    chunk = lanes * ceil_div(inputs, ceil_div(problem.depth, _DEEPEST_CHUNK) * lanes)
    (_, fastest), *_ = ranked(b.setup, problem._replace(depth=chunk * taps), b.disabled)
    is_short = chunk * taps <= LONGEST_PLAIN_RUN and ceil_div(inputs, chunk) <= RUN
    return chunk if fastest.form and is_short else inputs


def chunks(
    inputs: int, size: int, out: Mapped, new: Callable[[Shape], Tensor]
) -> Iterator[tuple[int, int, Mapped]]:
    """Give each chunk's first input channel, their count, and where its products go."""
    earlier = Formula()
    for start in range(0, inputs or 1, size):
        if start + size < inputs:
            total = earlier.over(new(out.shape))
        else:
            total = (earlier + out.formula).over(out.tensor)
        yield start, min(size, inputs - start), total
        earlier = Formula().then("Add", total.tensor)

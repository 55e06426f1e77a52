"""A stage whose number of rows depends on the data. It runs them in pieces of a few fixed sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from convolt.execute.native import NativeStage, Settings
from convolt.limits import check_memory
from convolt.lower.partition import Roles, Stage
from convolt.plan import Trace
from convolt.runtime import Workspace, new_result

LARGEST_PIECE = 256
_VECTORS_PER_PASS = 16  # a pass over a product's weights takes as long as multiplying so many


class RowStage(NativeStage):
    """Its plans are for powers of two up to `LARGEST_PIECE`, and for no rows."""

    def __init__(self, stage: Stage, roles: Roles, settings: Settings) -> None:
        super().__init__(stage, roles, settings)
        self._has_rows = [value in roles.placement.with_rows for value in self.inputs]

    def run(
        self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None = None
    ) -> list[Any]:
        with_rows = [x for x, has_rows in zip(arrays, self._has_rows, strict=True) if has_rows]
        (count, *_), *others = {x.shape[:1] or (0,) for x in with_rows}
        sizes = pieces(count, spare=_VECTORS_PER_PASS if with_rows[0].ndim <= 2 else 0)
        if others or sizes in ([], [count]):  # inputs that differ are broadcast, or else refused
            return super().run(workspace, arrays, trace)
        results: list[NDArray[Any]] = []
        start = 0
        for size in sizes:
            piece = [
                _rows(x, start, size) if has_rows else x
                for x, has_rows in zip(arrays, self._has_rows, strict=True)
            ]
            linked = self.plan(piece)
            results = results or [
                _new((sum(sizes), *output.shape[1:]), output.dtype)
                for output in linked.plan.outputs
            ]
            linked.run(workspace, self.ports(piece), trace, [y[start:][:size] for y in results])
            start += size
        return [result[:count] for result in results]


def pieces(count: int, spare: int) -> list[int]:
    """Return powers of two that cover some rows. The last may overshoot by spare, or an eighth."""
    sizes = [LARGEST_PIECE] * (count // LARGEST_PIECE)
    left = count % LARGEST_PIECE
    while left > 0:
        above = 1 << (left - 1).bit_length()
        sizes.append(above if above - left <= max(above // 8, spare) else above // 2)
        left -= sizes[-1]
    return sizes


def _rows(x: NDArray[Any], start: int, size: int) -> NDArray[Any]:
    """Rows past the end repeat the last, and so can raise nothing that it does not."""
    part = x[start : start + size]
    return part if len(part) == size else part.take(range(size), 0, mode="clip")


def _new(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    check_memory(f"a tensor of shape {list(shape)}", math.prod(shape) * dtype.itemsize)
    return new_result(shape, dtype)

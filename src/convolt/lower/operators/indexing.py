"""Gather and Pad."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from convolt.codegen import FLOAT32
from convolt.errors import ShapeError
from convolt.geometry import Taps, resolve_axis
from convolt.geometry.movement import pad_margins
from convolt.graph.nodes import NUMBERS
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.gather import find_bad_index, gather
from convolt.limits import check_memory
from convolt.lower.operators.movement import integers
from convolt.lower.operators.resize import resample
from convolt.lower.registry import lowering
from convolt.plan.builder import IndexCheck, PlanBuilder
from convolt.plan.padding import padded_with
from convolt.plan.values import Planned, Static
from convolt.runtime import Tensor


@lowering("Gather", dtypes=NUMBERS)
def gather_(b: PlanBuilder, x: Planned, indices: Planned, *, axis: int = 0) -> Tensor:
    source, axis = b.tensor(x), resolve_axis(axis, len(x.shape))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    indices = b.tensor(indices)
    if indices.is_constant and indices.size:
        known = indices.contents()
        if not -size <= known.min() <= known.max() < size:
            raise ShapeError(
                f"indices must be in [{-size}, {size - 1}], got {known.min()} to {known.max()}"
            )
        picks = (known.ravel() % size).tolist()
        step = picks[1] - picks[0] if len(picks) > 1 else 1
        if step and picks == list(range(picks[0], picks[-1] + step, step)):
            return b.reshape(source.slice(axis, picks[0], len(picks), step), shape)
        if source.dtype == FLOAT32:
            return b.reshape(resample(b, source, {axis: Taps.picking(picks)}).written(), shape)
    rows = b.reshape(source, (math.prod(before), size, math.prod(after)))
    rows = rows if rows.strides[2] == 1 or rows.shape[2] == 1 else b.contiguous(rows)
    flat = b.reshape(indices, (math.prod(indices.shape),))
    out = Tensor.empty((rows.shape[0], flat.size, rows.shape[2]), rows.dtype)
    calls = [gather(b.setup, rows, flat, out)]
    if not indices.is_constant:
        check = IndexCheck(b.origin, size, Tensor.empty((2,), np.dtype(np.int64)))
        b.index_checks.append(check)
        calls.append(find_bad_index(b.setup, flat, size, check.found))
    return b.reshape(b.emit("gather", [out, flat], Formula().over(out), *calls), shape)


@lowering("Pad", dtypes=NUMBERS)
def pad(
    b: PlanBuilder,
    x: Planned,
    pads_input: Static | None = None,
    fill: Planned | None = None,
    axes: Static | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Tensor:
    image, margins = b.tensor(x), {}
    amounts, chosen = integers(pads_input) or pads, None if axes is None else integers(axes)
    for axis, (kept, before, after) in pad_margins(x.shape, amounts, chosen, mode).items():
        image, margins[axis] = image.slice(axis, kept.start, len(kept)), (before, after)
    if mode == "constant":
        has_fill = fill is not None and math.prod(fill.shape) > 0
        filling = (
            b.reshape(fill, ())
            if fill is not None and has_fill
            else b.tensor(np.array(value, image.dtype))
        )
        return padded_with(
            b, image, margins, filling if filling.dtype == image.dtype else b.floats(filling)
        )
    for axis, margin in margins.items():
        if any(margin):
            check_memory("the padding", 64 * sum(margin))
            image = gather_(
                b, image, np.pad(np.arange(image.shape[axis]), margin, cast("Any", mode)), axis=axis
            )
    return image

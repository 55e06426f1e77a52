"""Pad."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from convolt.geometry.movement import pad_margins
from convolt.graph.nodes import NUMBERS
from convolt.limits import check_memory
from convolt.lower.operators.indexing import gather_slices
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.padding import padded_with
from convolt.plan.values import Planned, Static, Unwritten, integers
from convolt.runtime import Tensor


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
        image, margins[axis] = image.slice(axis, kept.start, kept.length), (before, after)
    if mode == "constant" and any(map(any, margins.values())):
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
            picks = np.pad(np.arange(image.shape[axis]), margin, cast("Any", mode))
            picked = gather_slices(b, image, picks, axis=axis)
            image = b.tensor(picked.written()) if isinstance(picked, Unwritten) else picked
    return image

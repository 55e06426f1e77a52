"""Multiply by constant weights, on plain or paired tiles, whichever is faster."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

from convolt.geometry import Window
from convolt.kernels.direct import direct, direct_panels
from convolt.kernels.mapped import Mapped
from convolt.kernels.paired import paired
from convolt.kernels.pairing import pack_paired, paired_panels
from convolt.plan.builder import PlanBuilder, Static
from convolt.plan.costs import pairing_pays
from convolt.runtime import Call, Tensor


def product_call(
    b: PlanBuilder,
    key: Hashable,
    matrices: Callable[[], Static],
    sources: Sequence[Tensor],
    out: Mapped,
    window: Window | None = None,
    pads: Sequence[int] = (),
) -> tuple[Call, bool]:
    """Return the call, and whether it is paired. Tensors are as `direct` takes them.

    Matrices gives the weights as [groups, depth, channels], once for each key.
    """
    groups, *grid, channels = out.shape
    depth = sum([source.shape[-1] for source in sources]) * (window.taps if window else 1)
    if (
        groups == 1
        and b.may_reorder
        and pairing_pays(b.target, grid, depth, channels, window, len(sources))
    ):
        panels = paired_panels(b.target, channels)
        weights = b.cached(("paired", key), lambda: pack_paired(matrices(), panels))
        if weights is not None:
            return paired(b.target, sources, weights, panels, out, window, pads), True
    panels = direct_panels(
        b.target, depth, channels, math.gcd(*[source.shape[-1] for source in sources])
    )
    packed = b.cached(("direct", key), lambda: panels.pack(matrices()))
    return direct(b.target, sources, packed, panels, out, window, pads), False

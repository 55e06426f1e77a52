"""Multiply by packed weights, on plain or paired tiles, whichever is faster."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from convolt.geometry import Window
from convolt.kernels.conv.direct import direct, direct_panels
from convolt.kernels.conv.paired import paired
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.products.packing import pack_panels
from convolt.kernels.products.pairing import pack_paired, paired_panels
from convolt.kernels.products.tile import Panels
from convolt.plan.builder import PAIRING, PlanBuilder
from convolt.plan.costs import pairing_pays
from convolt.runtime import Call, Tensor


def product_call(
    b: PlanBuilder,
    key: Hashable,
    parts: Sequence[Tensor],
    sources: Sequence[Tensor],
    out: Mapped,
    window: Window | None = None,
    pads: Sequence[int] = (),
    gate: Tensor | None = None,
) -> tuple[Call, bool]:
    """Return the call, and whether it is paired. Tensors are as `direct` takes them.

    The weights come in parts of [groups, *depth axes, channels], and are packed once for each key.
    Gate has a factor for each element of the depth.
    """
    groups, *grid, channels = out.shape
    depth = sum([source.shape[-1] for source in sources]) * (window.taps if window else 1)
    if (
        groups == 1
        and parts[0].is_constant
        and b.may_use(PAIRING)
        and pairing_pays(b.setup, grid, depth, channels, window, len(sources))
    ):
        panels = paired_panels(b.setup, channels)
        weights = b.cached(("paired", key), lambda: pack_paired(b.setup, parts, panels))
        if weights is not None:
            return paired(b.setup, sources, weights, panels, out, window, pads, gate), True
    panels = direct_panels(b.setup, depth, channels, math.gcd(*[part.shape[-2] for part in parts]))
    packed = b.packed(("direct", key), parts[0], lambda: pack_panels(b.setup, panels, parts))
    if gate is not None:
        packed = _gated(b, packed, panels, gate)
    return direct(b.setup, sources, packed, panels, out, window, pads), False


def _gated(b: PlanBuilder, packed: Tensor, panels: Panels, gate: Tensor) -> Tensor:
    """Return packed weights, each multiplied by the factor of its input channel."""
    steps, scaled = gate.size // panels.fold, Tensor.empty(packed.shape, packed.dtype)
    shape = (packed.shape[1], steps, panels.pitch, panels.fold)
    factors = gate.split_axis(0, steps).with_axis(1)
    b.map(
        [b.reshape(packed, shape)],
        Formula().then("Mul", factors).over(b.reshape(scaled, shape)),
        "pack",
    )
    return scaled

"""Multiply by packed weights, with the fastest product that they are fit for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt.geometry import Window
from convolt.kernels.conv.direct import direct
from convolt.kernels.epilogue.mapped import Mapped
from convolt.kernels.products import Packed, Problem, Product, ranked
from convolt.kernels.products.packing import pack_panels
from convolt.plan.builder import PlanBuilder
from convolt.plan.quantized import corrected, filter_totals, padding
from convolt.runtime import Call, Setup, Tensor


def product_call(
    b: PlanBuilder,
    parts: Sequence[Tensor],
    sources: Sequence[Tensor],
    out: Mapped,
    window: Window | None = None,
    pads: Sequence[int] = (),
    gate: Tensor | None = None,
    zero: Tensor | None = None,
) -> tuple[Call, Product]:
    """Tensors are as `direct` takes them. Gate has a factor for each element of the depth.

    The weights come in parts of [groups, *depth axes, channels]. Bytes have a zero point.
    """
    groups, *grid, channels = out.shape
    problem = Problem(
        depth=sum([source.shape[-1] for source in sources]) * (window.taps if window else 1),
        channels=channels,
        pixels=math.prod(grid),
        is_fixed=groups == 1 and parts[0].is_constant,
        unit=math.gcd(*[part.shape[-2] for part in parts]),
        is_gathered=window is not None or len(sources) > 1,
        inside=_share_inside(window, grid[1:]) if window and any(pads) else 1,
        integers=zero and parts[0].dtype,
        uses=0 if parts[0].is_constant or gate or zero else b.sharers * math.prod(grid),
    )
    for _, kind in ranked(b.setup, problem, b.disabled):
        product = kind.fitted(b.setup, problem)
        if (weights := b.derived(pack_matrices, product, *parts)) is not None:
            weights = weights if gate is None else product.gated(b.setup, weights, gate)
            pixel = None
            if zero and product.dot:
                totals = b.packed(filter_totals, (0, -1), *parts)
                out = corrected(b, out, (0, -1), totals, zero, product.dot.offset(b.setup.target))
                pixel = window and padding(b, zero, problem.depth)
            return direct(b.setup, product, sources, weights, out, window, pads, pixel), product
    raise AssertionError("the plain products take any weights")


def pack_matrices(setup: Setup, product: Product, *parts: Tensor) -> Packed:
    staged = pack_panels(setup, product.staging(parts[0].shape[-1]), parts)
    return product.pack(setup, staged.with_axis(2))


def _share_inside(window: Window, sizes: Sequence[int]) -> float:
    """Estimate the share of taps that are not in the padding, which a wide dilation makes many."""
    return math.prod(
        max(1 / taps, 1 - (taps - 1) * dilation / (3 * stride * max(1, size)))
        for taps, stride, dilation, size in zip(*window, sizes, strict=True)
    )

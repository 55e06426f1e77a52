"""The ways to multiply a tile of pixels by a panel of weights. A new one is a file and a row."""

from __future__ import annotations

import math

from convolt.kernels.products.bytes import Bytes
from convolt.kernels.products.fma import Fma
from convolt.kernels.products.paired import Paired
from convolt.kernels.products.paired_given import PairedGiven
from convolt.kernels.products.product import Packed, Problem, Product, Segment, Strip
from convolt.kernels.products.scaled import PairedScaled, Scaled
from convolt.kernels.products.shorts import PairedShorts, Shorts
from convolt.runtime import Setup
from convolt.symbols import cached

__all__ = [
    "PRODUCTS",
    "ROUNDING",
    "Fma",
    "Packed",
    "Problem",
    "Product",
    "Segment",
    "Strip",
    "ranked",
]

PRODUCTS: tuple[type[Product], ...] = (
    Fma,
    Paired,
    PairedGiven,
    Bytes,
    Shorts,
    PairedShorts,
    Scaled,
    PairedScaled,
)
ROUNDING = Scaled.form
"""The fast form that only `precision="fast"` allows."""


@cached(4096)
def ranked(
    setup: Setup, problem: Problem, disabled: frozenset[str]
) -> list[tuple[float, type[Product]]]:
    """Return those that suit a problem, fastest first, each with its cycles per pixel."""
    options = [
        (kind.estimate(setup, problem), kind) for kind in PRODUCTS if kind.form not in disabled
    ]
    return sorted((option for option in options if option[0] < math.inf), key=lambda x: x[0])

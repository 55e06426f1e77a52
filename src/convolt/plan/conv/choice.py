"""The one table from which a convolution's algorithm is chosen."""

from __future__ import annotations

from collections.abc import Callable

from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import dense, divided, thin
from convolt.plan.conv.layer import Layer, Remaining
from convolt.runtime import Tensor

CANDIDATES: tuple[Callable[[PlanBuilder, Layer], Remaining], ...] = (
    divided.without_idle_taps,
    divided.by_groups,
    divided.by_subgrids,
    divided.by_stacked_subgrids,
    divided.by_taps,
    thin.by_planes,
    thin.by_sliding,
    thin.by_phases,
    thin.by_patches,
    thin.by_stem,
    divided.in_words,
    divided.as_image,
    dense.by_winograd,
    divided.by_chunks,
    thin.by_wide_stem,
    thin.by_rows,
    dense.directly,
)
"""The first that does not decline takes a layer. Each judges by layer, shape and target alone."""


def convolve(b: PlanBuilder, layer: Layer) -> Tensor:
    answers = (candidate(b, layer) for candidate in CANDIDATES)
    for part in next(answer for answer in answers if answer is not None):
        convolve(b, part)
    return layer.out.tensor

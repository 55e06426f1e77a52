"""Fold BatchNormalization into the convolution before it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.filters import is_convolution, rescaled
from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, is_op
from convolt.graph.rules import Declined, Verdict


def fold_batch_norm(node: ir.Node, facts: Facts) -> Verdict:
    """Scale the filters and bias of a Conv or ConvTranspose."""
    x = node.inputs[0] if is_op(node, "BatchNormalization") else None
    if x is None or not is_convolution(x):
        return None
    fixed = fixed_normalization(node)
    return fixed if isinstance(fixed, Declined) else rescaled(x, *fixed)


def fixed_normalization(
    node: ir.Node,
) -> tuple[NDArray[np.float64], NDArray[np.float64]] | Declined:
    """Return the `scale_and_shift` of a BatchNormalization node, if they are constant."""
    options = attributes(node)
    if options.get("training_mode") or len(node.outputs) > 1:
        return Declined("it uses the batch's own statistics")
    statistics = [array for array in map(constant, node.inputs[1:]) if array is not None]
    if len(statistics) < 4:
        return Declined("the statistics are not constant")
    if any(array.shape != (statistics[0].size,) for array in statistics):
        return Declined("the statistics are not one per channel")
    return scale_and_shift(*statistics, epsilon=options.get("epsilon", 1e-5))


def scale_and_shift(
    gain: NDArray[Any],
    offset: NDArray[Any],
    mean: NDArray[Any],
    variance: NDArray[Any],
    *,
    epsilon: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the a and b for which the normalisation is a * x + b."""
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance.astype(np.float64) + epsilon)
        return scale, offset - mean * scale

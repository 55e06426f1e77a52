"""Transform filters for Winograd's algorithm, and pack them."""

from __future__ import annotations

import functools
import math

import numpy as np

from convolt.codegen import (
    DType,
    Target,
)
from convolt.kernels.direct import direct
from convolt.kernels.mapped import Formula
from convolt.kernels.packing import Packing, pack_panels
from convolt.kernels.pairing import (
    PairedWeights,
    pair_matrices,
)
from convolt.kernels.tile import Panels
from convolt.kernels.winograd_form import Form
from convolt.runtime import Tensor


def winograd_panels(target: Target, inputs: int, channels: int) -> Panels:
    """Return narrow panels for deep layers: taller tiles read their many weights less often."""
    return Panels.derive(target, channels, 2 if channels >= 128 else None).folded(
        target, channels, inputs
    )


def pack_winograd(target: Target, filters: Tensor, form: Form, panels: Panels) -> Packing:
    """Transform [groups, outputs, inputs, *kernel] into [groups * panels, planes, depth, pitch]."""
    axes = range(3, filters.rank)
    transformed = [axis for axis, size in zip(axes[-2:], form.sizes, strict=True) if size > 1]
    summed = [axis for axis in axes if axis not in transformed]
    taps, calls = pack_panels(target, panels, [filters.permute([0, *transformed, *summed, 2, 1])])
    matrix = _filter_transform(form, target.dtype)
    count, (planes, area) = math.prod(taps.shape[:2]), matrix.shape
    length = taps.strides[1] // area
    packed = Tensor.empty((count, planes, length // panels.pitch, panels.pitch), target.dtype)
    # Transforming both axes of every filter is one matrix product per panel.
    columns = Panels.derive(target, length)
    by_tap = columns.view(taps.view((count, area, length), (area * length, length, 1)))
    result = Formula().over(packed.view((count, planes, length), (planes * length, length, 1)))
    matrices = matrix.broadcast_to((count, planes, area))
    return Packing(
        packed, [*calls, direct(target, [matrices], by_tap, columns, result, is_packed=False)]
    )


def pair_winograd(
    target: Target, filters: Tensor, form: Form, panels: Panels
) -> PairedWeights | None:
    """Transform constant filters, and pack them as `pair_matrices` does."""
    one_panel = Panels(filters.shape[1], 1, 1, is_ragged=False)
    return pair_matrices(
        pack_winograd(target, filters, form, one_panel).now().contents()[0], panels
    )


@functools.cache
def _filter_transform(form: Form, dtype: DType) -> Tensor:
    down, across = form.matrices
    return Tensor.wrap(np.kron(down.filters, across.filters).astype(dtype))

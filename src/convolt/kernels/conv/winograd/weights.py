"""Transform filters for Winograd's algorithm, and pack them."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from convolt.codegen import (
    DType,
)
from convolt.kernels.conv.direct import direct
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.products.packing import Packing, pack_panels
from convolt.kernels.products.pairing import (
    PairedWeights,
)
from convolt.kernels.products.survey import survey
from convolt.kernels.products.tile import Panels
from convolt.runtime import Setup, Tensor


class WinogradWeights(NamedTuple):
    form: Form
    panels: Panels
    packed: Tensor | PairedWeights
    filters: Tensor
    """[groups, outputs, inputs, *kernel], for the tiles that are computed directly."""
    ignored: Tensor
    """Their survey."""


def winograd_panels(setup: Setup, inputs: int, channels: int) -> Panels:
    """Return narrow panels for deep layers: taller tiles read their many weights less often."""
    return Panels.derive(setup, channels, 2 if channels >= 128 else None).folded(
        setup, channels, inputs
    )


def pack_taps(setup: Setup, filters: Tensor, form: Form, panels: Panels) -> Packing:
    """Pack [groups, outputs, inputs, *kernel], with the taps that are transformed outermost."""
    return pack_panels(setup, panels, [filters.permute([0, *_tap_order(form), 2, 1])])


def survey_taps(setup: Setup, taps: Tensor, form: Form, panels: Panels) -> Packing:
    """Survey what `pack_taps` gives, without the rim."""
    count, width = math.prod(taps.shape[:2]), panels.pitch * panels.fold
    sizes = [form.kernel[axis - 3] for axis in _tap_order(form)]
    view = taps.reshaped((count, 1, *sizes, taps.strides[1] // (math.prod(sizes) * width), width))
    assert view is not None
    for position, axis in enumerate(_tap_order(form), 2):
        whole = form.whole_taps[axis - 3 - len(form.kernel)]
        view = view.slice(position, whole.start, len(whole))
    return survey(setup, view, panels.fold)


def _tap_order(form: Form) -> list[int]:
    axes = range(3, 3 + len(form.kernel))
    transformed = [axis for axis, size in zip(axes[-2:], form.sizes, strict=True) if size > 1]
    return transformed + [axis for axis in axes if axis not in transformed]


def transform_taps(setup: Setup, taps: Tensor, form: Form, panels: Panels) -> Packing:
    """Turn what `pack_taps` gives into [groups * panels, planes, depth, pitch]."""
    matrix = _filter_transform(form, setup.dtype)
    count, (planes, area) = math.prod(taps.shape[:2]), matrix.shape
    length = taps.strides[1] // area
    packed = Tensor.empty((count, planes, length // panels.pitch, panels.pitch), setup.dtype)
    # Transforming both axes of every filter is one matrix product per panel.
    columns = Panels.derive(setup, length)
    by_tap = columns.view(taps.view((count, area, length), (area * length, length, 1)))
    result = Formula().over(packed.view((count, planes, length), (planes * length, length, 1)))
    matrices = matrix.broadcast_to((count, planes, area))
    return Packing(packed, [direct(setup, [matrices], by_tap, columns, result, is_packed=False)])


@functools.cache
def _filter_transform(form: Form, dtype: DType) -> Tensor:
    down, across = form.matrices
    return Tensor.wrap(np.kron(down.filters, across.filters).astype(dtype))

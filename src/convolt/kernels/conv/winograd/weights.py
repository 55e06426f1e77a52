"""Transform filters for Winograd's algorithm, and pack them."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import DType
from convolt.kernels.conv.direct import matrix_product
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.conv.winograd.whole import fits_sums
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.products import Packed, Product
from convolt.kernels.products.packing import UnfitWeightsError, pack_panels
from convolt.kernels.products.survey import most_ignored, survey
from convolt.kernels.products.tile import Panels
from convolt.runtime import Setup, Tensor, filled_by


class WinogradWeights(NamedTuple):
    ignored: Tensor | None
    """The survey of the filters, unless they are integers."""
    packed: Packed
    filters: Tensor
    """[groups, outputs, inputs, *kernel], for the tiles that are computed directly."""


def pack_winograd(setup: Setup, filters: Tensor, form: Form, product: Product) -> WinogradWeights:
    """Constant filters are judged as they are packed. Others are judged by the kernel."""
    panels = product.staging(filters.shape[1])
    taps = pack_panels(setup, panels, [filters.permute([0, *_tap_order(form), 2, 1])])
    if form.is_whole:
        planes = _proven(filters, form, _transformed(setup, taps, form))
        return WinogradWeights(None, product.pack(setup, planes), filters)
    ignored = counts = _survey(setup, taps, form, panels)

    def judged() -> NDArray[np.float32]:
        if counts.contents().max() > most_ignored(filters.shape[2]):
            raise UnfitWeightsError
        return counts.contents()

    if filters.is_constant:
        ignored = Tensor.deferred(counts.shape, counts.dtype, judged)
    return WinogradWeights(ignored, product.pack(setup, _transformed(setup, taps, form)), filters)


def _proven(filters: Tensor, form: Form, planes: Tensor) -> Tensor:
    """Return the planes, which float32 holds exactly, once no sum is known to overflow."""

    def make() -> NDArray[np.float32]:
        if not fits_sums(form, filters.contents()):
            raise UnfitWeightsError
        return planes.contents()

    return Tensor.deferred(planes.shape, planes.dtype, make)


def _survey(setup: Setup, taps: Tensor, form: Form, panels: Panels) -> Tensor:
    """Survey the packed taps, without the rim."""
    count, width = math.prod(taps.shape[:2]), panels.pitch * panels.fold
    sizes = [form.kernel[axis - 3] for axis in _tap_order(form)]
    view = taps.reshaped((count, 1, *sizes, taps.strides[1] // (math.prod(sizes) * width), width))
    assert view is not None
    for position, axis in enumerate(_tap_order(form), 2):
        whole = form.whole_taps[axis - 3 - len(form.kernel)]
        view = view.slice(position, whole.start, len(whole))
    return survey(setup, view, panels.fold)


def _tap_order(form: Form) -> list[int]:
    """Return the kernel's axes in the filters, those that are transformed first."""
    axes = range(3, 3 + len(form.kernel))
    transformed = [axis for axis, size in zip(axes[-2:], form.sizes, strict=True) if size > 1]
    return transformed + [axis for axis in axes if axis not in transformed]


def _transformed(setup: Setup, taps: Tensor, form: Form) -> Tensor:
    """Return [groups, panels, planes, depth, pitch], by one matrix product for each panel."""
    matrix = _filter_transform(form, setup.dtype)
    (groups, panels, rows, pitch), (planes, area) = taps.shape, matrix.shape
    count, length = groups * panels, rows // area * pitch
    packed = Tensor.empty((groups, panels, planes, rows // area, pitch), setup.dtype)
    by_tap = taps.view((count, area, length), (area * length, length, 1))
    out = Formula().over(packed.view((count, planes, length), (planes * length, length, 1)))
    matrices = matrix.broadcast_to((count, planes, area))
    return filled_by(packed, matrix_product(setup, matrices, by_tap, out))


@functools.cache
def _filter_transform(form: Form, dtype: DType) -> Tensor:
    down, across = form.matrices
    return Tensor.wrap(np.kron(down.filters, across.filters).astype(dtype))

"""Transform filters for Winograd's algorithm, and pack them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import Array, ceil_div
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.conv.winograd.transforms import dot
from convolt.kernels.conv.winograd.whole import fits_sums
from convolt.kernels.products import Packed, Product
from convolt.kernels.products.packing import UnfitWeightsError, pack_panels
from convolt.kernels.products.survey import most_ignored, survey
from convolt.kernels.products.tile import Panels
from convolt.runtime import Kernel, KernelBuilder, Setup, Tensor, Work, filled_by

_SPAN = 2048  # the elements of each tap that a task transforms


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
    if form.is_late:
        planes = pack_panels(setup, panels, [filters.move_axis(1, -1)]).with_axis(2)
    else:
        planes = _transformed(setup, taps, form)
    return WinogradWeights(ignored, product.pack(setup, planes), filters)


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
    """Return [groups, panels, planes, depth, pitch]."""
    (groups, panels, rows, pitch), area = taps.shape, math.prod(form.taps)
    count, length = groups * panels, rows // area * pitch
    packed = Tensor.empty((groups, panels, form.planes, rows // area, pitch), setup.dtype)
    call = _transform_filters.call(
        setup,
        Work(count * ceil_div(length, _SPAN), 2 * packed.size / setup.lanes()),
        tuple(tuple(map(tuple, axis.filters.tolist())) for axis in form.matrices),
        taps=taps.view((count, area, length), (area * length, length, 1)),
        out=packed.view((count, form.planes, length), (form.planes * length, length, 1)),
    )
    return filled_by(packed, call)


@Kernel
def _transform_filters(
    k: KernelBuilder, matrices: Sequence[Sequence[Sequence[float]]], /, *, taps: Array, out: Array
) -> None:
    """One row of planes at a time: more streams of stores would evict each other."""
    (down, across), (count, _, length) = matrices, out.shape
    height, width = len(down[0]), len(across[0])
    for panel, span in k.tasks(count, ceil_div(length, _SPAN)):
        for i, factors in enumerate(down):
            for step, mask in k.vectors((length - span * _SPAN).at_most(_SPAN)):
                offset = span * _SPAN + step
                loaded = [(taps.at(panel, t) + offset).load(mask) for t in range(height * width)]
                row = [dot(factors, loaded[j::width]) for j in range(width)]
                for j, others in enumerate(across):
                    place = out.at(panel, i * len(across) + j) + offset
                    (place + 8 * k.lanes).prefetch(to_write=True)
                    place.store(dot(others, row), mask)

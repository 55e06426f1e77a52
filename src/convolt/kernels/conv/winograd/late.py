"""For a map of a few tiles, 3x3 filters are transformed in registers, just as they are needed.

Stored transformed, they would be four times the bytes, and each would be used only those few times.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from convolt.codegen import Index, Pointer, Variable
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.conv.winograd.transforms import dot
from convolt.kernels.products import Fma, Product
from convolt.kernels.products.tile import Panels
from convolt.runtime import KernelBuilder, Setup, Shape

FORM = Form((4, 4), (3, 3), is_late=True)
MOST_TILES = 4
"""Their sums for one row of planes take 24 registers."""
CYCLES = 115
"""For each input channel and vector of filters."""

_TAPS = 3
_RUN = 32  # input channels, whose filters stay in L1 for all rows of planes


def suits(setup: Setup, kernel: Shape, strides: Shape, grid: Shape) -> bool:
    """Grid is the result's [batch, *spatial]. It was only measured to pay with AVX-512."""
    is_plain = (kernel, strides) == (FORM.kernel, FORM.strides)
    return is_plain and setup.target.vector_bytes == 64 and FORM.tiles(grid) <= MOST_TILES


def product(setup: Setup, filters: int) -> Product:
    """Return the one whose strips and panels `multiply_late` reads."""
    return Fma(Panels(setup.lanes(), 1, 1, is_ragged=filters % setup.lanes() != 0))


def multiply_late(
    k: KernelBuilder,
    form: Form,
    filters: Pointer,
    depth: int,
    inputs: Callable[[int, int], Pointer],
    products: Callable[[Index], Pointer],
) -> None:
    """Multiply all planes by a panel of [depth, 3, 3, lanes]. Inputs are by plane and tile."""
    matrix, tiles = form.matrices[0].filters, range(MOST_TILES)
    side, area = len(matrix), _TAPS * _TAPS * k.lanes
    # Each row is made to begin with 1, which spares a multiplication. The sums are scaled instead.
    gains = np.array([row[np.flatnonzero(row)[0]] for row in matrix])
    monic = matrix / gains[:, None]
    for plane in k.range(form.planes):
        for tile in tiles:
            (products(plane) + tile * k.lanes).store(k.constant(0))
    for first in k.range(0, depth, _RUN):
        for i, down in enumerate(monic):
            sums = [[Variable(k.constant(0)) for _ in tiles] for _ in monic]
            for channel in k.range(first, (first + _RUN).at_most(depth)):
                own = filters + channel * area
                for line in range(i, _TAPS * _TAPS, side):
                    (own + (2 * _RUN * area + line * k.lanes)).prefetch(2)
                taps = [(own + tap * k.lanes).load() for tap in range(_TAPS * _TAPS)]
                row = [dot(down, taps[j::_TAPS]) for j in range(_TAPS)]
                for j, across in enumerate(monic):
                    weight = dot(across, row)
                    for tile, total in enumerate(sums[j]):
                        x = (inputs(i * side + j, tile) + channel).broadcast()
                        total.set(x.fma(weight, total.get()))
            for j, totals in enumerate(sums):
                for tile, total in enumerate(totals):
                    place = products(i * side + j) + tile * k.lanes
                    place.store(total.get().fma(float(gains[i] * gains[j]), place.load()))

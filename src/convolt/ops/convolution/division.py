"""Divide a layer into pieces that fit a core's cache. Only shapes and the target decide."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from convolt.codegen import ceil_div
from convolt.geometry import Window
from convolt.plan.bands import Band
from convolt.runtime import Setup, Shape, Tensor

_ENOUGH_PIECES = 8
_PANEL_VECTORS = 4
_TILE_ROWS = 4  # Winograd's
_SMALLEST_PIECE = 2**16  # bytes
_IMAGE_PER_WEIGHT = 4  # of a piece, which reads all its weights again


class Piece(NamedTuple):
    """Some groups of a band of the result."""

    groups: range
    band: Band

    def channels(self, per_group: int) -> tuple[int, int, int]:
        """Return the arguments that slice an image's channels."""
        return 1, self.groups.start * per_group, len(self.groups) * per_group

    def of(self, image: Tensor, per_group: int) -> Tensor:
        return self.band.of(image.slice(*self.channels(per_group)))

    def filters(self, filters: Tensor) -> Tensor:
        return filters.slice(0, self.groups.start, len(self.groups))


def pieces(
    setup: Setup, filter_shape: Shape, window: Window, x: Tensor, out: Tensor
) -> list[Piece]:
    """Groups are divided first, since those pieces share neither pixels nor weights."""
    (groups, outputs, *_), (batch, _, rows, *_) = filter_shape, out.shape
    if not (x.size and out.size):
        return [Piece(range(groups), Band(range(batch), range(rows)))]
    per_group = setup.itemsize * (x.size + out.size) // groups
    tile = _TILE_ROWS * window.dilations[0] if window.taps > 1 else 1
    width = 2 * setup.lanes()
    unit = min(groups, 1 if outputs >= width else width // math.gcd(width, outputs))
    budget = max(
        min(setup.target.l2_bytes // 2, groups * per_group // _ENOUGH_PIECES),
        _SMALLEST_PIECE * (1 if groups > 1 else 4),
        _IMAGE_PER_WEIGHT * setup.itemsize * unit * math.prod(filter_shape[1:]),
    )
    count = _even(ceil_div(groups * per_group, budget))
    runs = spans(groups, count, unit)
    if len(runs) >= _ENOUGH_PIECES:  # then only the cache asks for more
        budget = max(budget, setup.target.l2_bytes * 3 // 4)
    count = _even(ceil_div(unit * per_group, budget))
    per_image = 1 if count <= batch else ceil_div(count, batch)
    per_image += per_image * batch % 2 if count > batch else 0
    if window.dilations[0] > 1:  # each sub-grid keeps a few tiles
        per_image = min(per_image, max(1, rows // (4 * tile) * 2))
    own = itertools.product(spans(batch, count), spans(rows, per_image, tile))
    return [Piece(run, Band(*band)) for run, band in itertools.product(runs, own)]


def panel_spans(setup: Setup, outputs: int) -> list[range]:
    """Divide filters into an even number of runs, none wider than a register tile."""
    return spans(outputs, 2 * ceil_div(outputs, 2 * _PANEL_VECTORS * setup.lanes()), setup.lanes())


def spans(size: int, count: int, unit: int = 1) -> list[range]:
    """Divide a range into at most count runs of whole units, as equal as can be."""
    units = ceil_div(size, unit)
    count = min(count, units)
    edges = [min(size, ceil_div(units * n, count) * unit) for n in range(count + 1)]
    return [range(*pair) for pair in itertools.pairwise(edges)]


def _even(count: int) -> int:
    """Round up so that threads get equal shares."""
    return 1 << (count - 1).bit_length() if count < 2 * _ENOUGH_PIECES else count + count % 2

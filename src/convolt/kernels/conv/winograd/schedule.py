"""How Winograd's tiles are grouped into strips, blocks and tasks, and laid out in scratch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from convolt.codegen import (
    ceil_div,
)
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.conv.winograd.late import MOST_TILES
from convolt.kernels.products import Product
from convolt.runtime import Setup

_FEWEST_TILES_TO_SHARE = 20
_PANELS_IN_TURN = 8


@dataclass(frozen=True)
class WinogradSchedule:
    form: Form
    depth: int
    rows: int
    strips: int
    """The most register tiles in a block."""
    product: Product

    @staticmethod
    def derive(
        setup: Setup, form: Form, depth: int, product: Product, channels: int, tiles: int
    ) -> WinogradSchedule:
        if form.is_late:
            return WinogradSchedule(form, depth, MOST_TILES, 1, product)
        # Weights beyond L2 are read again for each block, so those blocks are large.
        weights = form.planes * depth * channels // product.depth_per_row
        is_small = setup.itemsize * weights <= setup.target.l2_bytes // 2
        share = ceil_div(tiles, _sharers(setup, tiles))
        rows = product.rows(setup, max(4, share), is_plane=True)
        return WinogradSchedule(form, depth, rows, ceil_div(12 if is_small else 28, rows), product)

    @property
    def strip_pitch(self) -> int:
        return self.product.strip_size(self.depth, self.rows)

    @property
    def spread_plane(self) -> int:
        return self._odd_vectors(self.strips * self.strip_pitch)

    @property
    def product_plane(self) -> int:
        return self._odd_vectors(self.rows * self.strips * self.product.panels.width)

    @property
    def products_start(self) -> int:
        """The spread inputs come before them, and then a word for each tile and one more."""
        words = (
            ceil_div(1 + self.rows * self.strips, self.product.panels.lanes)
            * self.product.panels.lanes
        )
        return self.form.planes * self.spread_plane + words

    def _odd_vectors(self, elements: int) -> int:
        """Round up so that planes do not share cache sets."""
        return (elements // self.product.panels.lanes | 1) * self.product.panels.lanes


class Division(NamedTuple):
    """A call's tasks: each is one turn of one group of channels, on one block of tiles."""

    strips: int
    blocks: int
    turns: int
    """How many tasks share a block's panels."""

    @staticmethod
    def derive(setup: Setup, schedule: WinogradSchedule, tiles: int, panels: int) -> Division:
        strips, sharers = ceil_div(tiles, schedule.rows), _sharers(setup, tiles)
        blocks = min(strips, ceil_div(strips, schedule.strips * sharers) * sharers)
        if (
            setup.itemsize * schedule.form.planes * schedule.spread_plane
            <= setup.target.l2_bytes // 2
        ):
            return Division(strips, blocks, panels)
        # Each task reads the spread inputs from far away, so it takes several panels.
        helpers = ceil_div(setup.threads, blocks)
        turns = helpers * ceil_div(panels, _PANELS_IN_TURN * helpers)
        return Division(strips, blocks, min(panels, turns))


def _sharers(setup: Setup, tiles: int) -> int:
    """Return how many threads divide the tiles. With few tiles they divide the weights instead."""
    return min(setup.threads, max(1, tiles // _FEWEST_TILES_TO_SHARE))

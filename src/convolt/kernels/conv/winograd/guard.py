"""Find the tiles in which Winograd's rounding would not stay local, and compute them directly.

A tile's rounding error follows its loudest pixels. A few pixels are chosen as witnesses, so that
each output reads one. A tile is uneven if a witness has too few channels that matter, beside the
tile as a whole: see `survey`. On photos that is rare, and mostly at the edge of a region of zeros.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from convolt.codegen import (
    Array,
    Bool,
    Int,
    Pointer,
    Variable,
    Vec,
    run_sums,
    some,
    unravel,
)
from convolt.kernels.conv.pixels import Pixels
from convolt.kernels.conv.winograd.form import Form
from convolt.kernels.epilogue.mapped import Formula, MappedArray
from convolt.kernels.filler import filler
from convolt.kernels.products.survey import margin, most_ignored
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN, Panels, Tile
from convolt.kernels.sums import guard_sums
from convolt.runtime import Composite, KernelBuilder, Setup, Status, Tensor

_QUIETEST = 2.0**-9  # the least share of a tile's mean square with which a dense witness passes
_MOST_ROWS = 10


def guard_argument(setup: Setup, form: Form, filters: Tensor, ignored: Tensor) -> Composite:
    """Return what becomes a `Guard`, for [groups, outputs, inputs, *kernel] and their survey."""
    channels = filters.shape[2]
    while filters.rank < 6:
        filters = filters.with_axis(3)
    level = _QUIETEST / (form.planes * form.summed_taps * margin(channels))
    numbers = (filler(setup.dtype, x) for x in (level, margin(channels), most_ignored(channels)))
    by_tap = Formula().over(filters.permute([0, 3, 4, 5, 2, 1])).argument()
    return Composite(
        Guard,
        (form, math.prod(filters.shape[2:]) > LONGEST_PLAIN_RUN),
        (by_tap, ignored.view([ignored.size], [1]), *numbers),
    )


class Guard(NamedTuple):
    """Points are a tile's first output, as [batch, depth, height, width]."""

    form: Form
    is_long: bool
    filters: MappedArray
    """[groups, depth, height, width, inputs, outputs], as the model has them."""
    ignored: Array
    level: Array
    """What turns a tile's sum of squares into the square from which a channel matters fully."""
    margin: Array
    most_ignored: Array

    def needed_channels(self, k: KernelBuilder) -> Vec:
        """Return how many must matter in a witness. Report weights that the survey rules out."""
        most = Variable(k.constant(0))
        for offset, mask in k.vectors(self.ignored.shape[0]):
            most.set(most.get().at_least((self.ignored.pointer + offset).load(mask)))
        k.report(Status.UNFIT_WEIGHTS, (most.get() > self.most_ignored.pointer.broadcast()).any())
        return most.get().across_lanes(Vec.at_least) + self.margin.pointer.broadcast()

    def is_uneven(
        self,
        k: KernelBuilder,
        pixels: Pixels,
        group: Int,
        point: Sequence[Int],
        squares: Vec,
        needed: Vec,
        *,
        is_ragged: bool,
    ) -> Bool:
        """Judge a tile, given its sums of squares by lane. Report any that are not finite."""
        level = squares.across_lanes(operator.add) * self.level.pointer.broadcast()
        k.report(Status.OUT_OF_RANGE, (level * 0).is_nan().any())
        sizes = pixels.sources.row(0).shape[2:5]
        axes = zip(point[1:], pixels.axes, sizes, self.form.witnesses, strict=True)
        places = [
            [(at * stride - pad + offset).at_least(0).at_most(size - 1) for offset in offsets]
            for at, (_, stride, _, pad), size, offsets in axes
        ]
        totals = {place: Variable(k.constant(0)) for place in itertools.product(*places)}
        for source in k.rows(pixels.sources):
            witnesses = [source.at(group, point[0], *place) for place in totals]
            for channel, mask in k.vectors(source.shape[-1], ragged=is_ragged):
                for witness, total in zip(witnesses, totals.values(), strict=True):
                    x = (witness + channel).load(mask)
                    total.set(total.get() + (x * x).at_most(level))
        sums = run_sums([total.get() for total in totals.values()], k.lanes)
        return some((total < level * needed).any() for total in sums)

    def redo(
        self,
        k: KernelBuilder,
        pixels: Pixels,
        group: Int,
        points: Iterable[Sequence[Int]],
        out: MappedArray,
        channel: Int,
        scratch: Pointer,
    ) -> None:
        """Compute a vector of a group's channels, in the tiles that points loops over.

        Only the transformed weights are kept packed, so the others are first gathered in scratch.
        """
        count, (_, _, height, width, _) = self.filters.shape[-1], out.shape
        mask, tile_size = k.lanes_below(count - channel), math.prod(self.form.sizes)
        column = self.filters.column(self.filters.at(group), channel, mask)
        row, first = Variable(scratch), Variable(k.integer(0))
        for source in k.rows(pixels.sources):
            for *tap, index in k.grid([*self.filters.shape[1:4], source.shape[-1]]):
                row.get().store(column.load(self.filters.at(group, *tap, first.get() + index)))
                row.set(row.get() + k.lanes)
            first.set(first.get() + source.shape[-1])

        def output(point: Sequence[Int], number: Int) -> list[Int]:
            (*plane, top, left), (down, across) = point, unravel(number, self.form.sizes)
            return [*plane, (top + down).at_most(height - 1), (left + across).at_most(width - 1)]

        rows = max(rows for rows in range(1, _MOST_ROWS + 1) if tile_size % rows == 0)
        sums = k.local(rows * k.lanes)
        for point in points:
            at = functools.partial(output, point)
            for start in k.range(0, tile_size, rows):
                tile = Tile(k, rows, Panels(k.lanes, 1, 1, is_ragged=False), [None])
                row.set(scratch)
                outputs = [at(start + number) for number in range(rows)]
                running = guard_sums(k, tile.totals, is_long=self.is_long)
                for inputs, depth, *_ in pixels.segments(k, group, outputs):
                    for index in k.range(depth):
                        tile.step([pointer + index for pointer in inputs], row.get())
                        row.set(row.get() + k.lanes)
                    running.count(depth)
                running.finish()
                tile.spill(sums, k.lanes)
                for number in k.range(rows):
                    place = out.at(*at(start + number))
                    result = out.column(place, group * count + channel, mask)
                    result.store(place, (sums + number * k.lanes).load())

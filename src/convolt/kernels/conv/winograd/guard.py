"""Find the tiles in which Winograd's rounding would not stay local, and compute them directly.

A tile's rounding error follows its loudest pixels. A few pixels are chosen as witnesses, so that
each output reads one. A tile is uneven if a witness has too few channels that matter, beside the
tile as a whole (see `survey`), and some output reads no better pixel. On photos that is rare, and
mostly at the edge of a region of zeros.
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
    Index,
    Int,
    Pointer,
    Variable,
    Vec,
    product_of,
    run_sums,
    some,
    transposed,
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
    by_input = Formula().over(filters.move_axis(1, -1)).argument()
    is_dense = filters.is_dense(range(2, 6))
    return Composite(
        Guard,
        (form, math.prod(filters.shape[2:]) > LONGEST_PLAIN_RUN, is_dense),
        (by_input, ignored.view([ignored.size], [1]), *numbers),
    )


class Guard(NamedTuple):
    """Points are a tile's first output, as [batch, depth, height, width]."""

    form: Form
    is_long: bool
    is_dense: bool
    """Whether each filter is one run of memory."""
    filters: MappedArray
    """[groups, inputs, depth, height, width, outputs], as the model has them."""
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
        extent: Sequence[Int],
        squares: Vec,
        needed: Vec,
        *,
        is_ragged: bool,
    ) -> Bool:
        """Judge a tile of a result of some height and width, given its sums of squares by lane.

        Report any that are not finite.
        """
        level = squares.across_lanes(operator.add) * self.level.pointer.broadcast()
        k.report(Status.OUT_OF_RANGE, (level * 0).is_nan().any())
        sizes = pixels.sources.row(0).shape[2:5]
        corner = [at * s - pad for at, (_, s, _, pad) in zip(point[1:], pixels.axes, strict=True)]

        def are_quiet(offsets: Sequence[Sequence[Index]]) -> Bool:
            """Return whether too few channels matter in any of some pixels of the tile."""
            places = [
                [(first + offset).at_least(0).at_most(size - 1) for offset in along]
                for first, size, along in zip(corner, sizes, offsets, strict=True)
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

        # The few shared witnesses mostly settle it. If not, any pixel of a window may serve.
        form, lacking = self.form, Variable(k.integer(0))
        with k.when(are_quiet(form.witnesses)):
            inside = zip(extent, point[2:], form.sizes, strict=True)
            for output in k.grid([1, *((size - at).at_most(n) for size, at, n in inside)]):
                is_lacking = Variable(lacking.get().equals(0))
                for tap in k.grid([len(taps) for taps in form.whole_taps]):
                    axes = zip(output, (1, *form.strides), tap, form.whole_taps, strict=True)
                    offsets = [[at * stride + t + taps.start] for at, stride, t, taps in axes]
                    with k.when(is_lacking.get()):
                        is_lacking.set(are_quiet(offsets))
                lacking.set(is_lacking.get().select(k.integer(1), lacking.get()))
        return lacking.get() > 0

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
        taps = product_of(self.filters.shape[2:5])
        self._gather(k, group, channel, scratch)

        def output(point: Sequence[Int], number: Int) -> list[Int]:
            (*plane, top, left), (down, across) = point, unravel(number, self.form.sizes)
            return [*plane, (top + down).at_most(height - 1), (left + across).at_most(width - 1)]

        rows = max(rows for rows in range(1, _MOST_ROWS + 1) if tile_size % rows == 0)
        sums = k.local(rows * k.lanes)
        for point in points:
            at = functools.partial(output, point)
            for start in k.range(0, tile_size, rows):
                tile = Tile(k, rows, Panels(k.lanes, 1, 1, is_ragged=False), [None])
                first, tap = Variable(k.integer(0)), Variable(k.integer(0))
                outputs = [at(start + number) for number in range(rows)]
                running = guard_sums(k, tile.totals, is_long=self.is_long)
                for inputs, depth, *_ in pixels.segments(k, group, outputs):
                    weights = scratch + (first.get() * taps + tap.get()) * k.lanes
                    for index in k.range(depth):
                        tile.step([p + index for p in inputs], weights + index * (taps * k.lanes))
                    tap.set((tap.get() + 1) % taps)
                    first.set(tap.get().equals(0).select(first.get() + depth, first.get()))
                    running.count(depth)
                running.finish()
                tile.spill(sums, k.lanes)
                for number in k.range(rows):
                    place = out.at(*at(start + number))
                    result = out.column(place, group * count + channel, mask)
                    result.store(place, (sums + number * k.lanes).load())

    def _gather(self, k: KernelBuilder, group: Int, channel: Int, scratch: Pointer) -> None:
        """Write a vector of filters for each input and tap. It may write a square too far."""
        _, *sizes, count = self.filters.shape
        if not self.is_dense:
            mask, row = k.lanes_below(count - channel), Variable(scratch)
            column = self.filters.column(self.filters.at(group), channel, mask)
            for point in k.grid(sizes):
                row.get().store(column.load(self.filters.at(group, *point)))
                row.set(row.get() + k.lanes)
            return
        filters, depth = self.filters.arrays[0], product_of(sizes)
        lanes = [(channel + lane).at_most(count - 1) for lane in range(k.lanes)]
        starts = [filters.at(group) + lane * filters.strides[-1] for lane in lanes]
        for first in k.range(0, depth, k.lanes):
            mask = k.lanes_below(depth - first)
            square = transposed([(start + first).load(mask).cast(k.dtype) for start in starts])
            for number, vector in enumerate(square):
                (scratch + (first + number) * k.lanes).store(vector)

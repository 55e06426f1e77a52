"""Pool bilinear samples over the bins of boxes, a vector of channels at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from convolt.codegen import FLOAT32, FLOAT64, INT64, Array, Bool, DType, Int, Vec, ceil_div
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.kernels.sums import RUN
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Status, Tensor, Work

_SPARE_SAMPLES = 8  # beyond both ends of the image, against rounding


class RoiPooling(NamedTuple):
    takes_maximum: bool
    is_centred: bool
    """Whether pixels have their centres at halves, and a box may be smaller than one."""
    ratio: int
    """The samples of a bin along each axis, or 0 for as many as it has pixels."""

    @property
    def total_type(self) -> DType:
        return FLOAT32 if self.takes_maximum or 0 < self.ratio**2 <= RUN else FLOAT64


class _Bin(NamedTuple):
    """A bin along one axis. Each vector has the same number in all lanes."""

    edge: Vec
    step: Vec
    ratio: Vec
    size: Int


class _Sample(NamedTuple):
    """The two neighbours of a place along one axis, and their weights."""

    is_near: Bool
    taps: list[tuple[Int, Vec]]


def roi_align(
    setup: Setup,
    pooling: RoiPooling,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    scale: Tensor,
    out: Mapped,
) -> Call:
    """Pool [batch, height, width, channels] into [boxes, *bins, channels], channels adjacent.

    A box is its left, top, right and bottom, times the scale. One whose image does not exist is
    skipped: see `find_bad_box`.
    """
    count, height, width, channels = out.shape
    vectors = ceil_div(channels, setup.lanes())
    cycles = count * height * width * (pooling.ratio or 2) ** 2 * (30 + 3 * vectors)
    work = Work(count * height, cycles, vectors * setup.lanes() * pooling.total_type.itemsize)
    return _roi_align.call(
        setup, work, pooling, x=x, boxes=boxes, images=images, scale=scale, out=out.argument()
    )


def find_bad_box(
    setup: Setup, boxes: Tensor, images: Tensor, batch: int, found: tuple[Tensor, Tensor]
) -> Call:
    """Find the first image that is outside the batch, and whether any box is not finite."""
    work = Work(1, 10 * images.size)
    return _find_bad_box.call(setup, work, boxes=boxes, images=images, batch=batch, found=found)


@Kernel
def _find_bad_box(
    k: KernelBuilder, /, *, boxes: Array, images: Array, batch: Int, found: tuple[Array, Array]
) -> None:
    bad_image, bad_box = found
    for finding in found:
        finding.at(0).write(0)
    for step in k.range(images.shape[0]):
        number = images.shape[0] - 1 - step
        image = images.at(number).read()
        with k.when(~image.within(batch)):
            bad_image.at(0).write(1)
            bad_image.at(1).write(image)
        corners = boxes.at(number).collect([boxes.strides[1] * (i % 4) for i in range(k.lanes)])
        with k.when((corners - corners).is_nan().any()):
            bad_box.at(0).write(1)
    k.report(Status.BAD_INDEX, bad_image.at(0).read() + bad_box.at(0).read() > 0)


@Kernel
def _roi_align(
    k: KernelBuilder,
    pooling: RoiPooling,
    /,
    *,
    x: Array,
    boxes: Array,
    images: Array,
    scale: Array,
    out: MappedArray,
) -> None:
    count, height, width, channels = out.shape
    totals = k.scratch.viewed_as(pooling.total_type)

    def bin_of(box: Int, axis: int, number: Int) -> _Bin:
        start, stop = (
            boxes.at(box, corner - axis).broadcast() * scale.pointer.broadcast()
            - 0.5 * pooling.is_centred
            for corner in (1, 3)
        )
        side = stop - start if pooling.is_centred else (stop - start).at_least(1)
        step = side / k.to_float(out.shape[1 + axis])
        ratio = k.constant(pooling.ratio) if pooling.ratio else step.intrinsic("ceil")
        return _Bin(start + k.to_float(number) * step, step, ratio, x.shape[1 + axis])

    def add(image: Int, down: _Sample, across: _Sample) -> None:
        corners = [
            (x.at(image, row, column), row_weight * column_weight)
            for row, row_weight in down.taps
            for column, column_weight in across.taps
        ]
        for offset, mask in k.vectors(channels):
            total = (totals + offset).load()
            seen = [(pixel + offset).load(mask) * weight for pixel, weight in corners]
            if pooling.takes_maximum:
                # As in ONNX Runtime, it is over the weighted neighbours, not their sums.
                for term in seen:
                    total = total.maximum(term)
            else:
                total += ((seen[0] + seen[1]) + (seen[2] + seen[3])).cast(total.dtype)
            (totals + offset).store(total)

    for box, row in k.tasks(count, height):
        image, rows = images.at(box).read(), bin_of(box, 0, row)
        for column in k.range(image.within(x.shape[0]).select(width, k.integer(0))):
            columns = bin_of(box, 1, column)
            has_samples = (rows.ratio > 0) & (columns.ratio > 0)
            start = k.constant(float("-inf") if pooling.takes_maximum else 0, pooling.total_type)
            for offset in k.range(0, channels, k.lanes):
                (totals + offset).store(start)
            for down in _samples(k, pooling, rows):
                for across in _samples(k, pooling, columns):
                    for is_near in k.either(down.is_near & across.is_near):
                        if is_near:
                            add(image, down, across)
                        elif pooling.takes_maximum:
                            for offset in k.range(0, channels, k.lanes):
                                (totals + offset).store((totals + offset).load().at_least(0))
            share = 1 / (rows.ratio.cast(start.dtype) * columns.ratio.cast(start.dtype))
            place = out.at(box, row, column)
            for offset, mask in k.vectors(channels):
                total = (totals + offset).load()
                pooled = total if pooling.takes_maximum else (total * share).cast(k.dtype)
                out.column(place, offset, mask).store(place, has_samples.select(pooled, 0.0))


def _samples(k: KernelBuilder, pooling: RoiPooling, along: _Bin) -> Iterator[_Sample]:
    """Loop over a bin's samples, less most of those that are zero for lying outside the image."""
    edge, step, ratio, size = along
    length = k.to_float(size)
    first, count = k.constant(0), k.integer(pooling.ratio)
    if not pooling.ratio:
        # These lie half a pixel to a pixel apart, however large the box is.
        first = (((-1 - edge) / step * ratio).intrinsic("floor") - 2).at_most(ratio - 1).at_least(0)
        count = _whole(k, (ratio - first).at_most(length * 2 + _SPARE_SAMPLES)).at_least(1)
    for number in k.range(count):
        place = edge + (first + k.to_float(number) + 0.5) * step / ratio
        is_near = (place >= -1) & (place <= length)
        place = is_near.select(place.at_least(0).at_most(length - 1), 0.0)
        floor = place.intrinsic("floor")
        low = _whole(k, floor).at_most(size - 1)
        taps = [(low, 1 - (place - floor)), ((low + 1).at_most(size - 1), place - floor)]
        yield _Sample(is_near.any(), taps)


def _whole(k: KernelBuilder, number: Vec) -> Int:
    """Return the first lane as an integer, or 0 unless it is positive."""
    lanes = k.local(k.lanes, INT64)
    lanes.store((number > 0).select(number, 0.0).cast(INT64, is_in_range=True))
    return lanes.read()

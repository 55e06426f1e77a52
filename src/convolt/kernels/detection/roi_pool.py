"""The maximum over each bin of each box, whose edges are rounded to whole pixels."""

from __future__ import annotations

import math

from convolt.codegen import INT64, Array, Int, Variable, Vec, ceil_div
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_TYPICAL_BIN = 16  # pixels


def max_roi_pool(
    setup: Setup, x: Tensor, boxes: Tensor, images: Tensor, scale: Tensor, out: Tensor
) -> Call:
    """Both images are [batch, height, width, channels]. A box outside the batch is skipped."""
    *bins, channels = out.shape
    cycles = math.prod(bins) * (50 + 4 * _TYPICAL_BIN * ceil_div(channels, setup.lanes()))
    work = Work(bins[0] * bins[1], cycles)
    return _max_roi_pool.call(setup, work, x=x, boxes=boxes, images=images, scale=scale, out=out)


@Kernel
def _max_roi_pool(
    k: KernelBuilder, /, *, x: Array, boxes: Array, images: Array, scale: Array, out: Array
) -> None:
    count, height, width, channels = out.shape
    lanes = k.local(k.lanes, INT64)

    def pixel(edge: Vec, size: Int) -> Int:
        lanes.store((edge > 0).select(edge.at_most(k.to_float(size)), 0.0).cast(INT64))
        return lanes.read().at_most(size)

    def span(box: Int, axis: int, number: Int) -> tuple[Int, Int]:
        scaled = (boxes.at(box, at - axis).broadcast() * scale.pointer.broadcast() for at in (1, 3))
        first, last = (
            (v + v.like(0.5).intrinsic("copysign", v)).intrinsic("trunc") for v in scaled
        )
        step = (last - first + 1).at_least(1) / k.to_float(out.shape[1 + axis])
        start = (k.to_float(number) * step).intrinsic("floor") + first
        stop = (k.to_float(number + 1) * step).intrinsic("ceil") + first
        return pixel(start, x.shape[1 + axis]), pixel(stop, x.shape[1 + axis])

    for box, row in k.tasks(count, height):
        image, (top, bottom) = images.at(box).read(), span(box, 0, row)
        for column in k.range(image.within(x.shape[0]).select(width, k.integer(0))):
            left, right = span(box, 1, column)
            initial = ((top < bottom) & (left < right)).select(k.constant(-math.inf), k.constant(0))
            for offset, mask in k.vectors(channels):
                best = Variable(initial)
                for down in k.range(top, bottom):
                    for across in k.range(left, right):
                        best.set(
                            best.get().maximum((x.at(image, down, across) + offset).load(mask))
                        )
                (out.at(box, row, column) + offset).store(best.get(), mask)

"""A convolution that is still to be planned."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convolt.codegen import UINT8
from convolt.geometry import Progression, Window, tap_outputs
from convolt.kernels.epilogue.mapped import Mapped
from convolt.plan.builder import PlanBuilder
from convolt.plan.bundle import Bundle
from convolt.plan.quantized import QUANTIZED, corrected, filter_totals, padding
from convolt.runtime import Call, Setup, Shape, Tensor

Image = Tensor | Bundle


class Layer(NamedTuple):
    """A checked convolution from [batch, channels, *spatial] to an image with adjacent channels."""

    x: Image
    filters: Tensor
    """[groups, outputs per group, inputs per group, *kernel]"""
    window: Window
    pads: Shape
    """The padding before each axis. It may be negative; the output's size implies the rest."""
    out: Mapped
    gate: Tensor | None = None
    """For a pointwise layer on one tensor: a factor for each input channel."""
    idle_taps: int = 0
    """Those that were dropped, which still count as the operator's work."""
    zero: Tensor | None = None
    """If x is unsigned bytes, its zero point. The filters are then constant, and have none."""

    @property
    def groups(self) -> int:
        return self.filters.shape[0]

    @property
    def outputs(self) -> int:
        """Of each group."""
        return self.filters.shape[1]

    @property
    def inputs(self) -> int:
        """Of each group."""
        return self.filters.shape[2]

    def reached(self) -> list[list[Progression]]:
        """Return, for each axis and tap, the outputs for which the tap lies inside the image."""
        axes = enumerate(zip(self.x.shape[2:], self.out.shape[2:], self.pads, strict=True))
        return [tap_outputs(size, n, axis, self.window, pad) for axis, (size, n, pad) in axes]

    def taps_inside(self) -> int:
        """Count those of one image's windows that are not in the padding."""
        return math.prod(sum(outputs.length for outputs in taps) for taps in self.reached())

    def by_tap(self, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Give the pixels of an input and of a result that each tap joins, and its filters."""
        (kernel, strides, dilations), reached = self.window, self.reached()
        for taps in np.ndindex(*kernel):
            source, part, picked = x, y, self.filters
            for axis, (tap, stride) in enumerate(zip(taps, strides, strict=True)):
                outputs = reached[axis][tap]
                first = outputs.start * stride + tap * dilations[axis] - self.pads[axis]
                source = source.slice(2 + axis, first, outputs.length, stride)
                part = part.slice(2 + axis, outputs.start, outputs.length)
                picked = picked.slice(3 + axis, tap, 1)
            yield source, part, picked

    def from_offset(self, b: PlanBuilder, offset: int) -> Mapped:
        """Return out for a kernel that takes an offset from bytes, and not their zero point."""
        if self.zero is None:
            return self.out
        totals = b.packed(filter_totals, (0, 1), self.filters)
        return corrected(b, self.out, [1], totals, self.zero, offset)

    def padding(self, b: PlanBuilder) -> Tensor | None:
        return self.zero and padding(b, self.zero, self.x.shape[1])

    def image(self, b: PlanBuilder, adjacent: int = 1) -> Tensor:
        """Return x as one tensor that has stride 1 along an axis."""
        return b.arranged(self.x, UINT8 if self.zero else b.setup.dtype, adjacent)

    def done_by(
        self, b: PlanBuilder, algorithm: str, *calls: Call, precision: str | None = None
    ) -> Remaining:
        flops = 2 * self.out.tensor.size * self.inputs * (self.window.taps + self.idle_taps)
        inputs, precision = [self.x, self.filters], QUANTIZED if self.zero else precision
        b.emit(algorithm, inputs, self.out, *calls, flops=flops, precision=precision)
        return ()


Remaining = Iterable[Layer] | None
"""What a candidate answers: None if it declines, or else the simpler layers that it leaves."""


def reordered(setup: Setup, tensor: Tensor, axis: int, order: Sequence[int]) -> Tensor:
    """Return a constant with element i of an axis moved to the place `order[i]`."""
    return Tensor.deferred(
        tensor.shape, tensor.dtype, lambda: tensor.contents().take(np.argsort(order), axis)
    )

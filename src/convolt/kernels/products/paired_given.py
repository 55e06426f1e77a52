"""The paired product, for weights that come with the call and are packed by steps of its plan.

To keep that quick, only the filters are scaled, and not the input channels. Weights that rule out
pairing leave no pixel with enough channels that matter, so all are then multiplied plainly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convolt.codegen import FLOAT32, Array, Variable, Vec, ceil_div
from convolt.kernels.filler import filler
from convolt.kernels.products.balancing import LARGEST_SQUARE
from convolt.kernels.products.paired import Paired
from convolt.kernels.products.product import Packed, Problem
from convolt.kernels.products.survey import SMALLEST_SQUARE, margin, most_ignored, survey
from convolt.kernels.products.tile import Panels
from convolt.runtime import Kernel, KernelBuilder, Setup, Status, Tensor, Work, filled_by

_PACKING_CYCLES = 20  # per vector of weights, beyond a plain copy
_STEPS_CYCLES = 10_000
_TRAFFIC_CYCLES = 5  # per vector, since a call's arrays come from beyond L2


@dataclass(frozen=True)
class PairedGiven(Paired):
    @classmethod
    def estimate(cls, setup: Setup, problem: Problem) -> float:
        if not problem.uses:
            return math.inf
        vectors = ceil_div(problem.channels, setup.lanes())
        packing = (_STEPS_CYCLES + _PACKING_CYCLES * vectors * problem.depth) / problem.uses
        cached = super().estimate(setup, problem._replace(is_fixed=True))
        gathered = problem.depth / setup.lanes() if problem.is_gathered else 0
        return packing + cached + _TRAFFIC_CYCLES * (5 + vectors + gathered)

    def staging(self, channels: int) -> Panels:
        return self.panels

    def pack(self, setup: Setup, staged: Tensor) -> Packed:
        groups, panels, matrices, depth, width = staged.shape
        taps = staged.view((groups * panels, 1, depth, width), staged.strides[1:])
        packed = Tensor.empty((groups, panels, matrices, 3 * ceil_div(depth, 3) + 2, width))
        # Inputs after a ReLU give products that cancel if some signs are turned.
        gains = Tensor.wrap(np.resize(np.array([-1, 1, 1, 1], FLOAT32), (1, depth)))
        tasks = groups * panels * width // setup.lanes()
        arrange = _arrange.call(
            setup,
            Work(tasks, 6 * tasks * depth),
            weights=taps,
            gains=gains,
            out=packed.view((groups * panels, *packed.shape[3:]), (packed.strides[1], width, 1)),
        )
        counts, needed = survey(setup, taps), Tensor.empty((1,))
        judge = _judge.call(
            setup,
            Work(1, tasks),
            counts=counts.view([counts.size], [1]),
            limits=tuple(filler(FLOAT32, x) for x in (margin(depth), most_ignored(depth))),
            needed=needed,
        )
        return Packed(filled_by(packed, arrange), (gains, filled_by(needed, judge)))


@Kernel
def _arrange(k: KernelBuilder, /, *, weights: Array, gains: Array, out: Array) -> None:
    """Write each panel's rows as `Paired` describes them."""
    panels, _, depth, width = weights.shape
    steps = ceil_div(depth, 3)
    for panel, vector in k.tasks(panels, width // k.lanes):
        source, target = (x.at(panel) + vector * k.lanes for x in (weights, out))
        squares, largest, offset = (Variable(k.constant(0)) for _ in range(3))
        for channel in k.range(depth):
            weight = (source + channel * width).load()
            squares.set(squares.get() + weight * weight)
            largest.set(largest.get().at_least(abs(weight)))
        size = squares.get().fma(1 / k.to_float(depth), SMALLEST_SQUARE)
        k.report(Status.UNFIT_WEIGHTS, (size.is_nan() | (size > LARGEST_SQUARE)).any())
        twos = (size.exponent() * 0.5).intrinsic("ceil")
        shrink = (-twos).power_of_two()
        for step in k.range(steps):
            plain = depth - steps + step
            first, second, third = (
                (source + channel * width).load() * shrink * gains.at(0, channel).broadcast()
                for channel in (2 * step, 2 * step + 1, plain)
            )
            is_new = k.lanes_below((plain + 1 - 2 * steps) * k.lanes)  # or it is in a pair already
            for part, row in enumerate((first, second, is_new.select(third, 0.0))):
                (target + (3 * step + part) * width).store(row)
            offset.set(first.fma(second, offset.get()))
        (target + 3 * steps * width).store(-offset.get())
        (target + (3 * steps + 1) * width).store((largest.get() > 0).select(1 / shrink, 0.0))


@Kernel
def _judge(
    k: KernelBuilder, /, *, counts: Array, limits: tuple[Array, Array], needed: Array
) -> None:
    """Write how many channels must matter in a pixel."""
    spare, most_allowed = (limit.pointer.broadcast() for limit in limits)
    most = Variable(k.constant(0))
    for offset in k.range(0, counts.shape[0], k.lanes):
        most.set(most.get().at_least((counts.pointer + offset).load()))
    ignored = most.get().across_lanes(Vec.at_least)
    needed.pointer.store_first((ignored > most_allowed).select(math.inf, ignored + spare))

"""Find the scale and zero point with which unsigned bytes span a tensor's values and zero."""

from __future__ import annotations

from collections.abc import Iterable

from convolt.codegen import FLOAT32, Array, Builder, Variable, Vec, ceil_div
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work

_PIECE = 4096  # elements in one task
_CHAINS = 4  # independent extremes, to hide the latency of each step


def byte_grid(setup: Setup, x: Tensor, scale: Tensor, zero: Tensor, point: Tensor) -> list[Call]:
    """X is a vector with stride 1. Zero and point are the zero point as a float and as a byte."""
    pieces = ceil_div(x.size, _PIECE)
    extremes = Tensor.empty((pieces, 2, setup.lanes()))
    return [
        _extremes.call(setup, Work(pieces, 2 * x.size / setup.lanes()), x=x, out=extremes),
        _grid.call(setup, Work(1, 8 * pieces), extremes=extremes, results=(scale, zero, point)),
    ]


class _Range:
    """The lowest and highest value of each lane, and of zero. NaN is passed over."""

    def __init__(self, k: Builder) -> None:
        self.low, self.high = Variable(k.constant(0)), Variable(k.constant(0))

    def take(self, values: Iterable[Vec]) -> None:
        for value in values:
            self.low.set(self.low.get().at_most(value))
            self.high.set(self.high.get().at_least(value))


@Kernel
def _extremes(k: KernelBuilder, /, *, x: Array, out: Array) -> None:
    for (piece,) in k.tasks(out.shape[0]):
        start, count = x.at(piece * _PIECE), (x.shape[0] - piece * _PIECE).at_most(_PIECE)
        first, *others = chains = [_Range(k) for _ in range(_CHAINS)]
        whole = count - count % (_CHAINS * k.lanes)
        for offset in k.range(0, whole, _CHAINS * k.lanes):
            for number, chain in enumerate(chains):
                chain.take([(start + offset + number * k.lanes).load()])
        for offset, mask in k.vectors(count - whole):
            first.take([(start + whole + offset).load(mask)])
        first.take(end.get() for chain in others for end in (chain.low, chain.high))
        out.at(piece, 0).store(first.low.get())
        out.at(piece, 1).store(first.high.get())


@Kernel
def _grid(k: KernelBuilder, /, *, extremes: Array, results: tuple[Array, ...]) -> None:
    whole = _Range(k)
    for piece in k.range(extremes.shape[0]):
        whole.take(extremes.at(piece, end).load() for end in range(2))
    low, high = (
        whole.low.get().across_lanes(Vec.at_most),
        whole.high.get().across_lanes(Vec.at_least),
    )
    scale = (high > low).select((high - low) / 255, 1.0)
    point = FUNCTIONS["Quantize"].emit(-low, scale, k.constant(0))
    for result, value in zip(results, (scale, point.cast(FLOAT32), point), strict=True):
        result.pointer.store(value, k.lanes_below(1))

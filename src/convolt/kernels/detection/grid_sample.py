"""Read an image at places that are data. Taps are found for a vector of places at once."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

from convolt.codegen import FLOAT64, INT64, Array, Int, Pointer, Vec, ceil_div, every
from convolt.geometry.grid import CUBIC_COEFFICIENT, FARTHEST, GridSampling
from convolt.kernels.epilogue.mapped import Mapped, MappedArray
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Tensor, Work, aligned_zeros


class _Tap(NamedTuple):
    """A neighbour along one axis, for each of a vector of places. An index of -1 reads a zero."""

    indices: Pointer
    weights: Pointer


def grid_sample(setup: Setup, sampling: GridSampling, x: Tensor, grid: Tensor, out: Mapped) -> Call:
    """Interpolate [batch, *spatial, channels] into [batch, places, channels], channels adjacent.

    The grid is [batch, places, axes], from -1 to 1, and lists the last axis first.
    """
    batch, places, channels = out.shape
    corners = len(sampling.steps) ** grid.shape[-1]
    cycles = batch * places * corners * (4 + ceil_div(channels, setup.lanes()))
    return _grid_sample.call(
        setup,
        Work(batch * ceil_div(places, setup.lanes()), cycles),
        sampling,
        x=x,
        grid=grid,
        zeros=Tensor.wrap(aligned_zeros((channels,))),
        out=out.argument(),
    )


@Kernel
def _grid_sample(
    k: KernelBuilder,
    sampling: GridSampling,
    /,
    *,
    x: Array,
    grid: Array,
    zeros: Array,
    out: MappedArray,
) -> None:
    batch, places, channels = out.shape
    for image, block in k.tasks(batch, ceil_div(places, k.lanes)):
        first = block * k.lanes
        lanes = [(first + lane).at_most(places - 1) * grid.strides[1] for lane in range(k.lanes)]
        axes = [
            _taps(k, sampling, grid.at(image, 0, number).collect(lanes), size)
            for number, size in enumerate(reversed(x.shape[1:-1]))
        ][::-1]
        for lane in k.range((places - first).at_most(k.lanes)):
            pixels, weights = [], []
            for corner in itertools.product(*axes):
                indices = [(tap.indices + lane).read() for tap in corner]
                pixel = x.at(image, *indices)
                if sampling.padding == "zeros":
                    pixel = every(index >= 0 for index in indices).select(pixel, zeros.pointer)
                pixels.append(pixel)
                factors = [(tap.weights + lane).broadcast() for tap in corner]
                weights.append(functools.reduce(operator.mul, factors))
            place = out.at(image, first + lane)
            for offset, mask in k.vectors(channels):
                total, *others = ((pixel + offset).load(mask) for pixel in pixels)
                total = total * weights[0] if others else total
                for seen, weight in zip(others, weights[1:], strict=True):
                    total = seen.fma(weight, total)
                out.column(place, offset, mask).store(place, total)


def _taps(k: KernelBuilder, sampling: GridSampling, units: Vec, size: Int) -> list[_Tap]:
    length = k.to_float(size)
    if sampling.is_in_pixels:
        places = units
    elif sampling.aligns_corners:
        places = (units + 1) * 0.5 * (length - 1)
    else:
        places = ((units + 1) * length - 1) * 0.5
    places = places.at_least(-FARTHEST).at_most(FARTHEST)
    base = places.intrinsic("roundeven" if sampling.mode == "nearest" else "floor")
    # Float64 holds these whole numbers exactly, and unlike integers it divides in vectors.
    first, exact_size = base.is_nan().select(0.0, base).cast(FLOAT64), k.local(1, INT64)
    exact_size.write(size)
    taps = []
    for step in sampling.steps:
        indices = _inside(first + step, exact_size.broadcast().cast(FLOAT64), sampling.padding)
        distance = abs(places - base - step)
        tap = _Tap(k.local(k.lanes, INT64), k.local(k.lanes))
        tap.indices.store(indices.cast(INT64, is_in_range=True))
        tap.weights.store(_cubic(distance) if sampling.mode == "cubic" else 1 - distance)
        taps.append(tap)
    return taps


def _inside(indices: Vec, size: Vec, padding: str) -> Vec:
    if padding == "zeros":
        return ((indices < 0) | (indices >= size)).select(-1.0, indices)
    if padding == "border":
        return indices.at_least(0).at_most(size - 1)
    period = size * 2 if padding == "reflection" else (size * 2 - 2).at_least(1)
    phase = indices - (indices / period).intrinsic("floor") * period
    return (phase < size).select(phase, period - phase - float(padding == "reflection"))


def _cubic(x: Vec, a: float = CUBIC_COEFFICIENT) -> Vec:
    """Return the weight of Keys's filter at distances up to 2."""
    near, far = (x - 1) * ((x * (a + 2) - 1) * x - 1), (x - 1) * a * ((x - 2) * (x - 2))
    return (x < 1).select(near, far)

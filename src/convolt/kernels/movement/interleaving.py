"""Copy between a few planes and one line in which they take turns, as a photo's channels do.

These are transposes with one side shorter than a vector, which squares of lanes would mostly waste.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt.codegen import Array, Vec, ceil_div
from convolt.runtime import Call, Kernel, KernelBuilder, Setup, Shape, Tensor, Work

_MOST_PLANES = 48
_FACTORS = (2, 3, 5, 7)  # each takes a round of shuffles, and a larger one takes more of them
_SPAN = 1024  # elements of each plane in one task


def interleaving(setup: Setup, x: Tensor, out: Tensor) -> Call | None:
    """Return the copy of x to out, if either holds in turns what the other holds in planes."""
    return _call(setup, x, out, is_joining=False) or _call(setup, out, x, is_joining=True)


def _call(setup: Setup, line: Tensor, planes: Tensor, *, is_joining: bool) -> Call | None:
    if 1 not in planes.strides:
        return None
    along, lanes = planes.strides.index(1), setup.lanes(line.dtype.itemsize)
    count, length = line.strides[along], line.shape[along]
    turns = [axis for axis in line.order if 0 < line.strides[axis] < count]
    sizes = tuple([line.shape[axis] for axis in turns])
    if not (
        1 < count <= _MOST_PLANES
        and math.prod(sizes) == count == math.prod(_factors(count))
        and line.is_dense(turns)
        and sizes[-1] < min(lanes, 4 * length)
    ):
        return None
    order = [*(axis for axis in planes.order if axis not in (*turns, along)), *turns, along]
    line, planes = (tensor.permute(order).with_axis(0) for tensor in (line, planes))
    rows = line.size // (count * length)
    work = Work(rows * ceil_div(length, _SPAN), 4 * rows * count * ceil_div(length, lanes))
    return _interleaving.call(
        setup, work, sizes, is_joining, dtype=line.dtype, line=line, planes=planes
    )


def _factors(count: int) -> list[int]:
    factor = next((factor for factor in _FACTORS if count % factor == 0), None)
    return [] if factor is None else [factor, *_factors(count // factor)]


@Kernel
def _interleaving(
    k: KernelBuilder, sizes: Shape, is_joining: bool, /, *, line: Array, planes: Array
) -> None:
    """Both are [*lead, *sizes, length]."""
    lead, length, count = line.shape[: -1 - len(sizes)], line.shape[-1], math.prod(sizes)
    for span, *point in k.tasks(ceil_div(length, _SPAN), *lead):
        left = (length - span * _SPAN).at_most(_SPAN)
        starts = [planes.at(*point, *turn, span * _SPAN) for turn in np.ndindex(*sizes)]
        for offset, mask in k.vectors(left):
            first = line.at(*point) + (span * _SPAN + offset) * count
            apart = [(start + offset, mask) for start in starts]
            together = [
                (first + n, None if mask is None else k.lanes_below((left - offset) * count - n))
                for n in range(0, count * k.lanes, k.lanes)
            ]
            sources, targets = (apart, together) if is_joining else (together, apart)
            vectors = [pointer.load(inside) for pointer, inside in sources]
            moved = _joined(vectors) if is_joining else _separated(vectors)
            for (pointer, inside), vector in zip(targets, moved, strict=True):
                pointer.store(vector, inside)


def _separated(line: Sequence[Vec]) -> list[Vec]:
    """Turn a line of n vectors into one vector of each of n planes."""
    if len(line) == 1:
        return list(line)
    factor, lanes = _factors(len(line))[0], line[0].emitter.lanes
    groups = [line[start : start + factor] for start in range(0, len(line), factor)]
    parts = [
        _separated([_picked(group, range(turn, factor * lanes, factor)) for group in groups])
        for turn in range(factor)
    ]
    return [plane for planes in zip(*parts, strict=True) for plane in planes]


def _joined(planes: Sequence[Vec]) -> list[Vec]:
    """The inverse of `_separated`."""
    if len(planes) == 1:
        return list(planes)
    factor, lanes = _factors(len(planes))[0], planes[0].emitter.lanes
    parts = [_joined(planes[turn::factor]) for turn in range(factor)]
    picks = np.arange(factor * lanes).reshape(factor, lanes).T.reshape(factor, lanes).tolist()
    return [_picked(group, part) for group in zip(*parts, strict=True) for part in picks]


def _picked(vectors: Sequence[Vec], picks: Sequence[int]) -> Vec:
    """Pick lanes by constant index from two or more vectors, as if they were adjacent."""
    lanes = len(picks)
    result = vectors[0].shuffle([pick % (2 * lanes) for pick in picks], vectors[1])
    for number, vector in enumerate(vectors[2:], 2):
        mixed = [lanes + p % lanes if p // lanes == number else n for n, p in enumerate(picks)]
        result = result.shuffle(mixed, vector)
    return result

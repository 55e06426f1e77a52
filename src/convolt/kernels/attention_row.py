"""Attention for one query, with vectors along the features and then along the keys.

It serves the last few queries, which would leave most lanes of a panel idle: a class token, the
last of a 7x7 window, or a decoder's only one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from convolt.codegen import Array, Int, Mask, Pointer, Variable, Vec, run_sums
from convolt.codegen.elementary import decay
from convolt.kernels.epilogue.mapped import MappedArray
from convolt.runtime import KernelBuilder

_PARTIAL_SUMS = 4  # one would wait for its own results


def attend_row(
    k: KernelBuilder,
    factors: Sequence[Array],
    scale: Vec,
    scores: MappedArray,
    out: MappedArray,
    point: Sequence[Int],
    block: Int,
    *,
    zeroes_nan: bool,
) -> None:
    """Point is [*head, query], and scores are [*head, queries, keys]. Features are adjacent."""
    (queries, keys, values), head = factors, point[:-1]
    features, origin = out.shape[-1], scores.at(*point)
    weights = k.scratch
    mixed = weights + block + k.lanes
    for offset in k.range(0, features, k.lanes):
        (mixed + offset).store(k.constant(0))
    top, total = Variable(k.constant(float(np.finfo(k.dtype).min))), Variable(k.constant(0))
    for start in k.range(0, keys.shape[-2], block):
        length, earlier = (keys.shape[-2] - start).at_most(block), top.get()
        for key in k.range(0, length, k.lanes):
            is_real = k.lanes_below(length - key)
            products = _products(k, queries.at(*point), scale, keys, head, start + key)
            score = scores.column(origin, start + key, is_real).applied(origin, products)
            (weights + key).store(score := is_real.select(score, -math.inf))
            top.set(top.get().at_least(score))
        top.set(peak := top.get().across_lanes(Vec.at_least))
        fade, more = decay(earlier - peak), Variable(k.constant(0))
        for key in k.range(0, length, k.lanes):
            (weights + key).store(weight := decay((weights + key).load() - peak))
            more.set(more.get() + weight)
        total.set(total.get().fma(fade, more.get().across_lanes(operator.add)))
        for offset in k.range(0, features, k.lanes):
            first, mask = values.at(*head, start) + offset, k.lanes_below(features - offset)
            added = _weighted_sum(k, weights, first, values.strides[-2], length, mask)
            (mixed + offset).store((mixed + offset).load().fma(fade, added))
    target = out.at(*point)
    for offset in k.range(0, features, k.lanes):
        result = (mixed + offset).load() * (1 / total.get())
        if zeroes_nan:
            result = (total.get() > 0).select(result, 0.0)
        out.column(target, offset, k.lanes_below(features - offset)).store(target, result)


def _products(
    k: KernelBuilder, query: Pointer, scale: Vec, keys: Array, head: Sequence[Int], first: Int
) -> Vec:
    """Return the query's products with a vector of keys. Surplus ones repeat the last."""
    (count, depth), sums = keys.shape[-2:], [Variable(k.constant(0)) for _ in range(k.lanes)]
    for offset in k.range(0, depth, k.lanes):
        mask, row = k.lanes_below(depth - offset), keys.at(*head, first) + offset
        scaled = (query + offset).load(mask) * scale
        for number, total in enumerate(sums, 1):
            total.set(scaled.fma(row.load(mask), total.get()))
            row = (count - first > number).select(row + keys.strides[-2], row).opaque()
    (products,) = run_sums([total.get() for total in sums], k.lanes)
    return products


def _weighted_sum(
    k: KernelBuilder, weights: Pointer, rows: Pointer, stride: Int, count: Int, mask: Mask
) -> Vec:
    sums, whole = (
        [Variable(k.constant(0)) for _ in range(_PARTIAL_SUMS)],
        count - count % _PARTIAL_SUMS,
    )

    def add(key: Int, total: Variable[Vec]) -> None:
        total.set((weights + key).broadcast().fma((rows + key * stride).load(mask), total.get()))

    for first in k.range(0, whole, _PARTIAL_SUMS):
        for number, total in enumerate(sums):
            add(first + number, total)
    for key in k.range(whole, count):
        add(key, sums[0])
    return functools.reduce(operator.add, [total.get() for total in sums])

"""Layers that leave a planar (NCHW) image planar, with vectors along its rows.

A model's images are planar at its two ends. A light layer there takes less time than moving the
channels last and back, and a thin one fills its lanes only this way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from convolt.codegen import FLOAT32, ceil_div
from convolt.kernels.conv.direct import matrix_product
from convolt.kernels.conv.planar_depthwise import planar_depthwise, suits_planar
from convolt.kernels.conv.planar_stem import planar_stem
from convolt.kernels.conv.stem import suits_stem
from convolt.kernels.gathered import DEEPEST_SLAB, gathered_product
from convolt.kernels.products import Problem, ranked
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv.layer import Layer
from convolt.runtime import Call, Shape, Tensor

_MOVE_CYCLES = 6  # to transpose a vector
_STORE_CYCLES = 3  # for a vector of results
_SPREAD_CYCLES = 2.5  # for a vector of one tap's inputs
_DEEPEST_SPREAD = 128  # taps of all channels, which must stay in L1
_ACROSS = 4  # moves, to read an operand in the other layout lane by lane
_FEW_FILTERS = 16  # these meet each input so seldom that it is read where it lies
_CLEARLY = 0.9  # the estimates are rough, and channels-last steps can be chained


class _Way(NamedTuple):
    cycles: float
    algorithm: str
    call: Callable[[PlanBuilder, Layer, Tensor], Call]


def in_planes(b: PlanBuilder, layer: Layer) -> Tensor | None:
    """Return the layer's result in a new, planar tensor, unless `convolve` is faster in the end."""
    x, out = layer.x, layer.out
    is_planar = isinstance(x, Tensor) and x.strides[-1] == 1 and not layer.gate
    if not (is_planar and x.dtype == out.tensor.dtype == FLOAT32 and 0 not in x.shape):
        return None
    if not out.tensor.size or not (way := _way(b, layer)):
        return None
    moved = _move_cycles(b, out.shape)
    planar, last = way.cycles, _channels_last_cycles(b, layer)
    if layer.groups > 1 or not suits_stem(layer.inputs, layer.window):
        last += _move_cycles(b, x.shape)
    # What leaves the plan is planar, and the next layer is taken to want its channels last.
    planar, last = (planar, last + moved) if b.origin.is_final else (planar + moved, last)
    for operand in out.tensors[1:]:
        if operand.shape and operand.strides[1] and operand.strides[-1]:
            planar += _ACROSS * moved * (operand.strides[-1] != 1)
            last += _ACROSS * moved * (operand.strides[1] != 1)
    if planar >= _CLEARLY * last:
        return None
    layer = layer._replace(out=out.formula.over(Tensor.empty(out.shape)))
    layer.done_by(b, way.algorithm, way.call(b, layer, b.tensor(x)))
    return layer.out.tensor


def _way(b: PlanBuilder, layer: Layer) -> _Way | None:
    (batch, channels, *sizes), window, lanes = layer.out.shape, layer.window, b.setup.lanes()
    depth, width = layer.inputs * window.taps, sizes[-1]
    if window.taps == 1 and not any(layer.pads) and layer.x.shape[2:] == tuple(sizes):
        is_dense = b.tensor(layer.x).is_contiguous and max(window.strides) == 1
        vectors = batch * channels * ceil_div(math.prod(sizes), lanes)
        cycles = vectors * (0.55 * depth + _STORE_CYCLES)
        is_stack = batch == 1 or layer.groups == 1  # or the filters and bias would be repeated
        return _Way(cycles, "planar pointwise", _pointwise) if is_dense and is_stack else None
    if len(sizes) != 2 or window.strides[1] > 2:
        return None
    vectors = batch * sizes[0] * ceil_div(width, lanes)
    if layer.inputs == layer.outputs == 1:
        cycles = vectors * channels * (0.8 * depth * window.strides[1] + _STORE_CYCLES)
        is_suited = suits_planar(b.setup, window, channels, width)
        return _Way(cycles, "planar depthwise", _depthwise) if is_suited else None
    if layer.groups == 1 and channels < lanes and depth <= _DEEPEST_SPREAD:
        cycles = vectors * (_SPREAD_CYCLES * depth + channels * (0.55 * depth + _STORE_CYCLES))
        return _Way(cycles, "planar direct", _direct)
    return None


def _channels_last_cycles(b: PlanBuilder, layer: Layer) -> float:
    (batch, channels, *sizes), lanes = layer.out.shape, b.setup.lanes()
    pixels, depth = batch * math.prod(sizes), layer.inputs * layer.window.taps
    if layer.groups > 1 and layer.outputs < lanes:
        return pixels * ceil_div(channels, lanes) * (depth / 2 + _STORE_CYCLES)
    vectors = ceil_div(layer.outputs, lanes)
    problem = Problem(depth, layer.outputs, pixels, layer.filters.is_constant)
    (product, _), *_ = ranked(b.setup, problem, b.disabled)
    if layer.inputs % 2:  # no fold can share a vector among such inputs
        product = max(product, min(vectors + 0.5, 3) * depth / 2)
    return pixels * layer.groups * (product + vectors * _STORE_CYCLES)


def _move_cycles(b: PlanBuilder, shape: Shape) -> float:
    batch, channels, *sizes = shape
    vectors = batch * math.prod(sizes) * ceil_div(channels, b.setup.lanes())
    return 0 if channels == 1 else _MOVE_CYCLES * vectors


def _pointwise(b: PlanBuilder, layer: Layer, x: Tensor) -> Call:
    """The filters of each group times its planes."""
    (batch, _, *sizes), groups = layer.out.shape, layer.groups
    count, pixels, shape = batch * groups, math.prod(sizes), layer.filters.shape[:3]
    matrices = b.floats(b.reshape(layer.filters, shape), adjacent=-1)
    left = b.reshape(matrices.broadcast_to((batch, *shape)), (count, *shape[1:]))
    out = layer.out.viewed(lambda t: b.reshape(t, (count, layer.outputs, pixels)))
    right = b.reshape(x, (count, layer.inputs, pixels))
    if layer.outputs <= _FEW_FILTERS or layer.inputs > DEEPEST_SLAB:
        return matrix_product(b.setup, left, right, out)
    return gathered_product(b.setup, left, 1, right, out.viewed(lambda t: t.with_axis(0)))


def _depthwise(b: PlanBuilder, layer: Layer, x: Tensor) -> Call:
    filters = b.reshape(layer.filters, (layer.groups, *layer.window.kernel))
    return planar_depthwise(b.setup, x, filters, layer.out, layer.window, layer.pads)


def _direct(b: PlanBuilder, layer: Layer, x: Tensor) -> Call:
    shape = layer.outputs, layer.inputs * layer.window.taps
    filters = b.floats(b.reshape(layer.filters, shape), adjacent=-1)
    return planar_stem(b.setup, x, filters, layer.out, layer.window, layer.pads)

"""Operators that work along axes: reductions, running sums, softmax and sorting."""

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.judges import exact
from tests.sweep.values import among, extreme, is_float, large, non_finite, normal, positive, ties

_FILLS = {
    "ReduceMax": (normal, large, extreme),
    "ReduceMin": (normal, large, extreme),
    "ReduceSum": (normal, large, non_finite),
    "ReduceLogSum": (positive,),
}


def _factors(rng, shape, dtype):
    """Values whose product stays in range."""
    if is_float(dtype):
        return rng.uniform(0.8, 1.2, shape) * rng.choice([-1, 1], shape)
    return among(*[1] * 30, 3, -1 if dtype.kind == "i" else 1)(rng, shape, dtype)


@recipe("ReduceMax ReduceMin", exact)
@recipe("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd")
@recipe("ReduceSum ReduceSumSquare")
def reduce(d):
    if d.op.startswith("ReduceLog"):
        d.dtype("T", is_float)  # integers were allowed by mistake, which opset 28 corrects
    d.is_empty &= d.op != "ReduceMean" or is_float(d.dtype())
    fills = [_factors] if d.op == "ReduceProd" else _FILLS.get(d.op, (normal, non_finite))
    shape = d.shape()
    if d.op == "ReduceSum" and d.dtype().itemsize < 8:
        shape = tuple(min(size, 3) for size in shape)  # large values must not overflow
    x = d.data(shape, *fills)
    d.flags("keepdims", "noop_with_empty_axes")
    if d.wants(0.8):
        d.give(d.axes(x.ndim, fewest=0))
    elif x.ndim:
        d.option("axes", d.axes(x.ndim))
    if not is_float(x.dtype) and d.op in ("ReduceMax", "ReduceMin"):
        d.can_widen = x.size > 0  # the extreme of nothing is the limit of the type
    if not is_float(x.dtype) and d.op == "ReduceSum":  # ONNX Runtime sums some in float64
        axes = tuple(() if d["axes"] is None else d["axes"])
        axes = axes if axes or d["noop_with_empty_axes"] else None
        d.formula = lambda *_: x.sum(axes, keepdims=bool(d["keepdims"]))


def along_axis(d, *fills):
    """Add data and an axis of it, which is not empty. Return the axis's size."""
    shape = list(d.shape(1))
    axis = d.axis(len(shape))
    shape[axis] = shape[axis] or 2
    d.data(shape, *fills)
    return shape[axis]


@recipe("ArgMax ArgMin Hardmax", exact)
def arg_extreme(d):
    along_axis(d, normal, ties, large, extreme)
    d.flags("keepdims", "select_last_index")


@recipe("Softmax LogSoftmax LogCumSumExp LpNormalization")
def normalise(d):
    d.axis(d.data(d.shape(1), normal, ties, extreme).ndim)
    d.option("p", 1, 2)
    if d.op == "LogCumSumExp":
        d.formula = lambda x: np.logaddexp.accumulate(x.astype(np.float64), d["axis"])


@recipe("CumSum CumProd")
def cumulative(d):
    fills = [_factors] if d.op == "CumProd" else (normal, large, non_finite)
    x = d.data(d.shape(1), *fills)
    d.give(d.axes(x.ndim)[0])
    d.flags("exclusive", "reverse")


@recipe("TopK", exact)
def top_k(d):
    k = d.integer(0, along_axis(d, normal, ties, large, extreme))
    if d.has("k"):
        d.set(k=max(k, 1))
    else:
        d.give([k])
    d.flags("largest")
    d.option("sorted", 1 if k > 1 else 0)  # unsorted results may come in any order


@recipe("Unique", exact)
def unique(d):
    x = d.data(d.shape(1, 3), normal, ties, large)
    d.option("axis", d.axes(x.ndim)[0])
    d.flags("sorted")

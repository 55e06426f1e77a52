"""Operators that read or write at given indices."""

import math

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.judges import exact, pointwise
from tests.sweep.recipes.reductions import along_axis
from tests.sweep.values import ANY, between, is_exotic, large, normal


def _indices(d, size):
    return between(-size if d.opset >= 11 else 0, size - 1)


def _no_larger(d, shape):
    return [d.pick(size, d.integer(min(size, 1), size)) for size in shape]


def _reduction(d):
    """Draw how updates combine, and return the fills that suit it."""
    if d.dtype().kind in "fiu" and not is_exotic(d.dtype()):
        names = ("none", "add", "mul", "max", "min")
        d.option("reduction", *names[: 5 if d.version >= 18 else 3])
    if d["reduction"] in ("add", "mul"):
        d.judge = pointwise
        return [between(1, 2)] if d.dtype().itemsize < 4 else [normal]
    return (normal, large) if d["reduction"] in ("max", "min") else ANY


def _places(d, size, count):
    """Return indices, which repeat only if the updates are combined."""
    if d["reduction"] in (None, "none"):
        return d.rng.permutation(size)[:count]
    return d.rng.integers(0, size, count)


@recipe("Gather", exact)
def gather(d):
    size = along_axis(d, *ANY)
    d.data(d.shape(0, 2), _indices(d, size))


@recipe("GatherElements", exact)
def gather_elements(d):
    size = along_axis(d, *ANY)
    shape = _no_larger(d, d.x.shape)
    shape[d["axis"]] = d.count()
    d.data(shape, _indices(d, size))


@recipe("GatherND", exact)
def gather_nd(d):
    places = d.shape(0, 2)
    d.is_empty = False
    x = d.data(d.shape(1), *ANY)
    batch = d.option("batch_dims", d.integer(0, x.ndim - 1)) or 0
    sizes = x.shape[batch : d.integer(batch + 1, x.ndim)]
    columns = [d.array(x.shape[:batch] + places, np.int64, _indices(d, size)) for size in sizes]
    d.give(np.stack(columns, -1))


@recipe("Scatter ScatterElements", exact)
def scatter_elements(d):
    fills = _reduction(d)
    size = along_axis(d, *fills)
    indices = np.empty(_no_larger(d, d.x.shape), np.int64)
    rows = np.moveaxis(indices, d["axis"], -1)
    for row in np.ndindex(rows.shape[:-1]):
        rows[row] = [d.signed(place, size) for place in _places(d, size, rows.shape[-1])]
    d.give(indices)
    d.data(indices.shape, *fills)


@recipe("ScatterND", exact)
def scatter_nd(d):
    fills = _reduction(d)
    leading, rest = d.integers(d.integer(1, 2), 1, 4), d.shape(0, 2)
    d.data([*leading, *rest], *fills)
    flat = _places(d, math.prod(leading), d.count())
    indices = np.stack(np.unravel_index(flat, leading), -1)
    indices -= leading * (d.rng.random(indices.shape) < 0.3)
    indices = d.give(d.pick(indices, indices[None]))
    d.data(indices.shape[:-1] + rest, *fills)


@recipe("TensorScatter", exact)
def tensor_scatter(d):
    shape = [d.count(), *d.integers(d.integer(2, 3), 1, 4)]
    axis = d.option("axis", d.signed(d.integer(1, len(shape) - 1), len(shape)))
    d.data(shape, *ANY)
    room, shape[axis] = shape[axis], d.integer(1, shape[axis])
    d.data(shape, *ANY)
    is_circular = d.option("mode", "linear", "circular") == "circular"
    d.maybe(shape[:1], between(0, 2 * room if is_circular else room - shape[axis]))


@recipe("Compress", exact)
def compress(d):
    x = d.data(d.shape(1), *ANY)
    axis = d.option("axis", d.axes(x.ndim)[0])
    d.data(_no_larger(d, [x.size if axis is None else x.shape[axis]]))


@recipe("OneHot", exact)
def one_hot(d):
    depth = d.integer(1, 5)
    is_signed = d.version >= 11 and d.dtype().kind != "u"
    indices = d.give(d.rng.integers(-depth - 1 if is_signed else 0, depth + 2, d.shape(1, 3)))
    d.give(d.pick(depth, [depth]))
    d.data([2], normal, large)
    d.axis(indices.ndim + 1)

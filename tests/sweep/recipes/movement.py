"""Operators that make, measure or rearrange tensors."""

import math

import numpy as np
from onnx import helper, numpy_helper

from tests.sweep.draw import recipe
from tests.sweep.judges import exact, pointwise
from tests.sweep.values import ANY, between, is_integer


def anything(d, lowest_rank=0, highest_rank=4):
    return d.data(d.shape(lowest_rank, highest_rank), *ANY)


@recipe("Identity Size Shape NonZero", exact)
def whole(d):
    rank = anything(d, d.op == "NonZero").ndim
    d.option("start", d.integer(-rank - 1, rank + 1))
    d.option("end", d.integer(-rank - 1, rank + 1))


@recipe("Constant", exact)
def constant(d):
    name = d.pick("value", *sorted(d.schema.attributes))
    array = d.array(d.shape(), d.dtype("T"), *ANY)
    if name == "sparse_value":
        parts = d.array([2], np.float32), np.array([1, 4])
        value = helper.make_sparse_tensor(*map(numpy_helper.from_array, parts), [2, 3])
        d.formula = lambda: np.bincount(parts[1], parts[0], 6).reshape(2, 3)
    elif name == "value":
        value = array
    else:
        dtype = {"float": np.float32, "int": np.int64, "string": object}[name[6:].rstrip("s")]
        value = d.array([d.size()] if name.endswith("s") else [], dtype, *ANY).tolist()
    d.set(**{name: value})


@recipe("ConstantOfShape", exact)
def constant_of_shape(d):
    d.give(d.shape())
    d.option("value", d.array([1], d.dtype("T2"), *ANY))


@recipe("EyeLike", exact)
def eye_like(d):
    anything(d, 2, 2)
    d.option("dtype", d.dtype("T2"))
    d.option("k", d.integer(-4, 4))


@recipe("Range", pointwise)
def steps(d):
    if is_integer(d.dtype()):
        start = d.pick(0, -3, 5, np.iinfo(d.dtype()).max // 2)
        delta = d.pick(1, 2, 3, -1, -2)
    else:
        start, delta = d.pick(0, -1.5, 2.25), d.pick(1, 0.25, 1.5, -0.5)
    for value in (start, start + int(np.sign(delta)) * d.integer(-2, 9), delta):
        d.give(value)
    d.option("stash_type", np.dtype(np.float32))


@recipe("Reshape", exact)
def reshape(d):
    x = anything(d)
    sizes = [int(size) for size in d.rng.permutation(x.shape)] if x.size else list(x.shape)
    cut = d.integer(0, len(sizes))
    target = d.pick(sizes, [*sizes[:cut], math.prod(sizes[cut:])], [*sizes, 1])
    if not d.option("allowzero", 0, 1):
        target = target if x.size else sizes
        pairs = zip(target, [*x.shape, None], strict=False)
        target = [0 if new == old and d.chance(0.3) else new for new, old in pairs]
    elif not x.size:
        target.reverse()
    if target and x.size and d.chance():
        target[d.integer(0, len(target) - 1)] = -1
    d.give(target)


@recipe("Flatten", exact)
def flatten(d):
    rank = anything(d).ndim
    if d.option("axis", d.signed(d.integer(0, rank), rank)) > rank:
        d.set(axis=0)


@recipe("Squeeze", exact)
def squeeze(d):
    shape = list(d.shape(1))
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    d.data(shape, *ANY)
    d.option("axes", axes)
    if d.wants():
        d.give(axes)


@recipe("Unsqueeze", exact)
def unsqueeze(d):
    rank, added = anything(d, 0, 3).ndim, d.integer(1, 3)
    d.parameter("axes", d.axes(rank + added, fewest=added)[:added])


@recipe("Transpose", exact)
def transpose(d):
    if rank := anything(d, 0, 5).ndim:
        d.option("perm", d.rng.permutation(rank).tolist())


@recipe("Expand", exact)
def expand(d):
    shape = d.shape()
    d.data(d.broadcastable(shape), *ANY)
    d.give(d.broadcastable(shape))


@recipe("Tile", exact)
def tile(d):
    d.give([d.count() for _ in anything(d, 0, 3).shape])


@recipe("Concat", exact)
def concat(d):
    shape = list(d.shape(1))
    axis = d.axis(len(shape))
    for _ in range(d.integer(1, 4)):
        shape[axis] = d.pick(d.size(), d.count())
        d.data(shape, *ANY)


@recipe("Split", exact)
def split(d):
    shape = list(d.shape(1))
    axis, count = d.axis(len(shape)), d.integer(1, 4)
    is_listed = d.chance()
    parts = [d.count() for _ in range(count)] if is_listed else [d.integer(1, 4)] * count
    if not is_listed and d.has("num_outputs"):
        d.set(num_outputs=count)
        parts[-1] -= d.integer(0, min(parts[-1], count) - 1)
    shape[axis] = sum(parts)
    d.data(shape, *ANY)
    if is_listed:
        d.parameter("split", parts)
    d.outputs = [True] * count


@recipe("Slice", exact)
def cut(d):
    x = anything(d, 1)
    has_axes = d.chance(0.7)
    axes = d.axes(x.ndim) if has_axes else range(x.ndim)
    limits = np.iinfo(np.int64 if d.has("starts") else d.dtype())
    for name, ends in (("starts", (0, -1, limits.min)), ("ends", (limits.max, limits.min))):
        near = [d.integer(-x.shape[axis] - 2, x.shape[axis] + 2) for axis in axes]
        d.parameter(name, [d.pick(place, place, d.pick(*ends)) for place in near])
    if has_axes:
        d.parameter("axes", axes)
    else:
        d.wants(0)
    if d.wants():
        d.give([d.pick(1, 1, 2, 3, -1, -2) for _ in axes])


@recipe("Pad", exact)
def pad(d):
    mode = d.option("mode", "constant", "reflect", "edge", *["wrap"] * (d.version >= 19))
    d.is_empty &= mode == "constant"
    x = anything(d, 1)
    has_axes = d.version >= 18 and d.chance()
    axes = d.axes(x.ndim) if has_axes else range(x.ndim)
    before, after = [], []
    for axis in axes:
        # Reflections stay within what is left after cropping.
        cropped = d.integer(0, max(x.shape[axis] - 1, 0)) if d.chance(0.2) else 0
        most = min(3, x.shape[axis] - cropped - 1) if mode == "reflect" else 3
        pair = d.rng.permutation([-cropped or d.integer(0, most), d.integer(0, most)]).tolist()
        before.append(pair[0])
        after.append(pair[1])
    d.parameter("pads", before + after)
    d.option("value", 1.5, -2.0)
    d.maybe((), *ANY)
    if has_axes:
        d.give(axes)


@recipe("CenterCropPad", exact)
def center_crop_pad(d):
    rank = anything(d, 1).ndim
    axes = d.option("axes", d.axes(rank)) or range(rank)
    d.data([len(axes)], between(1, 6))


@recipe("DepthToSpace SpaceToDepth", exact)
def shuffle(d):
    block = d.option("blocksize", 1, 2, 2, 3)
    factors = (1, block**2, 1, 1) if d.op == "DepthToSpace" else (1, 1, block, block)
    d.data(np.multiply([d.count(), *d.integers(3, 1, 4)], factors), *ANY)
    d.option("mode", "DCR", "CRD")


@recipe("Trilu", exact)
def trilu(d):
    anything(d, 2)
    d.maybe((), between(-6, 6))
    d.flags("upper")


@recipe("ReverseSequence", exact)
def reverse_sequence(d):
    x = anything(d, 2)
    if d.chance(0.7):
        time_axis = d.integer(0, 1)
        d.set(time_axis=time_axis, batch_axis=1 - time_axis)
    d.data([x.shape[d["batch_axis"]]], between(0, x.shape[d["time_axis"]]))

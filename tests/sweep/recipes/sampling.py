"""Resizing, sampling on grids and in regions, and the suppression of boxes."""

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.judges import close, contract, exact
from tests.sweep.values import among, between, is_float, is_integer, normal, ties


def _image(d, mode):
    """Add an image. Only numbers can be interpolated, and integers may round either way."""
    if mode != "nearest":
        dtype = d.dtype(where=lambda dtype: is_float(dtype) or is_integer(dtype))
        d.judge = contract if is_float(dtype) else close(0, 1)
    sizes = d.integers(d.pick(2, 2, 2, 2, 1, 3), 1, 7)
    fill = between(20, 100) if is_integer(d.dtype()) else normal
    return d.data((d.count(), d.integer(1, 3), *sizes), fill)


@recipe("Upsample", exact)
def upsample(d):
    x = _image(d, d.option("mode", "nearest", "linear"))
    d.parameter("scales", [1.0, 1.0, *(d.pick(1.0, 1.5, 2.0, 2.25, 3.0) for _ in x.shape[2:])])


@recipe("Resize", exact)
def resize(d):
    mode = d.option("mode", "nearest", "linear", "linear", *["cubic"] * (d.version > 10))
    x = _image(d, mode)
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    coordinates += ["tf_half_pixel_for_nn"] * (d.version == 11 and mode == "nearest")
    coordinates += ["half_pixel_symmetric"] * (d.version >= 19)
    coordinates += ["tf_crop_and_resize"] * is_float(x.dtype)
    is_crop = d.option("coordinate_transformation_mode", *coordinates) == "tf_crop_and_resize"
    d.option("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    d.option("cubic_coeff_a", -0.5, -0.75)
    d.option("extrapolation_value", 0.0, 7.0)
    if mode != "nearest":
        d.option("antialias", 0, 0, 1)
    if mode == "cubic" or d["antialias"]:
        d.flags("exclude_outside")
    spatial = [d.signed(int(axis), x.ndim) for axis in d.rng.permutation(range(2, x.ndim))]
    axes = d.option("axes", spatial) or range(x.ndim)
    if d["axes"]:  # ONNX Runtime overlooks negative ones when it keeps the aspect ratio
        d.restated = {"axes": [axis % x.ndim for axis in axes]}
    is_resized = np.array([axis % x.ndim >= 2 for axis in axes])
    sizes = np.take(x.shape, axes)

    if is_crop:
        starts = np.where(is_resized, d.rng.uniform(-0.2, 0.4, len(axes)), 0)
        ends = np.where(is_resized, d.rng.uniform(0.6, 1.2, len(axes)), 1)
        d.give([*starts, *ends])
    elif d.version > 10 and d.wants(0.2):
        d.give([])
    if d.version == 10 or (d.chance() and not is_crop):
        scales = d.rng.choice([0.5, 0.75, 0.6, 1, 1.5, 1.7, 2, 2, 3], len(axes))
        d.give(np.where(is_resized & (sizes * scales >= 1), scales, 1))
        return
    if d.wants(0):
        d.give([])
    d.give(np.where(is_resized, d.integers(len(axes), 1, 12), sizes))
    if d["axes"]:
        d.option("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")


@recipe("GridSample")
def grid_sample(d):
    is_old = d.version < 20
    names = ("nearest", "bilinear", "bicubic") if is_old else ("nearest", "linear", "cubic")
    mode = d.option("mode", *names)
    rank = 2 if is_old or mode == "cubic" else d.pick(2, 2, 3)
    d.dtype("T1", is_float)  # the specification does not say how other types are interpolated
    x = d.data((d.count(), d.integer(1, 3), *d.integers(rank, 1, 5)))
    grids = between(-1.2, 1.2), between(-4, 4), among(-1, -0.5, 0, 0.5, 1)
    d.data((len(x), *d.integers(rank, 1, 4), rank), *grids)
    d.option("padding_mode", "zeros", "border", "reflection")
    d.flags("align_corners")


@recipe("AffineGrid")
def affine_grid(d):
    rank = d.pick(2, 3)
    theta = d.data((d.count(), rank, rank + 1))
    d.give([len(theta), *d.integers(rank + 1, 1, 5)])
    d.flags("align_corners")


def _boxes(d, *shape):
    corners = d.rng.uniform(0, 6, (*shape, 2))
    return np.concatenate([corners, corners + d.rng.uniform(0, 6, (*shape, 2))], -1)


@recipe("RoiAlign MaxRoiPool")
def regions(d):
    x, count = d.data([*d.integers(2, 1, 3), *d.integers(2, 1, 9)]), d.count()
    images = d.rng.integers(0, len(x), count)
    if d.op == "MaxRoiPool":
        d.give(np.column_stack([images, _boxes(d, count)]))
    else:
        d.give(_boxes(d, count) - d.pick(0, 2))
        d.give(images)
    d.option("spatial_scale", 0.5, 1.0, 2.0)
    d.option("pooled_shape", d.integers(2, 1, 3))
    d.option("output_height", 2, 3)
    d.option("output_width", 2, 3)
    d.option("sampling_ratio", 0, 1, 2)
    d.option("mode", "avg", "max")
    d.option("coordinate_transformation_mode", "half_pixel", "output_half_pixel")


@recipe("NonMaxSuppression", exact)
def suppression(d):
    batch, count = d.integer(1, 2), 4 * d.count()
    boxes = _boxes(d, batch, count)
    if not d.option("center_point_box", 0, 1) and d.chance():
        boxes = np.roll(boxes, 2, -1)  # either diagonal may be given
    d.give(boxes)
    d.data((batch, d.integer(1, 3), count), normal, ties)
    shape = d.pick((), (1,))
    if d.wants(0.9):
        d.data(shape, among(0, 2, 5, 2**62))
    d.maybe(shape, between(0, 0.7))
    d.maybe(shape, between(-1, 1))

"""Convolutions and pools."""

import itertools
import math

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.judges import exact
from tests.sweep.values import between, extreme, is_integer, normal, ties


def window(d, rank=None):
    """Draw a window's attributes. Return its kernel, and sizes of an image that it fits in."""
    rank = rank or d.pick(1, 2, 2, 2, 3)
    kernel = d.integers(rank, 1, 3)
    d.option("kernel_shape", kernel)
    d.option("strides", d.integers(rank, 1, 3))
    dilations = d.option("dilations", [1] * rank, d.integers(rank, 1, 2)) or [1] * rank
    if d.chance(0.4) and d.has("auto_pad"):
        d.set(auto_pad=d.pick("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if d["auto_pad"] in (None, "NOTSET"):
        d.option("pads", [d.integer(0, size - 1) for size in kernel * 2])
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    sizes = [span + d.integer(0, 12 // rank) for span in spans]
    if d["auto_pad"] in ("SAME_UPPER", "SAME_LOWER") and d.op != "ConvTranspose":
        _restate_same_padding(d, np.array(spans), np.array(sizes))
    return kernel, sizes


def _restate_same_padding(d, spans, sizes):
    """ONNX Runtime refuses or miscounts it with dilation, and with strides that skip pixels."""
    strides = np.array(d["strides"] or 1)
    total = (-(-sizes // strides) - 1) * strides + spans - sizes
    if max(d["dilations"] or [1]) > 1 or total.min() < 0:
        total = np.maximum(total, 0)
        before = (total + (d["auto_pad"] == "SAME_LOWER")) // 2
        d.restated = {"auto_pad": "NOTSET", "pads": [*before.tolist(), *(total - before).tolist()]}
        d.restated |= {"ceil_mode": 0} if d.has("ceil_mode") else {}


def _positions(d, kernel, sizes):
    """Return how many windows fit along each axis, with explicit padding."""
    rank = len(kernel)
    pads = np.reshape(d["pads"] or [0] * 2 * rank, (2, rank)).sum(0)
    spans = (np.array(kernel) - 1) * (d["dilations"] or 1) + 1
    return ((sizes + pads - spans) // (d["strides"] or 1) + 1).tolist()


def convolution_shapes(d, rank=None):
    """Draw a convolution's attributes, and return the shapes of its image and its filters."""
    kernel, sizes = window(d, rank)
    groups = d.option("group", 1, 1, 2, 3)
    inputs, outputs = d.pick(1, 2, 3, 17), d.pick(1, 2, 3, 17)
    return (d.count(), groups * inputs, *sizes), (groups * outputs, inputs, *kernel)


@recipe("Conv")
def conv(d):
    image, filters = convolution_shapes(d)
    d.data(image)
    d.data(filters)
    d.maybe(filters[:1])


@recipe("ConvTranspose")
def conv_transpose(d):
    image, filters = convolution_shapes(d)
    sizes, rank = np.array(image[2:]), len(image) - 2
    d.data((image[0], filters[0], *sizes))
    d.data(filters)
    d.maybe(image[1:2])
    strides = d["strides"] or [1] * rank
    extra = d.option("output_padding", [d.integer(0, stride - 1) for stride in strides]) or 0
    full = (sizes - 1) * strides + (np.array(filters[2:]) - 1) * (d["dilations"] or 1) + 1 + extra
    if d["auto_pad"] != "VALID" and not d["pads"] and d.chance():
        d.set(output_shape=[max(1, int(size) - d.integer(0, 2)) for size in full])


@recipe("DeformConv")
def deform_conv(d):
    image, filters = convolution_shapes(d, rank=2)
    groups = d.option("offset_group", 1, d["group"], image[1])
    taps = groups * math.prod(filters[2:])
    positions = _positions(d, filters[2:], image[2:])
    d.data(image)
    d.data(filters)
    d.data((image[0], 2 * taps, *positions))
    d.maybe(filters[:1])
    d.maybe((image[0], taps, *positions), between(0, 1))


@recipe("CausalConvWithState")
def causal_conv(d):
    batch, channels, kernel = d.count(), d.size(), d.integer(1, 4)
    d.data((batch, channels, d.size()))
    d.data((channels, 1, kernel))
    d.maybe([channels])
    d.maybe((batch, channels, (kernel - 1) * (d.option("dilation", 1, 2) or 1)))
    d.option("activation", "none", "silu", "swish")


@recipe("MaxPool", exact)
@recipe("AveragePool LpPool")
def pool(d):
    _, sizes = window(d)
    fills = (normal, ties, extreme) if d.op == "MaxPool" else (normal,)
    d.data((d.count(), d.size(), *sizes), *fills)
    d.flags("ceil_mode", "count_include_pad", "storage_order")
    d.option("p", 1, 2, 3)


@recipe("GlobalMaxPool", exact)
@recipe("GlobalAveragePool GlobalLpPool")
def global_pool(d):
    d.data((d.count(), d.size(), *d.integers(d.integer(1, 3), 1, 6)))
    d.option("p", 1, 2, 3)


@recipe("MaxUnpool", exact)
def max_unpool(d):
    kernel, sizes = window(d)
    rank = len(kernel)
    pads = np.reshape(d["pads"] or [0] * 2 * rank, (2, rank)).sum(0)
    full = (np.array(sizes) - 1) * (d["strides"] or 1) + kernel - pads
    if math.prod(full) < math.prod(sizes):  # each value needs a place of its own
        full += pads
        del d.attributes["pads"]
    x = d.data((d.count(), d.integer(1, 3), *sizes))
    shape = (*x.shape[:2], *full)
    d.give(d.rng.permutation(math.prod(shape))[: x.size].reshape(x.shape))
    if d.wants():
        d.give(np.add(shape, [0, 0, *d.integers(rank, 0, 1)]))


@recipe("Col2Im")
def col2im(d):
    kernel, sizes = window(d, d.pick(2, 2, 3))
    positions = _positions(d, kernel, sizes)
    d.dtype("T", lambda dtype: dtype.kind not in "bO")
    batch, channels = d.count(), d.integer(1, 3)
    d.data((batch, channels * math.prod(kernel), math.prod(positions)))
    d.give(sizes)
    d.give(kernel)

    def formula(x, *_):
        blocks = x.reshape(batch, channels, *kernel, *positions)
        image = np.zeros((batch, channels, *sizes), complex if x.dtype.kind == "c" else float)
        for tap, position in itertools.product(np.ndindex(*kernel), np.ndindex(*positions)):
            pixel = np.multiply(position, d["strides"] or 1) + np.multiply(tap, d["dilations"])
            pixel -= (d["pads"] or [0] * 3)[:3]
            if np.all((pixel >= 0) & (pixel < sizes)):
                image[..., *pixel] += blocks[..., *tap, *position]
        return image.astype(np.int64) if is_integer(x.dtype) else image

    if len(sizes) == 3 and d["dilations"]:  # ONNX Runtime misplaces these
        d.formula = formula

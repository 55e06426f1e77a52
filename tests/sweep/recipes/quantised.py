"""Quantised operators, and the packing of codes."""

import math

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.judges import exact, one_step
from tests.sweep.recipes.layers import matmul_shapes
from tests.sweep.recipes.windows import convolution_shapes
from tests.sweep.values import among, between, extreme, is_float, is_integer, normal

_SCALES = between(0.01, 0.1)


def _scale_shape(d, shape):
    """Draw a scale for the tensor, for each slice along an axis, or for each block."""
    if not d.has("axis") or not shape or d.chance(0.3):
        return ()
    axis = d.axis(len(shape))
    if not d.has("block_size") or shape[axis] < 5 or d.chance(0.2):
        return (shape[axis],)
    d.set(block_size=d.integer(2, 4))
    return (*shape[:axis], math.ceil(shape[axis] / d["block_size"]), *shape[axis + 1 :])


def _zero_point(d, shape):
    """Only narrow integers have a zero point other than zero."""
    d.data(shape, normal if is_integer(d.dtype()) and d.dtype() != np.int32 else among(0))


@recipe("QuantizeLinear", exact)
def quantize(d):
    # Powers of two divide exactly, so ties show how the result is rounded.
    x = d.data(d.shape(), normal, extreme if is_float(d.dtype()) else normal)
    shape = _scale_shape(d, x.shape)
    if d.version >= 23 and d.chance(0.8):
        d.types["T2"] = x.dtype
    d.data(shape, among(1, 2) if is_integer(d.dtype()) else among(2**-6, 0.25, 1, 2))
    output = d.dtype(d.schema.outputs[0].type_str)
    if d.wants(0.6 if d.has("output_dtype") or output == np.uint8 else 1):
        _zero_point(d, shape)
        d.option("output_dtype", output)
    else:
        d.set(output_dtype=output)
    d.flags("saturate")
    d.option("precision", np.dtype(np.float32))


@recipe("DequantizeLinear")
def dequantize(d):
    shape = _scale_shape(d, d.data(d.shape(), normal, extreme).shape)
    scale = d.data(shape, _SCALES)
    if d.wants():
        _zero_point(d, shape)
    if d.has("output_dtype") and (scale.itemsize == 1 or d.chance()):
        d.set(output_dtype=d.dtype("T3"))


@recipe("DynamicQuantizeLinear", one_step)
def dynamic_quantize(d):
    d.data(d.shape(), normal, extreme, between(1, 2), between(-2, -1), among(0))


@recipe("MatMulInteger ConvInteger", exact)
def integer_product(d):
    is_conv = d.op == "ConvInteger"
    left, right = convolution_shapes(d) if is_conv else matmul_shapes(d)
    d.data(left, extreme)
    d.data(right, between(0, 63))  # ONNX Runtime's sums of pairs saturate on some CPUs
    d.maybe((), extreme)
    channels = right[:1] if is_conv else right[1:] if len(right) == 2 else ()
    d.maybe(d.pick((), channels), between(0, 63))
    d.can_widen = False


@recipe("QLinearMatMul QLinearConv", one_step)
def linear_product(d):
    is_conv = d.op == "QLinearConv"
    left, right = convolution_shapes(d) if is_conv else matmul_shapes(d)
    channels = d.pick((), right[:1] if is_conv else right[1:] if len(right) == 2 else ())
    for name in ("T1", "T2", "T3"):
        d.dtype(name, is_integer if d.types or d.chance(0.9) else lambda _: True)
    if d.chance(0.7):
        d.types["T3"] = d.types["T1"]  # as ONNX Runtime demands
    for shape, scales, fill in ((left, (), extreme), (right, channels, between(0, 63))):
        d.data(shape, fill)
        d.data(scales, _SCALES)
        _zero_point(d, scales)
    d.data((), between(0.5, 2))
    _zero_point(d, ())
    d.maybe(right[:1], between(-500, 500))


def _packed(x, axis, radix, group, word):
    def padded(array, multiple):
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])

    digits = padded(np.moveaxis(x, axis, -1), group)
    *rows, count = digits.shape
    codes = digits.reshape(*rows, count // group, group) @ radix ** np.arange(group)
    bits = codes[..., None] >> np.arange((radix**group - 1).bit_length()) & 1
    stream = padded(bits.reshape(*rows, math.prod(bits.shape[-2:])), 8 * word.itemsize)
    return np.moveaxis(np.packbits(stream, -1, "little").copy().view(word), -1, axis)


@recipe("Pack Unpack", exact)
def pack(d):
    shape = list(d.shape(1, 3))
    axis = d.axis(len(shape))
    if d.chance():
        d.set(bits=d.integer(1, 8))
        radix, group = 2 ** d["bits"], 1
    else:
        radix, group = d.pick(2, 3, 5, 11), d.integer(1, 5)
        d.set(radix=radix, group_size=group)
    if d.op == "Pack":
        d.data(shape, between(0, radix - 1))
        d.option("output_type", d.dtype("TStorage"))
        word = np.dtype(d.attributes.get("output_type", np.uint8))
        d.formula = lambda x: _packed(x, axis, radix, group, word)
    else:
        count, bits = shape[axis], (radix**group - 1).bit_length()
        shape[axis] = math.ceil(math.ceil(count / group) * bits / (8 * d.dtype().itemsize))
        # Every group must be a valid code, which any bits are only for a power of two.
        d.data(shape, extreme if radix.bit_count() == 1 else between(0, 1))
        d.give(count)
    d.can_widen = False


@recipe("DequantizePacked")
def dequantize_packed(d):
    """Draw the format whose blocks are a float16 scale and 32 signed bytes."""
    rows, blocks = d.count(), d.integer(1, 2)
    scales = d.array((rows, blocks, 1), np.float16)
    codes = d.array((rows, blocks, 32), np.int8, extreme)
    d.give(np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], -1).ravel())
    d.set(format="gguf:q8_0", shape=[rows, 32 * blocks])
    d.option("output_dtype", d.dtype("T"))
    d.formula = lambda _: (scales.astype(np.float32) * codes).reshape(d["shape"])

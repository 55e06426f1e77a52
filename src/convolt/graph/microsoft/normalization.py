"""Layer normalisations. The simplified ones do not subtract the mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import onnx_ir as ir

from convolt.geometry import resolve_axis
from convolt.graph.microsoft.registry import expansion
from convolt.graph.writer import Omittable, Value, Writer, rank

_STANDARD_SINCE = 17
_FLOAT = ir.DataType.FLOAT


@expansion("LayerNormalization", domain="", before=_STANDARD_SINCE)
def layer_norm(
    w: Writer,
    x: Value,
    gain: Value,
    offset: Omittable,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Sequence[Value]:
    return _spelled_out(w, x, gain, offset, axis, epsilon, is_centred=True)


@expansion("SimplifiedLayerNormalization", domain="")
def simplified_layer_norm(
    w: Writer,
    x: Value,
    gain: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Sequence[Value]:
    y, _, inverse = _spelled_out(w, x, gain, None, axis, epsilon, is_centred=False)
    return y, inverse


@expansion("SkipLayerNormalization")
def skip_layer_norm(
    w: Writer,
    x: Value,
    skip: Value,
    gain: Value,
    offset: Omittable,
    bias: Omittable,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = _summed(w, x, skip, bias)
    _, *statistics = _spelled_out(w, total, gain, offset, -1, epsilon, is_centred=True)
    return normalised(w, total, gain, offset, epsilon), *statistics, total


@expansion("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    w: Writer, x: Value, skip: Value, gain: Value, bias: Omittable, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = _summed(w, x, skip, bias)
    return *_spelled_out(w, total, gain, None, -1, epsilon, is_centred=False), total


def normalised(w: Writer, x: Value, gain: Value, offset: Omittable, epsilon: float) -> Value:
    """Normalise the last axis, by one node where the opset has it."""
    if w.opset >= _STANDARD_SINCE:
        return w.op("LayerNormalization", x, gain, offset, epsilon=epsilon)
    return _spelled_out(w, x, gain, offset, -1, epsilon, is_centred=True)[0]


def _summed(w: Writer, x: Value, skip: Value, bias: Omittable) -> Value:
    # The bias belongs to the product that made x, and comes first as it did there.
    return w.op("Add", w.plus(x, bias), skip)


def _spelled_out(
    w: Writer,
    x: Value,
    gain: Value,
    offset: Omittable,
    axis: int,
    epsilon: float,
    *,
    is_centred: bool,
) -> tuple[Value, Value, Value]:
    """Return the result, the mean that was subtracted, and the inverse of the deviation."""
    if x.shape is not None or axis >= 0:
        axis = resolve_axis(axis, rank(x)) - rank(x)
    axes = range(axis, 0)
    # Squares overflow float16, and the usual epsilon is 0 there.
    wide = ir.DataType.DOUBLE if w.floats == ir.DataType.DOUBLE else _FLOAT
    x = w.op("Cast", x, to=wide)
    mean = w.reduce("ReduceMean", x, axes)
    centred = w.op("Sub", x, mean) if is_centred else x
    variance = w.reduce("ReduceMean", w.op("Mul", centred, centred), axes)
    inverse = w.op("Reciprocal", w.op("Sqrt", w.op("Add", variance, w.number(epsilon, wide))))
    y = w.op("Mul", w.op("Mul", centred, inverse), w.op("Cast", gain, to=wide))
    y = w.plus(y, offset and w.op("Cast", offset, to=wide))
    mean = mean if is_centred else w.op("Sub", inverse, inverse)
    return (
        w.op("Cast", y, to=gain.dtype or w.floats),
        w.op("Cast", mean, to=_FLOAT),
        w.op("Cast", inverse, to=_FLOAT),
    )

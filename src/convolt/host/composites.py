"""Operators whose function bodies in ONNX are wrong for some types, or need their inputs' ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from convolt.errors import ShapeError
from convolt.geometry import resolve_axes
from convolt.host.activations import swish
from convolt.host.arrays import Array, check_broadcast, expect_rank, expect_shape, filled, integers
from convolt.host.conv import conv
from convolt.host.indexing import gather
from convolt.host.movement import pad
from convolt.host.registry import host_operator


@host_operator("CenterCropPad", grows=True)
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    chosen = resolve_axes(range(x.ndim) if axes is None else axes, x.ndim)
    expect_shape("shape", shape, [len(chosen)])
    added = [size - x.shape[axis] for axis, size in zip(chosen, integers(shape), strict=True)]
    before = [count // 2 if count > 0 else -(-count // 2) for count in added]
    after = [count - first for count, first in zip(added, before, strict=True)]
    return pad(x, None, None, np.array(chosen), pads=before + after)


@host_operator("HideLater")
def hide_later(x: Array, rows: Array, columns: Array) -> Array:
    """Add minus infinity to each query's scores for later keys. It is convolt's own."""
    return x + np.where(columns > rows, -np.inf, 0).astype(x.dtype)


@host_operator("RotaryEmbedding", prefers_body=True)
def rotary_embedding(
    x: Array,
    cosines: Array,
    sines: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    expect_rank("X", x, 3, 4)
    if x.ndim == 3 and (num_heads < 1 or x.shape[2] % num_heads):
        raise ShapeError(f"{x.shape[2]} features cannot be divided into {num_heads} heads")
    result = np.array(x, order="C")
    heads = (
        result.swapaxes(1, 2)
        if x.ndim == 4
        else result.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads)
    )
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = (
        (table if positions is None else gather(table, positions))[..., None, :half]
        for table in (cosines, sines)
    )
    turned = heads[..., : 2 * half]
    first, second = (
        (turned[..., ::2], turned[..., 1::2]) if interleaved else np.split(turned, 2, -1)
    )
    check_broadcast(first, cos, sin)
    first[...], second[...] = cos * first - sin * second, sin * first + cos * second
    return result


@host_operator("CausalConvWithState", prefers_body=True)
def causal_conv(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    expect_rank("the input", x, 3, 3)
    expect_rank("the weights", filters, 3, 3)
    shape = (*x.shape[:2], (filters.shape[2] - 1) * dilation)
    expect_shape("past_state", past, shape)
    joined = np.concatenate([filled(shape, 0, x.dtype) if past is None else past, x], 2)
    y = conv(joined, filters, bias, dilations=[dilation], group=x.shape[1]) if x.size else x
    return y if activation == "none" else swish(y), joined[..., x.shape[2] :]

"""Attention for encoders. A key-value cache and rotary embeddings are refused."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.microsoft.dynamic import scaled_product
from convolt.graph.microsoft.masks import later, masked
from convolt.graph.microsoft.registry import expansion
from convolt.graph.writer import Omittable, Value, Writer, rank

_FLOAT = ir.DataType.FLOAT


def _attend(
    w: Writer,
    heads: Sequence[Value],
    mask: Omittable,
    score_bias: Omittable,
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: Literal[0, 1] = 0,
) -> Value:
    """Take query, key and value as [batch, heads, length, features]. Return the heads merged."""
    query, key, value = heads
    scores = w.op("MatMul", query, w.op("Transpose", key, perm=[0, 1, 3, 2]))
    usual = w.op("Reciprocal", w.op("Sqrt", w.op("Cast", w.size(query, 3), to=_FLOAT)))
    scores = w.op("Mul", scores, scale or w.op("Cast", usual, to=w.floats))
    lengths = w.size(query, 2), w.size(key, 2)
    penalty, lowest = None, float(w.floats.min)
    if mask is not None:
        hidden = masked(w, mask, w.size(query, 0), *lengths)
        penalty = w.where(hidden, max(mask_filter_value, lowest), 0.0)
    if unidirectional:
        penalty = w.where(later(w, *lengths), lowest, penalty or 0.0)
    scores = w.plus(w.plus(scores, score_bias), penalty)
    mixed = w.op("MatMul", w.op("Softmax", scores, axis=3), value)
    return w.op("Reshape", w.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


@expansion("Attention", forwards_to=_attend, refused_outputs=["present"])
def attention(
    w: Writer,
    x: Value,
    weights: Value,
    bias: Omittable,
    mask: Omittable,
    past: None,
    score_bias: Omittable,
    past_sequence_length: None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,  # matters only with do_rotary
    past_present_share_buffer: Literal[0] = 0,
    **options: Any,
) -> Value:
    projected = w.plus(w.op("MatMul", x, weights), bias)
    heads = _divided(w, projected, weights, num_heads, qkv_hidden_sizes)
    return _attend(w, heads, mask, score_bias, **options)


@expansion("QAttention", forwards_to=_attend, refused_outputs=["present"])
def quantized_attention(
    w: Writer,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Omittable,
    x_zero: Omittable,
    weight_zero: Omittable,
    past: None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    **options: Any,
) -> Value:
    projected = scaled_product(w, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend(w, _divided(w, projected, weights, num_heads, ()), mask, None, **options)


@expansion(
    "MultiHeadAttention",
    forwards_to=_attend,
    refused_outputs=["present_key", "present_value", "qk"],
)
def multi_head_attention(
    w: Writer,
    query: Value,
    key: Omittable,
    value: Omittable,
    bias: Omittable,
    mask: Omittable,
    score_bias: Omittable,
    past_key: None,
    past_value: None,
    past_sequence_length: None,
    cache_indirection: None,
    *,
    num_heads: int,
    **options: Any,
) -> Value:
    _check_heads(num_heads)
    split: list[Value] = []
    if key is None:
        parts = _unpacked(w, query, 3)
    elif value is None:
        parts = [query, *_unpacked(w, key, 2)]
    elif rank(key) == 4:  # these have their heads apart and their bias added
        parts, split = [query], [key, value]
    else:
        parts = [query, key, value]
    heads, start = [], None
    for part in parts:
        width = w.size(part, 2)
        own_bias = bias and w.op("Gather", bias, w.plus(w.positions(width), start))
        heads.append(_heads_apart(w, w.plus(part, own_bias), num_heads))
        start = w.plus(width, start)
    return _attend(w, heads + split, mask, score_bias, **options)


def _divided(
    w: Writer, projected: Value, weights: Value, num_heads: int, widths: Sequence[int]
) -> list[Value]:
    """Return the heads of query, key and value, which lie side by side."""
    _check_heads(num_heads)
    total = weights.shape[1] if weights.shape is not None and len(weights.shape) == 2 else None
    if not widths and not isinstance(total, int):
        raise ModelError("the weights must be a matrix of fixed width, or qkv_hidden_sizes given")
    if isinstance(total, int):
        widths = widths or [total // 3] * 3
        if sum(widths) != total:
            raise ModelError(f"the weights' {total} columns cannot be divided into {list(widths)}")
    if len(widths) != 3 or widths[0] != widths[1] or any(n < 1 or n % num_heads for n in widths):
        raise ModelError(
            f"query, key and value have the widths {list(widths)}; there must be three, the first "
            f"two equal, and all multiples of num_heads, which is {num_heads}"
        )
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [_heads_apart(w, w.slice(projected, 2, *bound), num_heads) for bound in bounds]


def _unpacked(w: Writer, packed: Value, count: int) -> list[Value]:
    """Take [batch, length, heads, count, features] apart."""
    if rank(packed) != 5:
        raise ModelError(f"{packed.name!r} must have 5 axes to hold the inputs that are omitted")
    return [w.op("Reshape", w.pick(packed, 3, index), [0, 0, -1]) for index in range(count)]


def _heads_apart(w: Writer, x: Value, num_heads: int) -> Value:
    return w.op("Transpose", w.op("Reshape", x, [0, 0, num_heads, -1]), perm=[0, 2, 1, 3])


def _check_heads(num_heads: int) -> None:
    if num_heads < 1:
        raise ModelError(f"num_heads must be at least 1, got {num_heads}")

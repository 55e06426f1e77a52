"""Attention and rotary embeddings."""

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.values import between


@recipe("Attention")
def attention(d):
    batch, queries, keys, width, value_width = d.integers(5, 1, 4)
    key_heads = d.integer(1, 2)
    query_heads = key_heads * d.integer(1, 2)
    is_packed, past = d.chance(), d.pick(0, d.integer(1, 3))
    d.types["T2"] = d.dtype()
    for heads, length, size in (
        (query_heads, queries, width),
        (key_heads, keys, width),
        (key_heads, keys, value_width),
    ):
        d.data((batch, length, heads * size) if is_packed else (batch, heads, length, size))
    if is_packed:
        d.set(q_num_heads=query_heads, kv_num_heads=key_heads)
    if d.wants():
        d.types["U"] = d.pick(np.dtype(bool), d.x.dtype)
        mask = d.data((*d.broadcastable((batch, query_heads)), queries, past + keys))
        mask[..., 0] = 1  # ONNX Runtime does not zero a row that only with causality is all masked
    for size in (width, value_width):
        if d.wants(bool(past)):
            d.data((batch, key_heads, past, size))
    if not past:
        d.maybe([batch], between(1, keys))
    d.outputs[1:3] = [bool(past)] * 2
    d.flags("is_causal")
    d.option("scale", 0.3, 1.0)
    d.option("softcap", 0.0, 1.5)
    d.option("qk_matmul_output_mode", 0, 1, 2, 3)
    d.option("softmax_precision", np.dtype(np.float32), np.dtype(np.float64))
    d.option("left_window_size", -1, 0, 2)
    d.option("right_window_size", -1, 0, 0 if d["is_causal"] else 1)


@recipe("LinearAttention")
def linear_attention(d):
    batch, steps, width, value_width = d.integers(4, 1, 4)
    key_heads, repeats = d.integers(2, 1, 2)
    value_heads = d.option("v_num_heads", 0, key_heads * repeats) or key_heads
    query_heads = key_heads if d["v_num_heads"] else key_heads * repeats
    d.set(q_num_heads=query_heads, kv_num_heads=key_heads)
    d.types["S"] = d.dtype()
    for size in (query_heads * width, key_heads * width, value_heads * value_width):
        d.data((batch, steps, size), between(-1, 1))
    d.maybe((batch, value_heads, width, value_width))
    rule = d.option("update_rule", "linear", "gated", "delta", "gated_delta")
    if d.wants("gated" in rule):
        d.data((batch, steps, value_heads * d.pick(1, width)), between(-1, 0))
    if d.wants("delta" in rule):
        d.data((batch, steps, d.pick(1, value_heads)), between(0, 1))
    d.option("scale", 0.0, 0.5)
    d.option("chunk_size", 1, 2, 64)


@recipe("RotaryEmbedding")
def rotary_embedding(d):
    batch, heads, length, pairs = d.integers(4, 1, 4)
    if d.chance():
        d.data((batch, heads, length, 2 * pairs))
    else:
        d.data((batch, length, heads * 2 * pairs))
        d.set(num_heads=heads)
    pairs = d.option("rotary_embedding_dim", 0, 2 * d.integer(1, pairs)) // 2 or pairs
    has_positions = d.chance()
    for _ in ("cos", "sin"):
        d.data((6, pairs) if has_positions else (batch, length, pairs), between(-1, 1))
    if has_positions:
        d.data((batch, length), between(0, 5))
    d.flags("interleaved")

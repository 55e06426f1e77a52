"""The first layer of BERT and its kin: embeddings of words, positions and segments, normalised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.microsoft.integers import dequantize
from convolt.graph.microsoft.normalization import normalised
from convolt.graph.microsoft.registry import expansion
from convolt.graph.writer import Omittable, Value, Writer


@expansion("EmbedLayerNormalization")
def embed_layer_norm(
    w: Writer,
    ids: Value,
    segment_ids: Omittable,
    words: Value,
    positions: Value,
    segments: Omittable,
    gain: Value,
    offset: Value,
    mask: Omittable,
    position_ids: Omittable,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,  # tells a GPU's kernel whether anything reads the lengths
) -> Sequence[Value]:
    rows = _looked_up(w, ids, position_ids, segment_ids, words, positions, segments)
    total = _sum(w, rows)
    return normalised(w, total, gain, offset, epsilon), _lengths(w, ids, mask), total


@expansion("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    w: Writer,
    ids: Value,
    segment_ids: Omittable,
    words: Value,
    positions: Value,
    segments: Omittable,
    gain: Value,
    offset: Value,
    mask: Omittable,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Omittable,
    gain_scale: Value,
    offset_scale: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Omittable,
    gain_zero: Value,
    offset_zero: Value,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> Sequence[Value]:
    rows = _looked_up(w, ids, None, segment_ids, words, positions, segments)
    parameters: list[tuple[Value, Omittable]] = [
        (word_scale, word_zero),
        (position_scale, position_zero),
    ]
    if segment_scale is not None:
        parameters.append((segment_scale, segment_zero))
    if len(rows) > len(parameters):
        raise ModelError("the segments' embedding needs a scale")
    total = _sum(w, [dequantize(w, x, *pair) for x, pair in zip(rows, parameters, strict=False)])
    gain = dequantize(w, gain, gain_scale, gain_zero)
    offset = dequantize(w, offset, offset_scale, offset_zero)
    return normalised(w, total, gain, offset, epsilon), _lengths(w, ids, mask)


def _looked_up(
    w: Writer,
    ids: Value,
    position_ids: Omittable,
    segment_ids: Omittable,
    words: Value,
    positions: Value,
    segments: Omittable,
) -> list[Value]:
    if (segment_ids is None) != (segments is None):
        raise ModelError("segment_ids and the segments' embedding must be given together")
    position_ids = position_ids or w.positions(w.size(ids, 1))
    tables = (words, ids), (positions, position_ids), (segments, segment_ids)
    return [w.op("Gather", table, indices) for table, indices in tables if table is not None]


def _sum(w: Writer, rows: Sequence[Value]) -> Value:
    return w.plus(w.op("Add", rows[0], rows[1]), rows[2] if len(rows) > 2 else None)


def _lengths(w: Writer, ids: Value, mask: Omittable) -> Value:
    """Count the ones in each row of the mask. Without a mask, the counts are 0."""
    if mask is None:
        flags = w.op("Sub", ids, ids)
    else:
        flags = w.op("Equal", mask, w.number(1, ir.DataType.INT32))
    counts = w.reduce("ReduceSum", w.op("Cast", flags, to=ir.DataType.FLOAT), [1], keepdims=0)
    return w.op("Cast", counts, to=ir.DataType.INT32, is_integral=True)

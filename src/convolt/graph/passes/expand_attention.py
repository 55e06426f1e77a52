"""Spell the Attention operator without the table of zeros to which ONNX's body adds any mask."""

from __future__ import annotations

import math

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import FLOATS, attributes, is_op
from convolt.graph.rules import Verdict
from convolt.graph.writer import Value, Writer

_UNUSED = {
    "softcap": 0,
    "left_window_size": -1,
    "right_window_size": -1,
    "softmax_precision": ir.DataType.FLOAT,
}
_KNOWN = {*_UNUSED, "is_causal", "scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode"}


def expand_attention(node: ir.Node, facts: Facts) -> Verdict:
    """Expand attention that is plain, masked or causal, so that memory grows with the tokens.

    Caches, windows, capped scores, shared heads, further outputs, and a mask that is also causal or
    may be too short are left to `expand_composites`.
    """
    if not is_op(node, "Attention"):
        return None
    options, (query, key, value, mask, *rest) = attributes(node), (*node.inputs, None)
    is_plain = all(options.get(name, unused) == unused for name, unused in _UNUSED.items())
    if not (is_plain and _KNOWN.issuperset(options)) or any(x is not None for x in rest):
        return None
    if query is None or key is None or value is None or any(x.name for x in node.outputs[1:]):
        return None
    sizes = [facts.sizes(x) or [] for x in (query, key, value)]
    if {len(x) for x in sizes} not in ({3}, {4}) or not {query.dtype, value.dtype} <= FLOATS:
        return None
    is_packed = len(sizes[0]) == 3
    counts = [options.get(name) for name in ("q_num_heads", "kv_num_heads")]
    heads, *others = counts if is_packed else [x[1] for x in sizes]
    width = sizes[0][-1]
    if not (isinstance(heads, int) and heads > 0 and isinstance(width, int) and width > 0):
        return None
    if set(others) != {heads} or query.dtype != value.dtype or (is_packed and width % heads):
        return None
    is_causal = options.get("is_causal", 0)
    if is_causal not in (0, 1):
        return None
    if mask is not None and not (
        not is_causal
        and mask.dtype in (ir.DataType.BOOL, query.dtype)
        and (facts.sizes(mask) or [])[-1:] == sizes[1][-2:-1]
    ):
        return None
    w = Writer(node, facts.opsets[""], query.dtype or ir.DataType.FLOAT)
    factors = [query, key, value]
    if is_packed:
        factors = [_swapped(w, w.op("Reshape", x, [0, 0, heads, -1])) for x in factors]
    scale = options.get("scale", 1 / math.sqrt(width // heads if is_packed else width))
    result = _attended(w, factors, mask, scale, is_causal=is_causal)
    return w.replacement(
        [w.op("Reshape", _swapped(w, result), [0, 0, -1]) if is_packed else result]
    )


def _attended(
    w: Writer, factors: list[Value], mask: Value | None, scale: float, *, is_causal: bool
) -> Value:
    """A row whose mask hides every key gives zeros."""
    query, key, value = factors
    scores = w.op("MatMul", w.op("Mul", query, scale), w.op("Transpose", key, perm=[0, 1, 3, 2]))
    if is_causal:
        rows, columns = (
            w.op("Cast", w.positions(w.size(x, 2)), to=ir.DataType.INT32) for x in (query, key)
        )
        scores = w.own("HideLater", scores, w.op("Unsqueeze", rows, [1]), columns)
    if mask is None:
        return w.op("MatMul", w.op("Softmax", scores), value)
    bias = w.where(mask, 0.0, -math.inf) if mask.dtype == ir.DataType.BOOL else mask
    is_hidden = w.op("Equal", w.reduce("ReduceMax", bias, [-1]), -math.inf)
    weights = w.op("Softmax", w.op("Add", scores, bias))
    return w.op("MatMul", w.where(is_hidden, 0.0, weights), value)


def _swapped(w: Writer, x: Value) -> Value:
    return w.op("Transpose", x, perm=[0, 2, 1, 3])

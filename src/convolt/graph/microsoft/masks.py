"""The forms of an attention mask, as flags of the keys that each query may not see.

Flags broadcast to [batch, heads, queries, keys]. Old opsets compare only floats.
"""

from __future__ import annotations

import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.writer import Value, Writer, rank

_FLOAT = ir.DataType.FLOAT


def masked(w: Writer, mask: Value, batch: Value, queries: Value, keys: Value) -> Value:
    """Take a vector of lengths, or an array that is 0 for a hidden key. The others are sizes."""
    if not 1 <= rank(mask) <= 4:
        raise ModelError(f"the mask must have 1 to 4 axes, got {rank(mask)}")
    numbers = w.op("Cast", mask, to=_FLOAT)
    if rank(mask) == 1:
        return _outside_spans(w, numbers, batch, keys)
    if rank(mask) == 2:
        numbers = w.op("Reshape", numbers, [0, 1, 1, -1])
    elif rank(mask) == 3:
        numbers = w.op("Transpose", w.op("Reshape", numbers, [0, 0, 1, -1]), perm=[0, 2, 1, 3])
    else:  # it is made for the longest sequence
        numbers = w.op("Gather", numbers, w.positions(queries), axis=2)
        numbers = w.op("Gather", numbers, w.positions(keys), axis=3)
    return w.op("Less", numbers, w.number(1, _FLOAT))


def later(w: Writer, queries: Value, keys: Value) -> Value:
    """Flag the keys that come after their query."""
    return w.op("Greater", _counting(w, keys), w.op("Reshape", _counting(w, queries), [-1, 1]))


def _outside_spans(w: Writer, numbers: Value, batch: Value, keys: Value) -> Value:
    """The vector begins with each row's end. If it is just twice that long, the starts follow."""
    rows, places = w.positions(batch), _counting(w, keys)
    has_starts = w.op("Equal", w.size(numbers, 0), w.op("Add", batch, batch))
    skipped = w.op("Mul", batch, w.op("Cast", has_starts, to=ir.DataType.INT64))
    ends, starts = (
        w.op("Reshape", w.op("Gather", numbers, indices), [-1, 1, 1, 1])
        for indices in (rows, w.op("Add", rows, skipped))
    )
    is_early = w.op("And", w.op("Less", places, starts), has_starts)
    return w.op("Or", is_early, w.op("Not", w.op("Less", places, ends)))


def _counting(w: Writer, count: Value) -> Value:
    return w.op("Cast", w.positions(count), to=_FLOAT)

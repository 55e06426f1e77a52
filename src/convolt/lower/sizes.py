"""Arithmetic on shapes while a part is recorded, when some of the sizes are symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convolt.codegen import INT32, INT64
from convolt.graph.evaluation import HostNode
from convolt.graph.nodes import is_op
from convolt.plan.values import Sizes, Static, integers, static_integers
from convolt.symbols import EscapeError, least, most

_MOST_SIZES = 32

_FIRST = slice(1)
_MOVED_INPUTS = {
    **dict.fromkeys(("Gather", "Identity", "Reshape", "Slice", "Split"), _FIRST),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _FIRST),
    "Concat": slice(None),
    "Where": slice(1, None),
}


def _of_naturals(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    """For other integers, ONNX does not round as Python does."""

    def checked(x: int, y: int) -> int:
        if x < 0 or y <= 0:
            raise EscapeError
        return function(x, y)

    return checked


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Cast": lambda x: x,
    "Div": _of_naturals(operator.floordiv),
    "Equal": operator.eq,
    "Greater": operator.gt,
    "Less": operator.lt,
    "Max": most,
    "Min": least,
    "Mod": _of_naturals(operator.mod),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}


def are_sizes(shape: Sequence[object], dtype: object) -> bool:
    """Return whether a static value is a few integers in a row."""
    is_short = all(isinstance(size, int) and size <= _MOST_SIZES for size in shape)
    return len(shape) <= 1 and is_short and dtype in (INT32, INT64)


def evaluate(host: HostNode, arrays: Sequence[Any]) -> list[Static]:
    """Return what a node gives on static values."""
    if not any([type(x) is Sizes for x in arrays]):
        # Copies have the strides of those that are made from symbols.
        return [x.copy() if are_sizes(x.shape, x.dtype) else x for x in host(arrays)]
    given = dict(zip(host.inputs, arrays, strict=True))
    inputs = [given[value] for value in host.node.inputs if value is not None]
    if is_op(host.node, *_MOVED_INPUTS):
        return _moved(host, given)
    if not (is_op(host.node, *_ARITHMETIC) and all(are_sizes(x.shape, x.dtype) for x in inputs)):
        raise EscapeError
    (model,) = host([np.ones(x.shape, x.dtype) for x in arrays])
    columns = [integers(x) * (model.size if x.shape in ((), (1,)) else 1) for x in inputs]
    items = list(map(_ARITHMETIC[host.node.op_type], *columns))
    if model.dtype != bool:
        bounds = np.iinfo(model.dtype) if are_sizes(model.shape, model.dtype) else None
        if bounds is None or not all(bounds.min <= item <= bounds.max for item in items):
            raise EscapeError
    return [static_integers(items, model.shape, model.dtype)]


def _moved(host: HostNode, given: dict[Any, Any]) -> list[Static]:
    """Let the node move the items' numbers, and look those up."""
    inputs, items = list(host.node.inputs), list[int]()
    positions = range(len(inputs))[_MOVED_INPUTS[host.node.op_type]]
    others = [value for position, value in enumerate(inputs) if position not in positions]
    moved = dict.fromkeys(inputs[position] for position in positions)
    if any(value and (value in moved or type(given[value]) is Sizes) for value in others):
        raise EscapeError
    for value in moved:
        x, start = given[value], len(items)
        items += integers(x)
        given[value] = np.arange(start, len(items), dtype=x.dtype).reshape(x.shape)
    results = host(list(given.values()))
    if not all(are_sizes(x.shape, x.dtype) for x in results):
        raise EscapeError
    return [static_integers([items[i] for i in integers(x)], x.shape, x.dtype) for x in results]

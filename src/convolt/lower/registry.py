"""Which nodes have kernels: the table of lowerings."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, TypeVar

import numpy as np
import onnx_ir as ir

from convolt.graph.nodes import FLOATS, NUMBERS, OWN_DOMAIN, attributes
from convolt.host.registry import keywords_of
from convolt.plan.values import Planned, Static, Unwritten
from convolt.runtime import Tensor

Constant = Annotated[Tensor, "known when planning"]

_Results = Planned | Unwritten | list[Planned]
_Lower = TypeVar("_Lower", bound=Callable[..., _Results])
Condition = Callable[[ir.Node], bool]


@dataclass(frozen=True)
class Lowering:
    """A function `(builder, *inputs, **attributes)` that emits the steps of an operator.

    Its signature says what it supports. A node with any other attribute does not reach it. An input
    annotated `Static` arrives as an array, and one annotated `Constant` as a tensor, whatever it
    takes. `output_count` may be asked for. If it may return `Unwritten`, it takes an epilogue.
    """

    lower: Callable[..., _Results]
    opsets: range
    dtypes: frozenset[ir.DataType]
    has_epilogue: bool
    condition: Condition
    keywords: frozenset[str]
    static_inputs: Mapping[int, type]

    def accepts(self, node: ir.Node, opset: int) -> bool:
        return (
            opset in self.opsets
            and all(_is_tensor_of(value, self.dtypes) for value in node.inputs[:1])
            and all(_is_tensor_of(value, NUMBERS) for value in (*node.inputs, *node.outputs))
            and self.keywords.issuperset(attributes(node))
            and self.condition(node)
        )


LOWERINGS: dict[str, list[Lowering]] = {}


def has_one_output(node: ir.Node) -> bool:
    return len(node.outputs) == 1


def lowering(
    *op_types: str,
    since: int = 1,
    before: int = 1000,
    dtypes: frozenset[ir.DataType] = FLOATS,
    condition: Condition = has_one_output,
    forwards_to: Callable[..., object] | None = None,
) -> Callable[[_Lower], _Lower]:
    """Register a lowering for some opsets, and for the types of the first input.

    If it hands its attributes on to another function, the keywords of that one count too.
    """

    def register(lower: _Lower) -> _Lower:
        signature = inspect.signature(lower, eval_str=True)
        _, *parameters = signature.parameters.values()
        has_epilogue = Unwritten in (
            returned := signature.return_annotation,
            *typing.get_args(returned),
        )
        keywords = frozenset(keywords_of(forwards_to, lower))
        static = {
            position: kind
            for position, parameter in enumerate(parameters)
            for annotation, kind in ((Static, np.ndarray), (Constant, Tensor))
            if parameter.annotation in (annotation, annotation | None)
        }
        entry = Lowering(
            lower, range(since, before), dtypes, has_epilogue, condition, keywords, static
        )
        for op_type in op_types:
            LOWERINGS.setdefault(op_type, []).append(entry)
        return lower

    return register


def find_lowering(node: ir.Node, opset: int) -> Lowering | None:
    candidates = LOWERINGS.get(node.op_type, ()) if node.domain in ("", OWN_DOMAIN) else ()
    return next((entry for entry in candidates if entry.accepts(node, opset)), None)


def _is_tensor_of(value: ir.Value | None, dtypes: frozenset[ir.DataType]) -> bool:
    if value is None or not value.name:
        return True  # omitted
    return isinstance(value.type, ir.TensorType) and value.dtype in dtypes

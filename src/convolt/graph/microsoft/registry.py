"""The table of expansions, and the check of a node against one."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from convolt.errors import ModelError
from convolt.graph.nodes import attributes
from convolt.host.registry import check_attributes, keywords_of

DOMAIN = "com.microsoft"

_Write = TypeVar("_Write", bound=Callable[..., ir.Value | Sequence[ir.Value]])


@dataclass(frozen=True)
class Expansion:
    """A function `(writer, *inputs, **attributes)` that returns a result, or several.

    Its signature says what it supports. An input annotated `None` is one that it refuses, and a
    `Literal` lists an attribute's values.
    """

    write: Callable[..., ir.Value | Sequence[ir.Value]]
    before: int
    """The opset from which ONNX has the operator itself."""
    forwards_to: Callable[..., Any] | None
    """The function that gets its `**attributes`, and whose keywords count too."""
    refused_outputs: Sequence[str]
    """The names of those after the last that it gives."""

    def arguments(self, node: ir.Node) -> list[ir.Value | None]:
        """Return a node's inputs, with None for the omitted. Refuse what is not supported."""
        _, *parameters = inspect.signature(self.write, eval_str=True).parameters.values()
        self._check_attributes(attributes(node))
        named = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        inputs = [*node.inputs, *[None] * (len(named) - len(node.inputs))]
        if len(inputs) > len(named) and all(p.kind != p.VAR_POSITIONAL for p in parameters):
            raise ModelError(f"it takes at most {len(named)} inputs, got {len(inputs)}")
        for position, (formal, value) in enumerate(zip(named, inputs, strict=False)):
            if value is None and formal.annotation is ir.Value:
                raise ModelError(f"its input {position} ({formal.name}) is missing")
            if value is not None and formal.annotation is None:
                raise ModelError(f"its input {position} ({formal.name}) is not supported")
        return inputs

    def _check_attributes(self, given: Mapping[str, Any]) -> None:
        keywords = keywords_of(self.forwards_to, self.write)
        check_attributes({name: p.annotation for name, p in keywords.items()}, given)
        for name, formal in keywords.items():
            if name not in given and formal.default is formal.empty:
                raise ModelError(f"the attribute {name!r} is missing")
            if name in given and not _fits(given[name], formal.annotation):
                raise ModelError(f"the attribute {name!r} has the wrong type: {given[name]!r}")


EXPANSIONS: dict[tuple[str, str], Expansion] = {}
"""By domain and name."""


def expansion(
    *op_types: str,
    domain: str = DOMAIN,
    before: int = 1000,
    forwards_to: Callable[..., Any] | None = None,
    refused_outputs: Sequence[str] = (),
) -> Callable[[_Write], _Write]:
    def register(write: _Write) -> _Write:
        for op_type in op_types:
            EXPANSIONS[domain, op_type] = Expansion(write, before, forwards_to, refused_outputs)
        return write

    return register


def is_microsoft(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Return whether a node has an expansion. Two such operators sit in the standard domain."""
    entry = EXPANSIONS.get((node.domain, node.op_type))
    return entry is not None and opsets.get("", 0) < entry.before


def advice_on(unknown: Collection[str]) -> str:
    """Return what to add to a list of unknown operators, which are named with their domains."""
    if not any(name.startswith((f"{DOMAIN}.nchwc.", "com.ms.internal.")) for name in unknown):
        return ""
    return (
        ". ONNX Runtime saved this file in a layout for one kind of CPU. Use the original model, "
        "or save it again with graph_optimization_level = ORT_ENABLE_EXTENDED"
    )


def _fits(value: Any, annotation: Any) -> bool:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return isinstance(value, annotation)
    if origin is Sequence:
        return isinstance(value, tuple) and all(_fits(item, members[0]) for item in value)
    return origin is typing.Literal or any(_fits(value, member) for member in members)

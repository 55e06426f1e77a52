"""The table of host operators."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from convolt.errors import ModelError

_Compute = TypeVar("_Compute", bound=Callable[..., Any])


@dataclass(frozen=True)
class HostOperator:
    """A function `(*inputs, **attributes)` that returns a result, or a tuple of several.

    A tensor is an array, a sequence is a list, and what is omitted or empty is None. Floats of 16
    bits arrive as float32, and results are converted to their declared types. Inputs are never
    written, and results may be views of them.

    The keywords are the attributes that it supports, and a `Literal` lists an attribute's values.
    These may be asked for too: `output_count`, `input_type` and `result_type` (the declared dtypes
    of the first input and output), and `rng` (the node's random state, from its `seed`).
    """

    compute: Callable[..., Any]
    opsets: range
    grows: bool
    """Whether small inputs can ask for a large result."""
    prefers_body: bool
    """Whether it serves only the nodes that cannot be expanded from ONNX's function body."""
    forwards_to: Callable[..., Any] | None
    """The function that gets its `**attributes`, and whose keywords count too."""
    checked_by: Callable[..., Any] | None
    """A function of the attributes alone, which raises if they make no sense together."""

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """The annotation of each keyword."""
        parameters = keywords_of(self.forwards_to, self.compute)
        return {name: parameter.annotation for name, parameter in parameters.items()}

    def check(self, attributes: Mapping[str, Any]) -> None:
        check_attributes(self.keywords, attributes)
        if self.checked_by is not None:
            self.checked_by(**attributes)


def keywords_of(*functions: Callable[..., Any] | None) -> dict[str, inspect.Parameter]:
    signatures = [inspect.signature(f, eval_str=True) for f in functions if f is not None]
    parameters = [p for signature in signatures for p in signature.parameters.values()]
    return {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}


def check_attributes(annotations: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Refuse what a signature does not list."""
    for name, value in attributes.items():
        if name not in annotations:
            raise ModelError(f"the attribute {name!r} is not supported")
        if typing.get_origin(annotations[name]) is Literal:
            choices = typing.get_args(annotations[name])
            if value not in choices:
                listed = ", ".join(map(str, choices))
                raise ModelError(f"{name} must be one of {listed}, got {value!r}")


HOST_OPERATORS: dict[tuple[str, str], list[HostOperator]] = {}
"""By domain and name."""


def host_operator(
    *op_types: str,
    since: int = 1,
    before: int = 1000,
    domain: str = "",
    grows: bool = False,
    prefers_body: bool = False,
    forwards_to: Callable[..., Any] | None = None,
    checked_by: Callable[..., Any] | None = None,
) -> Callable[[_Compute], _Compute]:
    """Register a function for some opsets."""

    def register(compute: _Compute) -> _Compute:
        entry = HostOperator(
            compute, range(since, before), grows, prefers_body, forwards_to, checked_by
        )
        for op_type in op_types:
            HOST_OPERATORS.setdefault((domain, op_type), []).append(entry)
        return compute

    return register


def find_host_operator(domain: str, op_type: str, opset: int) -> HostOperator | None:
    candidates = HOST_OPERATORS.get((domain, op_type), ())
    return next((entry for entry in candidates if opset in entry.opsets), None)

"""What a rewrite is: a named function that looks at one node and proposes, declines or passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.infer import Facts


@dataclass(frozen=True)
class Replace:
    """Values to stand for the node's outputs, and the new nodes that compute them."""

    values: Sequence[ir.Value]
    nodes: Sequence[ir.Node] = ()

    @staticmethod
    def by(node: ir.Node) -> Replace:
        return Replace(node.outputs, [node])


@dataclass(frozen=True)
class Declined:
    """A near match that must be left alone."""

    reason: str


Verdict = Replace | Declined | None
Rule = Callable[[ir.Node, Facts], Verdict]
"""A rule's name is its function's. It never edits the graph: only the driver does."""


def new_constant(array: NDArray[Any]) -> ir.Value:
    """Return a value that the driver will name and register as an initializer."""
    tensor = ir.tensor(array)
    return ir.Value(
        type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor
    )

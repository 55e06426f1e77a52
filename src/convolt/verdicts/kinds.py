"""What, in a model's graph, lets two sound engines disagree."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from convolt.graph.nodes import attributes, constant, nested_nodes, reads
from convolt.precision import FULL


class Arithmetic(NamedTuple):
    """How coarsely a model computes. The figures are shares of a result's or an input's size."""

    name: str
    noise: float
    """The error that rounding may cause, even where the peer's runs do not show it."""
    nudge: float
    """A change of the input that is too small to matter, but makes roundings fall otherwise."""
    row_error: float
    """How far apart two rows of a detector may lie, and be the same row."""


FLOAT32 = Arithmetic("float32", noise=0.0, nudge=1e-5, row_error=1e-3)
ROUNDED = Arithmetic("fast", noise=2.0**-9, nudge=2.0**-12, row_error=1e-2)
FLOAT16 = Arithmetic("float16", noise=2.0**-9, nudge=2.0**-10, row_error=1e-2)
QUANTISED = Arithmetic("quantised", noise=2.0**-7, nudge=2.0**-9, row_error=5e-2)

_QUANTISING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
_SELECTING = ("TopK", "NonMaxSuppression", "NonZero", "Compress")


@dataclass(frozen=True)
class Kind:
    arithmetic: Arithmetic = FLOAT32
    selected: frozenset[int] = frozenset()
    """The positions of the outputs that depend on a choice of rows."""
    labelled: frozenset[int] = frozenset()
    """Those that depend on ArgMax or ArgMin."""


def kind_of(model: ir.Model, precision: str = FULL) -> Kind:
    """Take a loaded model. Weights that are only stored in a narrow type leave it float32."""
    working = [node for node in model.graph.all_nodes() if not _is_on_constants(node)]
    arithmetic = FLOAT32 if precision == FULL else ROUNDED
    if any(node.op_type.startswith(_QUANTISING) for node in working):
        arithmetic = QUANTISED
    elif any(map(_has_halves, working)):
        arithmetic = FLOAT16
    return Kind(
        arithmetic,
        _outputs_after(model.graph, lambda node: node.op_type in _SELECTING),
        _outputs_after(model.graph, lambda node: node.op_type in ("ArgMax", "ArgMin")),
    )


def _is_on_constants(node: ir.Node) -> bool:
    return all(constant(value) is not None for value in reads(node))


def _has_halves(node: ir.Node) -> bool:
    types = [value.dtype for value in reads(node) if value.producer() is None]
    return ir.DataType.FLOAT16 in (*types, attributes(node).get("to"))


def _outputs_after(graph: ir.Graph, is_source: Callable[[ir.Node], bool]) -> frozenset[int]:
    reached: set[ir.Value] = set()
    for node in graph:
        if any(map(is_source, (node, *nested_nodes(node)))) or not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return frozenset(index for index, value in enumerate(graph.outputs) if value in reached)

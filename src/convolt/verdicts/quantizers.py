"""Nudge a model from within, where its quantisers follow from inputs that cannot be nudged.

Tokens are such inputs. One value that rounds the other way changes all the layers after it, so the
peer's plain runs may agree closely and still lie far from those of a sound engine.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from convolt.graph.nodes import reads

_ROUNDING_FIRST_INPUT = ("QuantizeLinear", "DynamicQuantize")


def with_nudged_quantizers(
    source: Path | bytes, nudged_inputs: frozenset[str], share: float
) -> bytes | None:
    """Return a model that nudges, anew in each run, the quantisers that only other inputs reach.

    Return None if it has none. The file is read as it is, so that no fault of convolt's enters.
    """
    proto = onnx.load(source) if isinstance(source, Path) else onnx.load_from_string(source)
    model = ir.serde.deserialize_model(proto)
    fed = [value for value in model.graph.inputs if not value.is_initializer()]
    steady = _reached(model.graph, fed)
    steady -= _reached(model.graph, (value for value in fed if value.name in nudged_inputs))
    quantizers = [
        node
        for node in model.graph.all_nodes()
        if node.op_type.startswith(_ROUNDING_FIRST_INPUT) and node.inputs[0] in steady
    ]
    for number, node in enumerate(quantizers):
        bounds = {"low": 1 - share, "high": 1 + share, "seed": float(number)}
        factors = ir.node("RandomUniformLike", node.inputs[:1], bounds)
        product = ir.node("Mul", [node.inputs[0], *factors.outputs])
        for added in (factors, product):
            added.name = added.outputs[0].name = f"convolt_nudge_{number}_{added.op_type}"
        node.prepend([factors, product])
        node.replace_input_with(0, product.outputs[0])
    return ir.serde.serialize_model(model).SerializeToString() if quantizers else None


def _reached(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    reached = set(sources)
    for node in graph.all_nodes():
        if not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached

"""The driver that applies rules, in one sweep from the inputs to the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import describe, nested_nodes
from convolt.graph.passes import RULES
from convolt.graph.rules import Declined, Replace, Rule


@dataclass(frozen=True)
class Decision:
    """A rewrite that was made or, with a reason, declined."""

    rule: str
    node: str
    reason: str | None = None


def rewrite(model: ir.Model, rules: Sequence[Rule] = RULES) -> list[Decision]:
    """Infer shapes and rewrite the model in place.

    A rule looks back from the last node of its pattern, so it sees producers in their final form.
    New nodes go after the old one, where the sweep meets them next.
    """
    facts, editor = Facts(model), _Editor(model.graph)
    decisions = []
    for node in model.graph:
        facts.infer(node)
        for rule in rules:
            verdict = rule(node, facts)
            if isinstance(verdict, Declined):
                decisions.append(Decision(rule.__name__, describe(node), verdict.reason))
            elif verdict is not None:
                decisions.append(Decision(rule.__name__, describe(node)))
                editor.replace(node, verdict)
                break
    return decisions


class _Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        taken = set(ir.convenience.create_value_mapping(graph))
        candidates = (f"folded_{number}" for number in itertools.count())
        self._names = (name for name in candidates if name not in taken)

    def replace(self, node: ir.Node, replacement: Replace) -> None:
        graph, nodes = self._graph, list(replacement.nodes)
        for value in (
            *replacement.values,
            *(v for new in nodes for v in (*new.inputs, *new.outputs)),
        ):
            if value is not None and value.name is None:
                value.name = next(self._names)
                if value.const_value is not None:
                    graph.register_initializer(value)
        for new in nodes:
            new.name = new.name or node.name
            graph.opset_imports.setdefault(new.domain, 1)
        graph.insert_after(node, nodes)
        for old, value in zip(node.outputs, replacement.values, strict=False):
            if old.is_graph_output() or value.producer() in nodes:
                # Outputs keep their names. Rules give them values of their own.
                name, old.name = old.name, next(self._names)
                value.name = name
            old.replace_all_uses_with(value, replace_graph_outputs=True)
        self._remove_dead(node)

    def _remove_dead(self, node: ir.Node) -> None:
        """Remove a node and all that only it needed, so that later rules count readers rightly."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node.graph is None or any(v.uses() or v.is_graph_output() for v in node.outputs):
                continue
            inputs = dict.fromkeys(value for value in node.inputs if value is not None)
            for inner in nested_nodes(node):
                inner.resize_inputs(0)
            self._graph.remove(node, safe=True)
            for value in inputs:
                if (producer := value.producer()) is not None:
                    pending.append(producer)
                elif not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                    del self._graph.initializers[str(value.name)]

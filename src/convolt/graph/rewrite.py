"""The driver that applies rules, in one sweep from the inputs to the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from convolt.errors import ConvoltError, LimitError
from convolt.graph.control import infer_control, note_declared_rows
from convolt.graph.exactness import mark_exact_values
from convolt.graph.infer import Facts
from convolt.graph.microsoft import expand_microsoft, is_microsoft
from convolt.graph.nodes import (
    bodies,
    captured,
    constant,
    describe,
    is_control,
    nested_nodes,
    reads,
)
from convolt.graph.passes import RULES
from convolt.graph.passes.inline_branch import inline_branch
from convolt.graph.rules import Declined, Replace, Rule
from convolt.signals import interruptible


@dataclass(frozen=True)
class Decision:
    """A rewrite that was made or, with a reason, declined."""

    rule: str
    node: str
    reason: str | None = None


def rewrite(model: ir.Model, rules: Sequence[Rule] = RULES) -> list[Decision]:
    """Infer shapes and rewrite the model in place, with its subgraphs.

    A rule looks back from the last node of its pattern, so it sees producers in their final form.
    New nodes go after the old one, where the sweep meets them next.
    """
    note_declared_rows(model)
    driver = _Driver(model, rules)
    mark_exact_values(model)
    with interruptible():  # onnx may fail in any way, so its failures are caught broadly
        driver.sweep(model.graph, may_not_run=False)
    mark_exact_values(model)  # among the new nodes too
    return driver.decisions


class _Driver:
    def __init__(self, model: ir.Model, rules: Sequence[Rule]) -> None:
        self._facts, self._editor, self._rules = Facts(model), _Editor(model), rules
        self.decisions: list[Decision] = []

    def sweep(self, graph: ir.Graph, *, may_not_run: bool) -> None:
        for node in graph:
            if is_microsoft(node, self._facts.opsets):
                self._offer(node, [expand_microsoft], may_not_run)
            elif not is_control(node):
                self._facts.infer(node, may_not_run=may_not_run)
                self._offer(node, self._rules, may_not_run)
            elif not self._offer(node, {inline_branch}.intersection(self._rules), may_not_run):
                infer_control(node, self._facts, self._sweep_body)

    def _sweep_body(self, body: ir.Graph) -> None:
        outer = captured(body)
        with self._closed(body, [value for value in outer if constant(value) is None]):
            self.sweep(body, may_not_run=True)
        _remove_dead(outer)

    @contextmanager
    def _closed(self, body: ir.Graph, outer: Sequence[ir.Value]) -> Iterator[None]:
        """Hide where outer values come from, or a rule might pull their work into a loop."""
        stand_ins = {value: self._facts.twin(value) for value in outer}
        _substitute(body, stand_ins)
        yield
        _substitute(body, {twin: value for value, twin in stand_ins.items()})

    def _offer(self, node: ir.Node, rules: Iterable[Rule], may_not_run: bool) -> bool:
        """Return whether a rule replaced the node."""
        for rule in rules:
            try:
                verdict = rule(node, self._facts)
            except ConvoltError as error:
                # Nothing can infer or run an unexpanded node, so its error cannot wait.
                if not may_not_run or isinstance(error, LimitError) or rule is expand_microsoft:
                    raise
                verdict = Declined(f"it will fail if it runs: {error}")
            if isinstance(verdict, Declined):
                self.decisions.append(Decision(rule.__name__, describe(node), verdict.reason))
            elif verdict is not None:
                self.decisions.append(Decision(rule.__name__, describe(node)))
                self._editor.replace(node, verdict)
                return True
        return False


class _Editor:
    """Keeps the names of values distinct across all graphs, so that nodes can move among them."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = model.opset_imports
        values = _defined([model.graph])
        self._taken = {value.name for value in values}
        candidates = (f"folded_{number}" for number in itertools.count())
        self._names = (name for name in candidates if name not in self._taken)
        owners = {value.name: value for value in reversed(values)}
        for value in [value for value in values if value.name and owners[value.name] is not value]:
            value.name = next(self._names)

    def replace(self, node: ir.Node, replacement: Replace) -> None:
        graph, nodes = node.graph, list(replacement.nodes)
        assert graph is not None
        self._taken -= {value.name for value in _defined(bodies(node).values())}
        read = dict.fromkeys([*replacement.values, *(x for new in nodes for x in reads(new))])
        weights = [x for x in read if x.const_value is not None and x.graph is None]
        inner = _defined([body for new in nodes for body in bodies(new).values()])
        for value in (*weights, *(x for new in nodes for x in new.outputs), *inner):
            if value.name is None or (value.name and value.name in self._taken):
                value.name = next(self._names)
            self._taken.add(value.name)
        for value in weights:
            graph.register_initializer(value)
        for new in nodes:
            new.name = new.name or node.name
            self._opsets.setdefault(new.domain, 1)
        graph.insert_after(node, nodes)
        for old, value in zip(node.outputs, replacement.values, strict=False):
            if old.is_graph_output() or value.producer() in nodes:
                # Outputs keep their names. Rules give them values of their own.
                name, old.name = old.name, next(self._names)
                value.name = name
            value.meta.update(old.meta)
            old.replace_all_uses_with(value, replace_graph_outputs=True)
        _remove_dead([*node.outputs, *replacement.values])


def _defined(graphs: Iterable[ir.Graph]) -> list[ir.Value]:
    """Return the values that some graphs define, at any depth."""
    values = dict.fromkeys(
        value
        for outer in graphs
        for graph in (outer, *outer.subgraphs())
        for group in (graph.inputs, graph.initializers.values(), *(n.outputs for n in graph))
        for value in group
    )
    return list(values)


def _substitute(graph: ir.Graph, values: Mapping[ir.Value, ir.Value]) -> None:
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and value in values:
                node.replace_input_with(index, values[value])


def _remove_dead(values: Iterable[ir.Value]) -> None:
    """Remove what nothing reads, and all that only it needed, so that rules count readers right."""
    pending = list(values)
    while pending:
        value = pending.pop()
        node, graph = value.producer(), value.graph
        made = [value] if node is None else node.outputs
        if graph is None or any(v.uses() or v.is_graph_output() for v in made):
            continue
        if node is not None:
            pending += reads(node)
            for inner in nested_nodes(node):
                inner.resize_inputs(0)
            graph.remove(node, safe=True)
        elif not value.is_graph_input():
            del graph.initializers[str(value.name)]

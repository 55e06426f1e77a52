"""Verify a graph between rewrites. conftest.py switches this on for every test."""

import functools
import importlib

from convolt.graph.nodes import bodies, is_control
from convolt.graph.rules import Replace

rewriting = importlib.import_module("convolt.graph.rewrite")  # the package exports the function

_MOST_NODES = 300  # a larger model is checked once, or the time would be quadratic


class BrokenGraphError(AssertionError):
    pass


class CheckingDriver(rewriting._Driver):
    def __init__(self, model, rules):
        super().__init__(model, rules)
        self._checker = Checker(model)
        self._is_small = sum(1 for _ in model.graph.all_nodes()) <= _MOST_NODES
        self._promises = {}

    def sweep(self, graph, *, may_not_run):
        super().sweep(graph, may_not_run=may_not_run)
        if not may_not_run:
            self._checker.check("the sweep")

    def _offer(self, node, rules, may_not_run):
        rules = [self._noting_types(rule) for rule in rules]
        for value in node.outputs:
            self._check_type(value)  # a new node has only now been inferred
        first = len(self.decisions)
        is_replaced = super()._offer(node, rules, may_not_run)
        # A rule that declines may have left abandoned nodes among some value's readers.
        if self._is_small and (made := self.decisions[first:]):
            names = " or ".join(decision.rule for decision in made)
            self._checker.check(f"{names} at {made[-1].node}", allows_twins=may_not_run)
        return is_replaced

    def _noting_types(self, rule):
        @functools.wraps(rule)
        def noting(node, facts):
            verdict = rule(node, facts)
            # An If is offered before it is inferred, so it has only what the file declares.
            if isinstance(verdict, Replace) and not is_control(node):
                for old, new in zip(node.outputs, verdict.values, strict=False):
                    self._promises[new] = rule.__name__, old.dtype
                    if new.producer() not in verdict.nodes:
                        self._check_type(new)
            return verdict

        return noting

    def _check_type(self, value):
        rule, dtype = self._promises.pop(value, (None, None))
        if dtype and value.dtype and value.dtype != dtype:
            raise BrokenGraphError(f"after {rule}: a value of {dtype} became {value.dtype}")


class Checker:
    """Remembers what a model's edges are like, and which weights were dead from the start."""

    def __init__(self, model):
        self._model, self._dead = model, set(_dead_weights(model))
        self._names = _edge_names(model.graph)
        self._arities = {graph: _arity(graph) for graph in model.graphs()}

    def check(self, culprit, *, allows_twins=False):
        """While a body is being rewritten, it reads twins in place of the outer values."""
        if problem := next(self._problems(allows_twins), None):
            raise BrokenGraphError(f"after {culprit}: {problem}")

    def _problems(self, allows_twins):
        model = self._model
        if (names := _edge_names(model.graph)) != self._names:
            yield f"the inputs and outputs {self._names} became {names}"
        yield from _scope_problems(model.graph, {}, allows_twins)
        owners, nodes = {}, set(model.graph.all_nodes())
        for graph in model.graphs():
            if self._arities.get(graph, _arity(graph)) != _arity(graph):
                yield f"the graph {graph.name!r} gained or lost an input or output"
            for value in (*_given(graph), *(value for node in graph for value in node.outputs)):
                if value.name and owners.setdefault(value.name, value) is not value:
                    yield f"two values are named {value.name!r}"
                for reader, position in value.uses():
                    if reader not in nodes or reader.inputs[position] is not value:
                        yield f"{value.name!r} lists a {reader.op_type} that does not read it"
            for name, value in graph.initializers.items():
                if value.name != name or value.const_value is None:
                    yield f"the initializer {name!r} has another name, or no contents"
        for value in _dead_weights(model):
            if value not in self._dead:
                yield f"nothing reads the initializer {value.name!r}"


def _scope_problems(graph, outer, allows_twins):
    visible = outer | {value.name: value for value in _given(graph)}
    for node in graph:
        for position, value in enumerate(node.inputs):
            if value is None:
                continue
            is_twin = value.graph is None and value.producer() is None and value.name in outer
            if visible.get(value.name) is not value and not (allows_twins and is_twin):
                yield f"{node.op_type} reads {value.name!r}, which is not defined before it"
            if (node, position) not in value.uses():
                yield f"{value.name!r} does not list the {node.op_type} that reads it"
        for body in bodies(node).values():
            yield from _scope_problems(body, visible, allows_twins)
        visible.update({value.name: value for value in node.outputs if value.name})
    for value in graph.outputs:
        if visible.get(value.name) is not value or outer.get(value.name) is value:
            yield f"the output {value.name!r} is not defined in its graph"


def _given(graph):
    return [*graph.inputs, *graph.initializers.values()]


def _edge_names(graph):
    return [value.name for value in (*graph.inputs, *graph.outputs)]


def _arity(graph):
    return len(graph.inputs), len(graph.outputs)


def _dead_weights(model):
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    return [x for x in weights if not (x.uses() or x.is_graph_output() or x.is_graph_input())]

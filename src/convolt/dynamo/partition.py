"""Find the runs of nodes that the engine takes, and replace each by one call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from convolt.dynamo import admission
from convolt.dynamo.admission import Leftover, Report, is_view, value_of
from convolt.dynamo.region import Region, extract

_SIZES = (SymInt, torch.SymFloat, torch.SymBool, int, float)


def outline_regions(
    module: fx.GraphModule,
    weights: Collection[fx.Node],
    runner_of: Callable[[Region], Callable[..., Sequence[Any]]],
    report: Report,
) -> None:
    """Edit a graph that has no mutation. What stays in PyTorch keeps its order."""
    graph = module.graph
    graph.eliminate_dead_code()
    fixed = _fixed_nodes(graph, weights)
    for run in list(_runs(graph, fixed)):
        views, results = _exits(run)
        if not results or not any(node.target in admission.PRODUCTS for node in run):
            continue
        region, arguments = extract(module, run, results, fixed)
        with graph.inserting_before(run[-1].next):
            call = graph.call_function(_named(runner_of(region)), tuple(arguments))
            for position, old in enumerate(results):
                new = graph.call_function(operator.getitem, (call, position))
                new.meta = old.meta
                old.replace_all_uses_with(new)
        for view in reversed(views):
            new.append(view)
        for node in reversed(run):
            if not node.users:
                graph.erase_node(node)
    graph.eliminate_dead_code()
    module.recompile()
    for node in graph.nodes:
        if _is_work(node):
            reason = admission.objection(node) or "no convolution or product is next to it"
            report(Leftover(node.name, str(node.target), reason))


def _named(runner: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """A graph calls only what has a name."""

    def run_region(*arguments: Any) -> Sequence[Any]:
        return runner(*arguments)

    return run_region


def _is_work(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, torch._ops.OperatorBase)
    return is_operator and not is_view(node) and not isinstance(value_of(node), _SIZES)


def _fixed_nodes(graph: fx.Graph, weights: Collection[fx.Node]) -> set[fx.Node]:
    """Return the nodes that follow from the weights alone. PyTorch computes those, once."""
    fixed = {node for node in weights if _is_fixed_tensor(value_of(node))}
    for node in graph.nodes:
        if node.op == "get_attr" and isinstance(value_of(node), Tensor):
            fixed.add(node)
        elif _is_repeatable(node.target) and fixed.issuperset(node.all_input_nodes):
            values = torch.utils._pytree.tree_leaves(value_of(node))
            if values and all(map(_is_fixed_tensor, values)):
                fixed.add(node)
    return fixed


def _is_fixed_tensor(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and (value.device.type, value.layout) == ("cpu", torch.strided)
        and all(isinstance(size, int) for size in value.shape)
    )


def _is_repeatable(target: Any) -> bool:
    return target is operator.getitem or (
        isinstance(target, torch._ops.OpOverload)
        and target.namespace in ("aten", "prims", "convolt")
        and torch.Tag.nondeterministic_seeded not in target.tags
    )


def _runs(graph: fx.Graph, fixed: Collection[fx.Node]) -> Iterator[list[fx.Node]]:
    """A run ends at the first node that reads from it, and cannot join it."""
    run: dict[fx.Node, None] = {}
    for node in graph.nodes:
        reads_run = any(source in run for source in node.all_input_nodes)
        if node.target is operator.getitem:
            joins = reads_run
        elif isinstance(value_of(node), _SIZES):
            joins = reads_run and admission.is_size_arithmetic(node)
        else:
            joins = node not in fixed and admission.objection(node) is None
        if joins:
            run[node] = None
        elif reads_run:
            yield list(run)
            run = {}


def _exits(run: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return the views that later nodes read, and the results that they need from the engine.

    Those views stay in PyTorch, so that what shared memory still does.
    """
    inner = set(run)
    views: list[fx.Node] = []
    results: list[fx.Node] = []
    for node in reversed(run):
        if not inner.issuperset(node.users):
            (views if is_view(node) else results).append(node)
            if is_view(node):
                inner.remove(node)
    return views[::-1], results[::-1]

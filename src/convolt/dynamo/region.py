"""A run of nodes as graphs of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, fx

from convolt.dynamo.admission import is_size_arithmetic, value_of
from convolt.dynamo.products import restore_stacks


class Region(NamedTuple):
    """Its arguments are some weights, and then its inputs: tensors, and perhaps sizes."""

    fold: fx.GraphModule
    """Turns the weights into constants."""
    body: fx.GraphModule
    """Turns the constants and the inputs into the results."""


def extract(
    module: fx.GraphModule,
    run: Collection[fx.Node],
    results: Sequence[fx.Node],
    fixed: Collection[fx.Node],
) -> tuple[Region, list[fx.Node]]:
    """Return the region that computes some results of a run, and its arguments."""
    members = set(run)
    nodes, sources = _ancestors(module, results, members.__contains__)
    tensors = [node for node in sources if isinstance(value_of(node), Tensor)]
    constants = [node for node in tensors if node in fixed]
    inputs = [node for node in tensors if node not in fixed]

    # The engine plans from shapes. So a size is read from an input's shape, wherever it can be.
    axes = {
        size.node.expr: (node, axis)
        for node in inputs
        for axis, size in enumerate(value_of(node).shape)
        if isinstance(size, SymInt)
    }

    def axis_of(node: fx.Node) -> tuple[fx.Node, int] | None:
        value = value_of(node)
        return axes.get(value.node.expr) if isinstance(value, SymInt) else None

    def is_derived(node: fx.Node) -> bool:
        is_arithmetic = node.target is not torch.ops.aten.sym_size.int and is_size_arithmetic(node)
        return is_arithmetic and axis_of(node) is None

    sizes = [node for node in sources if node not in tensors]
    derived, sizes = _ancestors(module, sizes, is_derived)
    read = {node: axis for node in sizes if (axis := axis_of(node))}
    inputs += [node for node in sizes if node not in read]

    folded, weights = _ancestors(module, constants, lambda node: node.op != "placeholder")
    fold = _copy(module, weights, {}, folded, constants)
    body = _copy(module, [*constants, *inputs], read, [*derived, *nodes], results)
    restore_stacks(body)
    return Region(fold, body), [*weights, *inputs]


def _ancestors(
    module: fx.GraphModule, ends: Sequence[fx.Node], is_inner: Callable[[fx.Node], bool]
) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return the inner nodes that lead to some ends, in order, and the others that they read."""
    needed = set(ends)
    inner: list[fx.Node] = []
    outer: list[fx.Node] = []
    for node in reversed(module.graph.nodes):
        if node in needed and is_inner(node):
            inner.append(node)
            needed.update(node.all_input_nodes)
        elif node in needed:
            outer.append(node)
    return inner[::-1], outer[::-1]


def _copy(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    sizes: dict[fx.Node, tuple[fx.Node, int]],
    nodes: Sequence[fx.Node],
    results: Sequence[fx.Node],
) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {node: graph.placeholder(node.name) for node in inputs}
    for node, (tensor, axis) in sizes.items():
        copies[node] = graph.call_function(torch.ops.aten.sym_size.int, (copies[tensor], axis))
    for node, copy in copies.items():
        copy.meta["val"] = value_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # The translation would copy a stack trace into every node, and warns of no modules.
        copies[node].meta = {"val": value_of(node), "nn_module_stack": {}}
    graph.output([copies[node] for node in results])
    return fx.GraphModule(module, graph)

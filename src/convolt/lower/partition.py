"""Divide a graph into stages of generated code, and stages of nodes that run in Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from convolt.graph.evaluation import check_kernel_node, prefers_kernel
from convolt.graph.nodes import NUMBERS, constant, is_control, is_deterministic, is_op, reads
from convolt.graph.variation import Variation
from convolt.lower import operators  # noqa: F401 (fills the registry)
from convolt.lower.fusion import is_elementwise
from convolt.lower.placement import Placement
from convolt.lower.registry import Lowering, find_lowering


class Kind(IntEnum):
    """The kinds of stage, which take turns in this order."""

    NATIVE, PYTHON, ROWS = range(3)


class Roles:
    """How each node will be computed."""

    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int], variation: Variation) -> None:
        self.opsets, self.placement = opsets, Placement(graph, opsets, variation)
        self.lowerings: dict[ir.Node, Lowering] = {}
        self.elementwise: set[ir.Node] = set()
        self.static: set[ir.Value] = set()
        """The values that follow from shapes and constants, and are computed when planning."""
        self.channels_last = {
            image
            for node in self.placement.by_rows
            if is_op(node, "RoiAlign") and (image := node.inputs[0]) and not image.is_graph_output()
            if len(image.shape or ()) == 4
        }
        """The images that pass between stages in that layout, since many runs read a little."""
        for node in graph:
            if node in self.placement.hosted:
                continue
            found = find_lowering(node, self.opsets.get("", 0))
            if self._is_static(node):
                self.static.update(node.outputs)
            elif is_elementwise(node):
                self.elementwise.add(node)
            elif found is not None:
                self.lowerings[node] = found
                if is_op(node, "Shape", "Size"):
                    self.static.update(node.outputs)
            if self.kind(node) != Kind.PYTHON:
                check_kernel_node(node, opsets)

    def kind(self, node: ir.Node) -> Kind:
        if node in self.placement.by_rows:
            return Kind.ROWS
        has_kernel = node in self.lowerings or node in self.elementwise
        return Kind.NATIVE if has_kernel or node.outputs[0] in self.static else Kind.PYTHON

    def static_inputs(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs whose contents are needed to plan the node."""
        positions = self.lowerings[node].static_inputs if node in self.lowerings else ()
        return [
            value for i, value in enumerate(node.inputs) if i in positions and value is not None
        ]

    def _is_static(self, node: ir.Node) -> bool:
        return (
            not (prefers_kernel(node) or is_control(node))
            and all(value in self.static or constant(value) is not None for value in reads(node))
            and all(isinstance(v.type, ir.TensorType) and v.dtype in NUMBERS for v in node.outputs)
            and is_deterministic(node)
        )


@dataclass(frozen=True)
class Stage:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    kind: Kind


def partition(graph: ir.Graph, roles: Roles) -> list[Stage]:
    """Put each node in the earliest stage that it can run in."""
    levels: dict[ir.Value, int] = defaultdict(int)
    members: dict[int, list[ir.Node]] = defaultdict(list)
    for node in graph:
        level = max((levels[value] for value in reads(node)), default=0)
        for value in roles.static_inputs(node):
            if value.graph is graph and value.producer() is not None and value not in roles.static:
                level = max(level, levels[value] + 1)  # planning must wait for its contents
        level += (roles.kind(node) - level) % len(Kind)
        levels.update(dict.fromkeys(node.outputs, level))
    for node in graph:
        members[_level_of_run(node, levels, roles)].append(node)

    stages: list[Stage] = []
    needed = set(graph.outputs)
    groups = [
        (group, Kind(level % len(Kind)))
        for level, nodes in sorted(members.items())
        for group in (_connected(nodes) if level % len(Kind) == Kind.ROWS else [nodes])
    ]
    for nodes, kind in reversed(groups):
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in reads(node))
        inputs = [value for value in read if value not in made and constant(value) is None]
        stages.append(Stage(nodes, inputs, [v for v in made if v in needed], kind))
        needed.update(inputs)
    return stages[::-1]


def _level_of_run(node: ir.Node, levels: Mapping[ir.Value, int], roles: Roles) -> int:
    """An Expand waits for its first reader: only within a stage is it a view, and not a copy."""
    result, readers = node.outputs[0], node.outputs[0].consumers()
    is_view = is_op(node, "Expand") and node in roles.lowerings and not result.is_graph_output()
    if not is_view or any(
        r.graph is not node.graph or result in roles.static_inputs(r) for r in readers
    ):
        return levels[result]
    first = min((levels[reader.outputs[0]] for reader in readers), default=levels[result])
    return levels[result] if Kind.ROWS in (roles.kind(node), first % len(Kind)) else first


def _connected(nodes: list[ir.Node]) -> list[list[ir.Node]]:
    """Divide nodes into those that read each other's results. Each part has its own row count."""
    parts: dict[ir.Node | None, list[ir.Node]] = {}
    for node in nodes:
        read = {id(part): part for v in reads(node) if (part := parts.get(v.producer()))}
        joined = [member for part in read.values() for member in part] + [node]
        parts.update(dict.fromkeys(joined, joined))
    return list({id(part): part for part in parts.values()}.values())

"""Group element-wise nodes with each other, and with the node whose epilogue they can be."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from convolt.graph import Decision
from convolt.graph.nodes import (
    FLOATS,
    NUMBERS,
    OWN_DOMAIN,
    attributes,
    constant,
    describe,
    is_op,
    is_own,
    reads,
    single_number,
)
from convolt.host.arrays import finite_range
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.kernels.epilogue.mapped import Apply, Expression
from convolt.lower.registry import Lowering

FUSION = "fuse_epilogues"
"""The name under which this is reported and switched off, like a rewrite."""

_LONGEST_GROUP = 24  # an epilogue is unrolled over a whole tile, so compiling grows with it
_READERS_OF_BYTES = ("AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Upsample")
_POWERS = {2.0: "Square", 3.0: "Cube", 0.5: "Sqrt", -1.0: "Reciprocal"}


@dataclass(eq=False)
class Group:
    """An optional node with a lowering, then element-wise nodes, of which only the last is read."""

    head: ir.Node | None = None
    tail: list[ir.Node] = field(default_factory=list)

    @property
    def nodes(self) -> list[ir.Node]:
        return self.tail if self.head is None else [self.head, *self.tail]

    @property
    def is_gate(self) -> bool:
        """Whether it is one Mul, which only a convolution reads, as its image."""
        if self.head is not None or [node.op_type for node in self.tail] != ["Mul"]:
            return False
        uses = self.tail[0].outputs[0].uses()
        return len(uses) == 1 and all(is_op(node, "Conv") and not index for node, index in uses)

    @property
    def is_widening(self) -> bool:
        """Whether it is one Cast of unsigned bytes to float32, which its reader can do itself."""
        if self.head is not None or [node.op_type for node in self.tail] != ["Cast"]:
            return False
        (source,), result = reads(self.tail[0]), self.tail[0].outputs[0]
        types = source.dtype, result.dtype
        readers = [is_op(reader, *_READERS_OF_BYTES) for reader, _ in result.uses()]
        return types == (ir.DataType.UINT8, ir.DataType.FLOAT) and readers == [True]

    def expression(self) -> tuple[ir.Value, Expression, list[ir.Value]]:
        """Return the value that the tail starts from, what it computes, and its operands."""
        computed = [node.outputs[0] for node in self.tail]
        read = [value for node in self.tail for value in _arguments(node) if value is not None]
        operands = list(dict.fromkeys(value for value in read if value not in computed))
        candidates = [value for value in operands if not is_table(value)]
        start = self.head.outputs[0] if self.head else max(candidates, key=_bulk)
        operands.remove(start)
        numbers: dict[ir.Value | None, int | None] = {None: None, start: 0}
        numbers.update({value: number for number, value in enumerate(computed, 1)})
        numbers.update({value: -number for number, value in enumerate(operands, 1)})
        expression = tuple(
            Apply(_function_name(node), tuple(numbers[x] for x in _arguments(node)), _options(node))
            for node in self.tail
        )
        return start, expression, operands


def is_table(value: ir.Value) -> bool:
    return any(position and is_own(reader, "LookUp") for reader, position in value.uses())


def is_elementwise(node: ir.Node) -> bool:
    """Return whether a function of vectors gives what the node defines."""
    function = FUNCTIONS.get(_function_name(node)) if node.domain in ("", OWN_DOMAIN) else None
    values = [value for value in (*_arguments(node), *node.outputs) if value is not None]
    if function is None or not all(isinstance(value.type, ir.TensorType) for value in values):
        return False
    source, result, types = values[0].dtype, values[-1].dtype, {value.dtype for value in values}
    if not types <= (NUMBERS if function.is_generic else FLOATS):
        return False
    if node.op_type == "Cast":
        is_from_float = source in (*FLOATS, ir.DataType.DOUBLE)
        rounds_twice = (source, result) == (ir.DataType.DOUBLE, ir.DataType.FLOAT16)
        return not (rounds_twice or (is_from_float and result == ir.DataType.UINT64))
    if result is not None and result.is_integer() and node.op_type in ("Div", "Mod"):
        divisor = constant(node.inputs[1])
        if divisor is None or not divisor.all():
            return False  # only a host operator can name a division by zero
    elif node.op_type == "Mod" and not (result in FLOATS and attributes(node).get("fmod")):
        return False
    return set(attributes(node)) <= set(inspect.signature(function.emit).parameters)


def group_nodes(
    nodes: Sequence[ir.Node], elementwise: set[ir.Node], lowerings: Mapping[ir.Node, Lowering]
) -> tuple[list[Group], list[Decision]]:
    """Return the groups, in an order in which they can run, and why nodes did or did not join."""
    groups: dict[ir.Node, Group] = {}
    decisions: dict[ir.Node, Decision] = {}
    for node in reversed(nodes):
        group = Group()
        readers = [
            reader
            for reader in node.outputs[0].consumers()
            if reader in groups and reader in elementwise
        ]
        can_lead = node in lowerings and lowerings[node].has_epilogue
        if readers and (can_lead or node in elementwise):
            reason = _why_not(node, groups[readers[0]], is_head=can_lead)
            decisions[node] = Decision(FUSION, describe(node), reason)
            if reason and can_lead:
                group.tail = _up_to_bytes(node, groups[readers[0]])
                for taken in group.tail:
                    groups[taken].tail.remove(taken)
                    groups[taken] = group
            group = group if reason else groups[readers[0]]
            if can_lead and (rival := group.head) is not None:
                groups[rival] = Group(rival)
                decisions[rival] = Decision(FUSION, describe(rival), _taken_by(node))
        groups[node] = _extended(group, node, elementwise)
    return [groups[node] for node in nodes if groups[node].nodes[-1] is node], [
        *decisions.values()
    ][::-1]


def separate_nodes(nodes: Sequence[ir.Node], elementwise: set[ir.Node]) -> list[Group]:
    """Return one group per node."""
    return [_extended(Group(), node, elementwise) for node in nodes]


def _extended(group: Group, node: ir.Node, elementwise: set[ir.Node]) -> Group:
    if node in elementwise:
        group.tail.insert(0, node)
    else:
        group.head = node
    return group


def _up_to_bytes(head: ir.Node, group: Group) -> list[ir.Node]:
    """Return the nodes that narrow a head's result to bytes, which are much less to store."""
    chain, value = [], head.outputs[0]
    while len(value.uses()) == 1 and not value.is_graph_output():
        (node,) = value.consumers()
        if node not in group.tail[:-1] or any(
            x is not value and constant(x) is None for x in reads(node)
        ):
            break
        chain.append(node)
        value = node.outputs[0]
        if value.dtype == ir.DataType.UINT8:
            return chain
    return []


def _why_not(node: ir.Node, group: Group, *, is_head: bool) -> str | None:
    """Say why a node cannot join the group that reads its result, if it cannot."""
    result = node.outputs[0]
    if result.is_graph_output():
        return f"{result.name} is a graph output"
    if any(reader not in group.tail for reader in result.consumers()):
        return f"{result.name} has other readers"
    # A resize gives way: its result can stay in cache, while the earlier one would have to wait.
    if (
        is_head
        and group.head is not None
        and not (is_op(group.head, "Resize") and is_op(node, "Conv"))
    ):
        return _taken_by(group.head)
    if group.is_widening:
        return f"{result.name} is smaller to store than its floats"
    if not is_head and len(group.tail) >= _LONGEST_GROUP:
        return f"{_LONGEST_GROUP} nodes are fused already"
    if _bulk(result) < _bulk(group.tail[-1].outputs[0]):
        return f"{result.name} is broadcast later, so it would be computed many times over"
    return None


def _taken_by(head: ir.Node) -> str:
    return f"its readers are already the epilogue of {describe(head)}"


def _bulk(value: ir.Value) -> int:
    """Count the axes that may be longer than 1."""
    return 64 if value.shape is None else sum(size != 1 for size in value.shape)


def _arguments(node: ir.Node) -> Sequence[ir.Value | None]:
    return node.inputs[:1] if _simple_power(node) else node.inputs


def _function_name(node: ir.Node) -> str:
    return _simple_power(node) or node.op_type


def _options(node: ir.Node) -> tuple[tuple[str, float | str], ...]:
    if node.op_type in (
        "Cast",
        "FlipSign",
    ):  # Cast's other attributes concern types that no kernel has
        return (("to", ir.DataType(attributes(node)["to"]).numpy().name),)
    options, dtype = attributes(node), node.outputs[0].dtype
    if node.op_type == "Clip" and dtype is not None and dtype.is_floating_point():
        given = (*node.inputs[1:], None, None)
        bounds = zip(("min", "max"), finite_range(dtype.numpy()), given, strict=False)
        options = {name: bound for name, bound, value in bounds if value is None} | options
    return tuple(options.items())


def _simple_power(node: ir.Node) -> str | None:
    is_of_floats = is_op(node, "Pow") and node.outputs[0].dtype in (*FLOATS, ir.DataType.DOUBLE)
    exponent = single_number(node.inputs[1], node) if is_of_floats else None
    return None if exponent is None else _POWERS.get(exponent)

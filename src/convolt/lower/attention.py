"""Find attention among the groups of a stage, and lower it as one step.

It is MatMul, Softmax and MatMul. Before the first, either factor may be multiplied by a constant.
Any element-wise nodes and reshapes may come before the Softmax, and a Where that zeroes whole rows
after it. If the shapes turn out not to suit the kernel, the groups are lowered one by one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from convolt.errors import ShapeError
from convolt.geometry import broadcast_shape
from convolt.graph import Decision
from convolt.graph.nodes import FLOATS, attributes, constant, describe, is_op, single_number
from convolt.kernels.epilogue.mapped import Apply, Formula
from convolt.lower.fusion import Group
from convolt.lower.partition import Roles
from convolt.lower.unit import Unit, Values, check_size
from convolt.plan.attention import attend
from convolt.plan.builder import Origin, PlanBuilder
from convolt.runtime import Shape

ATTENTION = "fuse_attention"
"""The name under which this is reported and switched off, like a rewrite."""

_WIDEST_SCALE = 2.0**20  # a larger factor might overflow in one order and not in the other


@dataclass(frozen=True)
class Pattern:
    """The groups of one attention, in their order."""

    scalings: Sequence[Group]
    scoring: Sequence[Group]
    """The first MatMul, and then reshapes and element-wise groups."""
    softmax: Group
    mixing: Group

    @property
    def groups(self) -> list[Group]:
        return [*self.scalings, *self.scoring, self.softmax, self.mixing]


def find_attention(
    groups: Sequence[Group], finals: Container[ir.Value], roles: Roles
) -> tuple[dict[Group, Pattern], list[Decision]]:
    """Return the patterns by their last groups, and why a Softmax before a MatMul is in none."""
    groups = [group for group in groups if group.nodes[-1].outputs[0] not in roles.static]
    results = {group.nodes[-1].outputs[0]: group for group in groups}
    makers = {value: group for value, group in results.items() if value not in finals}
    found: dict[Group, Pattern] = {}
    decisions = []
    for group in groups:
        softmax = results.get(_input(group, 0)) if is_op(group.head, "MatMul") else None
        if softmax is None or softmax.head is None or not is_op(softmax.head, "Softmax"):
            continue
        pattern = _matched(softmax, group, makers, roles.opsets.get("", 0))
        if isinstance(pattern, Pattern) and pattern.scoring[0] in found:
            pattern = "its scores are the result of another attention"
        if isinstance(pattern, Pattern):
            found[group] = pattern
        reason = pattern if isinstance(pattern, str) else None
        decisions.append(Decision(ATTENTION, describe(softmax.head), reason))
    return found, decisions


def _matched(
    softmax: Group, mixing: Group, makers: Mapping[ir.Value, Group], opset: int
) -> Pattern | str:
    """Return the pattern, or the reason why there is none."""
    assert softmax.head is not None
    value = _input(softmax, 0)
    axis = attributes(softmax.head).get("axis", -1 if opset >= 13 else 1)
    if axis != -1 and (value.shape is None or axis != len(value.shape) - 1):
        return f"it normalises axis {axis}, and not the last"
    if softmax.tail and not (_zeroes_nan(softmax) or _zeroes_rows(softmax)):
        return f"{describe(softmax.tail[0])} changes its weights"
    scoring: list[Group] = []
    while not scoring or not is_op(scoring[0].head, "MatMul"):
        group = makers.get(value)
        if group is None or not (group.head is None or is_op(group.head, "MatMul", "Reshape")):
            return f"{value.name} is not a product for this alone"
        scoring.insert(0, group)
        value = _input(group, 0) if group.head else group.expression()[0]
    chain = [*scoring, softmax, mixing]
    for group, reader in itertools.pairwise(chain):
        result = group.nodes[-1].outputs[0]
        if result not in makers or any(node not in reader.nodes for node in result.consumers()):
            return f"{result.name} is needed elsewhere"
        if reader.head and reader.tail and result in reader.expression()[2]:
            return f"{result.name} is read twice"
        if result.dtype not in FLOATS or any(map(_narrows, group.tail)):
            return f"{result.name} is converted"
    if _input(mixing, 0) is _input(mixing, 1):
        return "its weights are also the values"
    factors = [_input(scoring[0], position) for position in range(2)]
    scalings = [
        makers[x] for x in factors if x in makers and len(x.uses()) == 1 and _scale(makers[x])
    ]
    return Pattern(scalings, scoring, softmax, mixing)


def _input(group: Group, position: int) -> ir.Value:
    value = group.nodes[0].inputs[position]
    assert value is not None, "inference has checked that it is there"
    return value


def _narrows(node: ir.Node) -> bool:
    return is_op(node, "Cast") and node.outputs[0].dtype == ir.DataType.FLOAT16


def _scale(group: Group) -> float | None:
    """Return the constant by which a group multiplies, if that is all it does."""
    node = group.nodes[0]
    if len(group.nodes) > 1 or not is_op(node, "Mul", "Div"):
        return None
    number = single_number(node.inputs[1], node)
    if number is None or not 1 / _WIDEST_SCALE < abs(number) < _WIDEST_SCALE:
        return None
    return number if node.op_type == "Mul" else 1 / number


def _zeroes_nan(softmax: Group) -> bool:
    """Return whether the tail is Where(IsNaN(x), 0, x), as torch.export writes it."""
    _, expression, operands = softmax.expression()
    is_spelled = expression == (Apply("IsNaN", (0,)), Apply("Where", (1, -1, 0)))
    return is_spelled and _is_zero(operands[0])


def _zeroes_rows(softmax: Group) -> bool:
    """Return whether the tail is Where(c, 0, x), with one c for each row."""
    _, expression, operands = softmax.expression()
    if expression != (Apply("Where", (-1, -2, 0)),) or operands[0].shape is None:
        return False
    return list(operands[0].shape)[-1:] in ([], [1]) and _is_zero(operands[1])


def _is_zero(value: ir.Value) -> bool:
    array = constant(value)
    return array is not None and array.size == 1 and array.ndim <= 2 and array.item() == 0


class AttentionUnit:
    """Stands for the units of a pattern."""

    def __init__(self, pattern: Pattern, units: Mapping[Group, Unit]) -> None:
        self._pattern, self._units = pattern, units
        self.parts = [units[group] for group in pattern.groups]
        self.first = self.parts[-1].first
        self._origin = Origin(
            names=tuple(name for unit in self.parts for name in unit.origin.names),
            operators=tuple(name for unit in self.parts for name in unit.origin.operators),
            is_final=self.parts[-1].origin.is_final,
        )
        unscaled = {group.nodes[0].outputs[0]: _input(group, 0) for group in pattern.scalings}
        factors = [_input(pattern.scoring[0], position) for position in range(2)]
        self._factors = [*(unscaled.get(x, x) for x in factors), _input(pattern.mixing, 1)]
        self._scale = math.prod(_scale(group) or 1 for group in pattern.scalings)
        self._zeroes_nan = bool(pattern.softmax.tail) and _zeroes_nan(pattern.softmax)

    def lower(self, builder: PlanBuilder, values: Values) -> bool:
        """Return False if the shapes do not suit. The parts then say what is wrong with them."""
        b = builder.of(self._origin)
        queries, keys, mixed = (b.tensor(values[value]) for value in self._factors)
        if not all(x.rank >= 2 and x.size for x in (queries, keys, mixed)):
            return False
        if (queries.shape[-1], keys.shape[-1]) != (keys.shape[-2], mixed.shape[-2]):
            return False
        try:
            stack = broadcast_shape([queries.shape[:-2], keys.shape[:-2]])
            stages = self._stages(b, values, (*stack, queries.shape[-2], keys.shape[-1]))
        except ShapeError:
            return False
        shape = stages[-1][0]
        after = Formula()
        if self._pattern.softmax.tail and not self._zeroes_nan:
            after = self._units[self._pattern.softmax].epilogue(b, values)
            if after.operands[0].is_constant and not after.operands[0].contents().any():
                after = Formula()
        check_size((*shape[:-1], mixed.shape[-1]))
        result = attend(b, queries, keys, mixed, stages, after, self._scale, self._zeroes_nan)
        if result is not None:
            self.parts[-1].finish(b, result, values)
        return result is not None

    def _stages(self, b: PlanBuilder, values: Values, shape: Shape) -> list[tuple[Shape, Formula]]:
        """Return each shape that the scores have, with what is done to them in it."""
        stages = []
        for group in self._pattern.scoring:
            unit = self._units[group]
            if is_op(group.head, "Reshape"):
                # A view of no memory tells the new shape.
                standing = {_input(group, 1): values[_input(group, 1)]}
                standing[_input(group, 0)] = b.scalar(0).broadcast_to(shape)
                unit.lower(b, standing)
                shape = standing[group.nodes[0].outputs[0]].shape
            stages.append((shape, unit.epilogue(b, values)))
        return stages

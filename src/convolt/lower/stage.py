"""Lower all the nodes of a native stage, for one set of inputs."""

from __future__ import annotations

import functools
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from convolt.codegen import FLOAT16, DType
from convolt.errors import ConvoltError
from convolt.graph import Decision
from convolt.graph.nodes import NUMBERS, constant, describe, reads
from convolt.kernels.epilogue.mapped import Formula
from convolt.lower.attention import ATTENTION, AttentionUnit, Pattern, find_attention
from convolt.lower.fusion import FUSION, Group, group_nodes, separate_nodes
from convolt.lower.partition import Roles, Stage
from convolt.lower.sizes import are_sizes
from convolt.lower.unit import Unit, Values, check_size
from convolt.plan.builder import Origin, PlanBuilder
from convolt.plan.plan import Ports
from convolt.plan.script import PORTS, Script
from convolt.plan.values import Planned, Static
from convolt.runtime import Buffer, Shape, Tensor

CHANNELS_LAST = (0, 2, 3, 1)


class InputSpec(NamedTuple):
    shape: Shape
    dtype: DType
    contents: Static | None
    """If the plan depends on them."""


class StageLowering:
    """A stage's nodes in groups, and its weights under their names."""

    def __init__(
        self, stage: Stage, roles: Roles, disabled: Collection[str], returned: Collection[ir.Value]
    ) -> None:
        self._ports = _StagePorts(stage, roles, returned)
        weights = {
            value: _named(value, array)
            for node in stage.nodes
            for value in reads(node)
            if (array := constant(value)) is not None
        }
        self.decisions: list[Decision] = []
        if fuses := FUSION not in disabled:
            groups, self.decisions = group_nodes(stage.nodes, roles.elementwise, roles.lowerings)
        else:
            groups = separate_nodes(stage.nodes, roles.elementwise)
        finals = set(stage.outputs)
        units = {
            group: Unit(group, roles, is_final=group.nodes[-1].outputs[0] in finals, fuses=fuses)
            for group in groups
        }
        patterns: dict[Group, Pattern] = {}
        if ATTENTION not in disabled:
            patterns, decisions = find_attention(groups, finals, roles)
            self.decisions += decisions
        absorbed = {group for pattern in patterns.values() for group in pattern.groups}
        lowered = [
            AttentionUnit(patterns[group], units) if group in patterns else units[group]
            for group in groups
            if group in patterns or group not in absorbed
        ]
        named = (*stage.inputs, *(value for node in stage.nodes for value in node.outputs))
        self.script = Script(
            [*(functools.partial(_lower, unit) for unit in lowered), self._ports.finish],
            weights,
            {
                value
                for value in named
                if value.shape is not None and value.dtype in NUMBERS
                if are_sizes(list(value.shape), value.dtype.numpy())
            },
        )

    def inputs(self, specs: Sequence[InputSpec]) -> Values:
        """Return the values from which the script starts."""
        return self._ports.inputs(specs)


class _StagePorts:
    """The inputs and outputs of a stage, as buffers that a run supplies."""

    def __init__(self, stage: Stage, roles: Roles, returned: Collection[ir.Value]) -> None:
        self._stage, self._returned, self._channels_last = stage, returned, roles.channels_last

    def inputs(self, specs: Sequence[InputSpec]) -> Values:
        for spec in specs:
            check_size(spec.shape)
        return {
            name: self._new_port(name, shape, dtype) if contents is None else contents
            for name, (shape, dtype, contents) in zip(self._stage.inputs, specs, strict=True)
        }

    def finish(self, b: PlanBuilder, values: MutableMapping[Any, Any]) -> None:
        ports = [x for name in self._stage.inputs if isinstance(x := values[name], Tensor)]
        taken = {port.buffer for port in ports}
        outputs = [self._output(b, name, values[name], taken) for name in self._stage.outputs]
        values[PORTS] = Ports(ports, outputs)

    def _new_port(self, name: ir.Value, shape: Shape, dtype: DType) -> Tensor:
        return Tensor.empty(shape, dtype, CHANNELS_LAST if name in self._channels_last else None)

    def _output(
        self, builder: PlanBuilder, name: ir.Value, value: Planned, taken: set[Buffer]
    ) -> Tensor | Static:
        """Return a value as a dense buffer of its own, which a run can hand to the caller."""
        assert name.dtype is not None, "only typed values reach a kernel"
        dtype = name.dtype.numpy()
        if dtype == FLOAT16 and name not in self._returned:
            dtype = value.dtype
        if isinstance(value, np.ndarray):
            return value.astype(dtype, copy=False)
        b = builder.of(Origin((str(name.name),)))
        first, *rest = pieces = b.pieces(value)
        is_whole = first.offset == 0 and first.buffer.nbytes == first.size * dtype.itemsize
        is_free = not first.is_constant and first.buffer not in taken
        is_laid_out = first.is_dense(
            CHANNELS_LAST if name in self._channels_last else range(first.rank)
        )
        if rest or not (is_whole and is_free and is_laid_out and first.dtype == dtype):
            first = b.map(pieces, Formula().over(self._new_port(name, value.shape, dtype)), "copy")
        taken.add(first.buffer)
        return first


def _lower(unit: Unit | AttentionUnit, b: PlanBuilder, values: Values) -> None:
    try:
        if isinstance(unit, Unit):
            unit.lower(b, values)
            return
        is_fused = unit.lower(b, values)
    except ConvoltError as error:
        blamed = f"{describe(unit.first)}: "
        raise type(error)(blamed + str(error).removeprefix(blamed)) from error
    for part in () if is_fused else unit.parts:
        _lower(part, b, values)


def _named(value: ir.Value, array: Static) -> Planned:
    if value.dtype not in NUMBERS:
        return array  # only host operators read it
    return Tensor.wrap(np.require(array, requirements=["C", "A"]), str(value.name))

"""A run of nodes that all have kernels, planned once for each set of input shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.codegen import Target
from convolt.graph.variation import Variation
from convolt.lower.partition import Roles, Stage
from convolt.lower.stage import CHANNELS_LAST, InputSpec, StageLowering
from convolt.plan import Trace
from convolt.plan.linked import LinkedPlan
from convolt.plan.planner import Planner, Request
from convolt.plan.script import Scripted
from convolt.runtime import Setup, Workspace, dense
from convolt.runtime.workers import lent_team

MOST_PLANS = 32
_MOST_RECURRING_PLANS = 256


@dataclass(frozen=True)
class Settings:
    """What all the graphs of a model share."""

    opsets: Mapping[str, int]
    target: Target
    threads: int
    disabled: frozenset[str]
    returned: Collection[ir.Value]
    """The model's outputs. Only these are rounded if they are half floats."""
    variation: Variation
    is_fast: bool


class NativeStage:
    """Turns input arrays into output arrays through generated code."""

    def __init__(self, stage: Stage, roles: Roles, settings: Settings) -> None:
        self.inputs, self.outputs, self._settings = stage.inputs, stage.outputs, settings
        self._lowering = StageLowering(stage, roles, settings.disabled, settings.returned)
        self.decisions = self._lowering.decisions
        # The contents of these inputs shape the plan, so they are part of its key.
        wanted = {value for node in stage.nodes for value in roles.static_inputs(node)}
        self._is_static = [value in wanted or value in roles.static for value in self.inputs]
        self.depends_on_contents = any(self._is_static)
        self._ports = [
            (position, _channels_last if value in roles.channels_last else dense)
            for position, value in enumerate(self.inputs)
            if not self._is_static[position]
        ]
        # No later node needs what it computes.
        self._is_last = all(
            value in settings.returned and set(value.consumers()).issubset(stage.nodes)
            for value in self.outputs
        )
        self.planner = Planner(MOST_PLANS, _MOST_RECURRING_PLANS)
        self.has_stored_plans = False

    def run(
        self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None = None
    ) -> list[Any]:
        if trace is not None and trace.is_outline and self._is_last:
            return self.plan(arrays).outline(trace)
        return self.plan(arrays).run(workspace, self.ports(arrays), trace)

    def ports(self, arrays: Sequence[Any]) -> list[NDArray[Any]]:
        """Return the arrays that a plan reads when it runs, laid out as it expects them."""
        return [arrange(arrays[position]) for position, arrange in self._ports]

    def plan(self, arrays: Sequence[NDArray[Any]], *, is_lasting: bool = False) -> LinkedPlan:
        """Return the plan for inputs like these. One that is to last is never a draft."""
        pairs = list(zip(arrays, self._is_static, strict=True))
        key = tuple([(x.shape, x.dtype, is_static and x.tobytes()) for x, is_static in pairs])
        if not is_lasting and (linked := self.planner.find(key)) is not None:
            return linked
        specs = [
            InputSpec(x.shape, x.dtype, np.array(x) if is_static else None)
            for x, is_static in pairs
        ]
        settings, inputs = self._settings, self._lowering.inputs(specs)
        describe = Scripted(self._lowering.script, inputs)
        # A second size suggests a stream of them, which must not keep compiling.
        setup = Setup(
            settings.target,
            fits_tiles=not (self.planner.plans or self.has_stored_plans),
            threads=settings.threads,
            is_fast=settings.is_fast,
        )
        request = Request(describe, setup, settings.threads, settings.disabled, lent_team.get())
        return self.planner.make(key, request, is_lasting=is_lasting)


def _channels_last(image: NDArray[Any]) -> NDArray[Any]:
    return dense(image.transpose(CHANNELS_LAST))

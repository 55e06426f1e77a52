"""The steps for one set of input shapes, as data: kernels, constants and offsets, but no code."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from convolt.codegen import INT64
from convolt.plan.builder import IndexCheck, PlanBuilder, Step
from convolt.plan.depth_first import choose_runs
from convolt.plan.values import Static
from convolt.runtime import Blueprint, Buffer, Output, Tensor, chain


class Ports(NamedTuple):
    """The buffers that each run supplies. An output fills its own, or is known already."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor | Static]

    def buffers(self, calls: int, checks: Sequence[IndexCheck]) -> tuple[Tensor, list[Buffer]]:
        """Return the clocks of a plan with these ports, and all the buffers that it is given."""
        clocks = Tensor.empty((1 + calls,), INT64)
        ported = (*self.inputs, *self.outputs, clocks, *(check.found for check in checks))
        return clocks, [port.buffer if type(port) is Tensor else Buffer(0) for port in ported]


class Plan(NamedTuple):
    """Its ports are the inputs, the outputs, the chains' clocks, and the checks' findings."""

    blueprint: Blueprint
    outputs: list[Output]
    index_checks: list[IndexCheck]
    steps: Iterable[Step]
    """For reports, without their calls."""
    step_edges: list[int]
    """Where each step's calls begin, as if none were chained."""
    call_edges: list[int]
    """The same for each call of the blueprint."""

    @staticmethod
    def of(
        b: PlanBuilder, ports: Ports, threads: int, *, chains: bool, has_team: bool = False
    ) -> Plan:
        calls = [call for step in b.steps for call in step.calls]
        clocks, buffers = ports.buffers(len(calls), b.index_checks)
        call_edges = list(range(len(calls) + 1))
        for run in reversed(choose_runs(b.setup, calls, set(buffers)) if chains else []):
            span = slice(run.start, run.stop)
            timing = clocks, clocks.slice(0, 1 + run.start, run.stop - run.start)
            calls[span] = [chain(b.setup, calls[span], run.sweeps, run.inner, run.bands, timing)]
            call_edges[span] = [run.start]
        return Plan(
            blueprint=Blueprint.of(
                calls, buffers, threads, b.setup.schedule.claims, has_team=has_team
            ),
            outputs=list(map(Output.of, ports.outputs)),
            index_checks=b.index_checks,
            steps=[step._replace(calls=()) for step in b.steps],
            step_edges=list(itertools.accumulate((len(s.calls) for s in b.steps), initial=0)),
            call_edges=call_edges,
        )

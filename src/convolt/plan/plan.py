"""The steps for one set of input shapes, as data: kernels, constants and offsets, but no code."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import INT64, DType
from convolt.plan.builder import IndexCheck, PlanBuilder, Step
from convolt.plan.depth_first import choose_runs
from convolt.plan.values import Static
from convolt.runtime import Blueprint, Buffer, Shape, Tensor, chain, new_result


class Ports(NamedTuple):
    """The buffers that each run supplies. An output fills its own, or is known already."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor | Static]


class Output(NamedTuple):
    """How to make the array of a result."""

    stored_shape: Shape
    dtype: DType
    axes: Sequence[int] | None = None
    """How to turn an array of the stored shape into the result."""
    known: Static | None = None

    @staticmethod
    def of(result: Tensor | Static) -> Output:
        if not isinstance(result, Tensor):
            return Output(result.shape, result.dtype, known=result)
        if result.is_contiguous:
            return Output(result.shape, result.dtype)
        stored = result.permute(result.order)
        return Output(stored.shape, result.dtype, np.argsort(result.order).tolist())

    @property
    def shape(self) -> Shape:
        return tuple(self.stored_shape[axis] for axis in self.axes or range(len(self.stored_shape)))

    @property
    def order(self) -> Sequence[int]:
        """The result's axes from outermost to innermost in memory."""
        return np.argsort(self.axes).tolist() if self.axes else range(len(self.stored_shape))

    def allocate(self) -> NDArray[Any]:
        if self.known is not None:
            return self.known.copy()
        stored = new_result(self.stored_shape, self.dtype)
        return stored if self.axes is None else stored.transpose(self.axes)


class Plan(NamedTuple):
    """Its ports are the inputs, the outputs, the chains' clocks, and the checks' findings."""

    blueprint: Blueprint
    outputs: list[Output]
    index_checks: list[IndexCheck]
    steps: list[Step]
    """For reports, without their calls."""
    step_edges: list[int]
    """Where each step's calls begin, as if none were chained."""
    call_edges: list[int]
    """The same for each call of the blueprint."""

    @staticmethod
    def of(b: PlanBuilder, ports: Ports, threads: int, *, chains: bool) -> Plan:
        calls = [call for step in b.steps for call in step.calls]
        clocks = Tensor.empty((1 + len(calls),), INT64)
        ported = (*ports.inputs, *ports.outputs, clocks, *(c.found for c in b.index_checks))
        buffers = [port.buffer if isinstance(port, Tensor) else Buffer(0) for port in ported]
        call_edges = list(range(len(calls) + 1))
        for run in reversed(choose_runs(b.setup, calls, set(buffers)) if chains else []):
            span = slice(run.start, run.stop)
            timing = clocks, clocks.slice(0, 1 + run.start, run.stop - run.start)
            calls[span] = [chain(b.setup, calls[span], run.sweeps, run.inner, run.bands, timing)]
            call_edges[span] = [run.start]
        return Plan(
            blueprint=Blueprint.of(calls, buffers, threads, b.setup.schedule.claims),
            outputs=list(map(Output.of, ports.outputs)),
            index_checks=b.index_checks,
            steps=[step._replace(calls=()) for step in b.steps],
            step_edges=list(itertools.accumulate((len(s.calls) for s in b.steps), initial=0)),
            call_edges=call_edges,
        )

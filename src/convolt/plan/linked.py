"""A plan whose kernels are compiled and whose weights are packed, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import InputError
from convolt.plan.plan import Plan
from convolt.plan.trace import StepReport, Trace
from convolt.runtime import Executable, Status, Stencil, Workspace
from convolt.runtime.tensor import address_of
from convolt.system import TICK_SECONDS

_Array = NDArray[Any]
_NO_CLOCKS = np.zeros(1, np.int64)
_NO_CLOCKS_AT = _NO_CLOCKS.ctypes.data


class LinkedPlan:
    """Any number of threads may run it, each in a workspace of its own."""

    def __init__(
        self,
        plan: Plan,
        exact: Callable[[], LinkedPlan] | None,
        team: int = 0,
        stencil: Stencil | None = None,
    ) -> None:
        """Exact gives the same plan without fast forms, for a run that those report on."""
        self.plan, self._exact = plan, exact
        self._executable = Executable(plan.blueprint, team, stencil)

    def run(
        self,
        workspace: Workspace,
        inputs: Sequence[_Array],
        trace: Trace | None = None,
        outputs: list[_Array] | None = None,
    ) -> list[_Array]:
        """Return the outputs, which are new unless they are given."""
        # Comprehensions here would take as long as a tiny operator's kernel.
        results, findings, addresses = outputs or [], [], []
        for output in () if outputs else self.plan.outputs:
            results.append(output.allocate())
        for check in self.plan.index_checks:
            findings.append(np.zeros(check.found.shape, np.int64))
        for port in (*inputs, *results, _NO_CLOCKS, *findings):
            addresses.append(address_of(port))
        if trace is None:
            status = self._executable.run_at(workspace, addresses)
        else:
            status = self._run_traced(workspace, (*inputs, *results), findings, trace)
        if not status:
            return results
        if status != Status.BAD_INDEX:
            assert self._exact is not None, "only a fast form reports anything else"
            return self._exact().run(workspace, inputs, trace, results)
        # The first in order, since a later node may have read what an earlier one skipped.
        pairs = zip(self.plan.index_checks, findings, strict=True)
        (origin, size, _, complaint, lowest), (_, index) = next(p for p in pairs if p[1][0])
        raise InputError(
            f"{origin.operators[0]} node {origin.names[0]!r}: "
            + complaint.format(lowest=lowest, highest=size - 1, index=index)
        )

    def outline(self, trace: Trace) -> list[_Array]:
        """Report the steps without running them, and return outputs that hold anything."""
        self._report(trace, [0.0] * (len(self.plan.step_edges) - 1))
        return [output.allocate() for output in self.plan.outputs]

    def _report(self, trace: Trace, seconds: Sequence[float]) -> None:
        trace.steps += map(StepReport.of, self.plan.steps, seconds)
        trace.arena_bytes = max(trace.arena_bytes, self.plan.blueprint.arena_bytes)

    def run_at(self, workspace: Workspace, addresses: Sequence[int]) -> bool:
        """Run on the addresses of the inputs and outputs. If this gives False, use `run`."""
        return not (
            self.plan.index_checks
            or self._executable.run_at(workspace, (*addresses, _NO_CLOCKS_AT))
        )

    def _run_traced(
        self, workspace: Workspace, arrays: Sequence[_Array], findings: list[_Array], trace: Trace
    ) -> int:
        plan = self.plan
        clocks = np.ones(1 + plan.step_edges[-1], np.int64)
        stamps = np.zeros(len(plan.call_edges), np.int64)
        status = self._executable.run(workspace, (*arrays, clocks, *findings), stamps)
        # A chain's time is divided among its calls as their threads spent it.
        spent = np.cumsum([0, *clocks[1:]])
        times = np.interp(spent[plan.step_edges], spent[plan.call_edges], stamps - stamps[0])
        self._report(trace, (np.diff(times) * TICK_SECONDS).tolist())
        return status

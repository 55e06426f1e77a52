"""The steps for one set of input shapes, linked and ready to run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import InputError
from convolt.plan.builder import IndexCheck, Static, Step
from convolt.plan.depth_first import choose_runs
from convolt.plan.trace import StepReport, Trace
from convolt.runtime import Executable, Setup, Tensor, Workspace, chain, new_result

_NO_CLOCKS = np.zeros(1, np.int64)


class Plan:
    """Inputs and outputs are whole, contiguous buffers. A static output is known already."""

    def __init__(
        self,
        setup: Setup,
        steps: Sequence[Step],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor | Static],
        *,
        chains: bool,
        index_checks: Sequence[IndexCheck] = (),
    ) -> None:
        self._steps = [step._replace(calls=()) for step in steps]  # the program has what it needs
        self._edges = list(itertools.accumulate((len(step.calls) for step in steps), initial=0))
        self._outputs, self._index_checks = outputs, index_checks
        calls = [call for step in steps for call in step.calls]
        clocks = Tensor.empty((1 + len(calls),), _NO_CLOCKS.dtype)
        ports = [port.buffer for port in (clocks, *inputs, *outputs) if isinstance(port, Tensor)]
        ports += [check.found.buffer for check in index_checks]
        self._lengths = [1] * len(calls)  # how many of the steps' calls each linked call stands for
        for run in reversed(choose_runs(setup, calls, set(ports)) if chains else []):
            span = slice(run.start, run.stop)
            timing = clocks, clocks.slice(0, 1 + run.start, run.stop - run.start)
            calls[span] = [chain(setup, calls[span], run.sweeps, run.inner, run.bands, timing)]
            self._lengths[span] = [run.stop - run.start]
        self._program = Executable(calls, ports, setup.threads)
        self.runs = 0
        self.is_draft = False
        """Whether it was made in haste, and is worth making again if its shapes recur."""

    def run(
        self, workspace: Workspace, inputs: Sequence[NDArray[Any]], trace: Trace | None = None
    ) -> list[NDArray[Any]] | None:
        """Return new output arrays, or None if a kernel doubted them."""
        self.runs += 1
        ports, results = [_NO_CLOCKS, *inputs], []
        for output in self._outputs:
            if isinstance(output, Tensor):
                ports.append(new_result(output.shape, output.dtype))
                results.append(ports[-1])
            else:
                results.append(output.copy())
        findings = [np.empty(check.found.shape, np.int64) for check in self._index_checks]
        ports += findings
        is_sound = (
            self._program.run(workspace, ports)
            if trace is None
            else self._run_traced(workspace, ports, trace)
        )
        if not is_sound:
            return None
        # The first in order, since a later node may have read what an earlier one skipped.
        for number, (is_bad, index) in enumerate(findings):
            if is_bad:
                origin, size, _ = self._index_checks[number]
                raise InputError(
                    f"{origin.operators[0]} node {origin.names[0]!r}: "
                    f"indices must be in [{-size}, {size - 1}], got {index}"
                )
        return results

    def _run_traced(self, workspace: Workspace, ports: list[NDArray[Any]], trace: Trace) -> bool:
        ports[0] = clocks = np.ones(1 + self._edges[-1], np.int64)
        stamps = np.zeros(len(self._lengths) + 1, np.int64)
        is_sound = self._program.run(workspace, ports, stamps)
        # A chain's time is divided among its calls as their threads spent it.
        spent = np.cumsum([0, *clocks[1:]])
        times = np.interp(
            spent[self._edges], spent[np.cumsum([0, *self._lengths])], stamps - stamps[0]
        )
        trace.steps += map(StepReport.of, self._steps, (np.diff(times) / 1e9).tolist())
        trace.arena_bytes = max(trace.arena_bytes, self._program.arena_bytes)
        return is_sound

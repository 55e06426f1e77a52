"""The steps for one set of input shapes, linked and ready to run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.plan.builder import Static, Step
from convolt.plan.trace import StepReport, Trace
from convolt.runtime import Program, Tensor, Workspace, new_result


class Plan:
    """Inputs and outputs are whole, contiguous buffers. A static output is known already."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor | Static],
        threads: int,
    ) -> None:
        self._steps = [step._replace(calls=()) for step in steps]  # the program has what it needs
        self._edges = list(itertools.accumulate((len(step.calls) for step in steps), initial=0))
        self._outputs = outputs
        ports = [port.buffer for port in (*inputs, *outputs) if isinstance(port, Tensor)]
        self._program = Program([call for step in steps for call in step.calls], ports, threads)

    def run(
        self, workspace: Workspace, inputs: Sequence[NDArray[Any]], trace: Trace | None = None
    ) -> list[NDArray[Any]] | None:
        """Return new output arrays, or None if a kernel doubted them."""
        ports, results = list(inputs), []
        for output in self._outputs:
            if isinstance(output, Tensor):
                ports.append(new_result(output.shape, output.dtype))
                results.append(ports[-1])
            else:
                results.append(output.copy())
        if trace is None:
            return results if self._program.run(workspace, ports) else None
        stamps = np.zeros(self._edges[-1] + 1, np.int64)
        is_sound = self._program.run(workspace, ports, stamps)
        trace.steps += map(
            StepReport.of, self._steps, (np.diff(stamps[self._edges]) / 1e9).tolist()
        )
        trace.arena_bytes = max(trace.arena_bytes, self._program.arena_bytes)
        return results if is_sound else None

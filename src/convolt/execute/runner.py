"""One graph as a list of stages: a model's own, or the branch or body of one of its nodes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import onnx_ir as ir

from convolt.execute.control import BranchStage, ControlStage
from convolt.execute.native import NativeStage, Settings
from convolt.execute.rows import RowStage
from convolt.execute.slow_nodes import will_matter
from convolt.graph import Decision
from convolt.graph.evaluation import HostNode
from convolt.graph.nodes import bodies, captured, constant, is_control
from convolt.lower.partition import Kind, Roles, partition
from convolt.plan import StepReport, Trace
from convolt.runtime import Workspace


class Runnable(Protocol):
    """Turns the arrays of some values into those of others, and leaves the first unchanged."""

    @property
    def inputs(self) -> Sequence[ir.Value]: ...

    @property
    def outputs(self) -> Sequence[ir.Value]: ...

    def run(
        self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None
    ) -> list[Any]: ...


class Runner:
    """Runs a graph on its inputs, followed by the variables that it reads from outer scopes.

    The results may be views of those, or of weights.
    """

    def __init__(self, graph: ir.Graph, settings: Settings) -> None:
        self.captured = [value for value in captured(graph) if constant(value) is None]
        self.inputs, self.outputs = [*graph.inputs, *self.captured], list(graph.outputs)
        self.stages: list[Runnable] = []
        self.decisions: list[Decision] = []
        self.slow_nodes: list[ir.Node] = []
        roles = Roles(graph, settings.opsets, settings.variation)
        for stage in partition(graph, roles):
            if stage.kind == Kind.PYTHON:
                self.stages += [
                    self._outside_kernels(node, roles, settings) for node in stage.nodes
                ]
            else:
                build = RowStage if stage.kind == Kind.ROWS else NativeStage
                self.stages.append(native := build(stage, roles, settings))
                self.decisions += native.decisions
        read = [*(value for stage in self.stages for value in stage.inputs), *self.outputs]
        self.fresh = {value for stage in self.stages for value in _fresh_outputs(stage)}
        """The values whose arrays are new in each run, and share no memory."""

        # A run keeps its arrays in a list: the inputs first, and then one place for each value.
        made, given = [value for stage in self.stages for value in stage.outputs], set(self.inputs)
        inner = [value for value in dict.fromkeys((*read, *made)) if value not in given]
        places = {value: place for place, value in enumerate((*self.inputs, *inner))}
        self._start = [constant(value) for value in inner]

        def placed(values: Sequence[ir.Value]) -> list[int]:
            return [places[value] for value in values]

        self._results = placed(self.outputs)
        finished = _last_reads(self.stages, kept=set(self.outputs))
        self._steps = [
            (stage, placed(stage.inputs), placed(stage.outputs), placed(done))
            for stage, done in zip(self.stages, finished, strict=True)
        ]

    def run(self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None) -> list[Any]:
        values, poll = [*arrays, *self._start], workspace.poll
        if poll is not None:
            poll()  # a loop's body may have no stages
        for stage, sources, targets, finished in self._steps:
            results = stage.run(workspace, [values[place] for place in sources], trace)
            for place, result in zip(targets, results, strict=True):
                values[place] = result
            for place in finished:
                values[place] = None
            if poll is not None:
                poll()
        return [values[place] for place in self._results]

    def _outside_kernels(self, node: ir.Node, roles: Roles, settings: Settings) -> Runnable:
        if not is_control(node):
            host = HostNode(node, settings.opsets)
            if is_slow := node not in roles.placement.hosted and will_matter(host):
                self.slow_nodes.append(node)
            return _HostStage(host, is_slow=is_slow)
        runners = {name: Runner(graph, settings) for name, graph in bodies(node).items()}
        for runner in runners.values():
            self.decisions += runner.decisions
            self.slow_nodes += runner.slow_nodes
        if node.op_type == "If":
            return BranchStage(node, runners)
        return ControlStage(node, settings.opsets[""], runners)


class _HostStage:
    """A node without a kernel, or one whose sizes vary too much to plan it."""

    def __init__(self, host: HostNode, *, is_slow: bool) -> None:
        self._is_slow = is_slow
        self._host, self.inputs, self.outputs = host, host.inputs, host.outputs

    def run(self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None) -> list[Any]:
        start = time.perf_counter()
        is_skipped = trace is not None and trace.is_outline and self._is_slow
        results = (is_skipped and self._host.blank_results(arrays)) or self._host(arrays)
        if trace is not None:
            trace.steps.append(self._report(arrays, results, time.perf_counter() - start))
        return results

    def _report(self, arrays: Sequence[Any], results: Sequence[Any], seconds: float) -> StepReport:
        node = self._host.node
        return StepReport(
            algorithm="onnx.reference" if self._host.is_borrowed else "host",
            nodes=(node.name or str(self.outputs[0].name),),
            operators=(node.op_type,),
            input_shapes=tuple(getattr(x, "shape", ()) for x in arrays),
            shape=getattr(results[0], "shape", ()),
            layout="plain",
            flops=0,
            bytes=sum(getattr(x, "nbytes", 0) for x in (*arrays, *results)),
            native=False,
            seconds=seconds,
        )


def _fresh_outputs(stage: Runnable) -> Sequence[ir.Value]:
    if isinstance(stage, BranchStage):
        return stage.fresh
    return stage.outputs if isinstance(stage, NativeStage) else ()


def _last_reads(stages: Sequence[Runnable], kept: set[ir.Value]) -> list[list[ir.Value]]:
    """Return, for each stage, the values whose memory is free after it."""
    last = {value: stage for stage in stages for value in (*stage.outputs, *stage.inputs)}
    finished = defaultdict(list)
    for value in last.keys() - kept:
        finished[last[value]].append(value)
    return [finished[stage] for stage in stages]

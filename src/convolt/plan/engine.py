"""A rewritten graph, ready to run on inputs of any size."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convolt.codegen import Target
from convolt.errors import ModelError, ShapeError
from convolt.graph import RULES, rewrite, rules_without
from convolt.graph.evaluation import HostNode
from convolt.graph.nodes import constant
from convolt.plan.depth_first import DEPTH_FIRST
from convolt.plan.fusion import FUSION
from convolt.plan.native import NativeStage
from convolt.plan.partition import Roles, Stage, partition
from convolt.plan.trace import StepReport, Trace
from convolt.runtime import Workspace

REWRITES = (*(rule.__name__ for rule in RULES), FUSION, DEPTH_FIRST)
"""The names of all that can be disabled."""


class HostStage:
    """Nodes without a kernel, evaluated one by one."""

    def __init__(self, stage: Stage, roles: Roles) -> None:
        self.inputs, self.outputs = stage.inputs, stage.outputs
        self.nodes = [HostNode(node, roles.opsets) for node in stage.nodes]

    def run(
        self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None = None
    ) -> list[Any]:
        values = dict(zip(self.inputs, arrays, strict=True))
        for node in self.nodes:
            arguments = [values[v] if v in values else constant(v) for v in node.inputs]
            start = time.perf_counter()
            results = node(arguments)
            values.update(zip(node.outputs, results, strict=True))
            if trace is not None:
                trace.steps.append(
                    _report(node.node, arguments, results, time.perf_counter() - start)
                )
        # The evaluator may return views of feeds and weights.
        return [copy.deepcopy(values[value]) for value in self.outputs]


class Engine:
    """Runs the stages of a graph in order. Any number of threads may call it at once."""

    def __init__(
        self, model: ir.Model, target: Target, threads: int, disabled: Collection[str] = ()
    ) -> None:
        """Take over a loaded model, and apply all rewrites but the disabled ones."""
        self.decisions = rewrite(model, rules_without(disabled))
        self.model = model
        # A graph is full of cycles, so its weights would otherwise wait for the garbage collector.
        weakref.finalize(self, _drop_weights, model.graph).atexit = False
        self._inputs = {str(value.name): value for value in model.graph.inputs}
        self._outputs = list(model.graph.outputs)
        roles = Roles(model)
        self.stages = [
            NativeStage(stage, roles, target, threads, disabled)
            if stage.is_native
            else HostStage(stage, roles)
            for stage in partition(model.graph, roles)
        ]
        for stage in self.stages:
            self.decisions += stage.decisions if isinstance(stage, NativeStage) else []
        self._idle_workspaces: list[Workspace] = []

    @property
    def host_nodes(self) -> list[ir.Node]:
        stages = [stage for stage in self.stages if isinstance(stage, HostStage)]
        return [reference.node for stage in stages for reference in stage.nodes]

    def prepare(self) -> None:
        """Plan and compile the first stage now, if the model fixes its input shapes."""
        stage = self.stages[0] if self.stages else None
        if isinstance(stage, NativeStage) and not stage.depends_on_contents:
            specs = [(value.shape, value.dtype) for value in stage.inputs]
            if all(shape is not None and shape.is_static() for shape, _ in specs):
                try:
                    stage.plan([_placeholder(shape, dtype) for shape, dtype in specs])
                except ShapeError as error:
                    raise ModelError(str(error)) from error  # no feed could avoid it

    def run(self, feeds: Mapping[str, Any], trace: Trace | None = None) -> list[Any]:
        """Return all outputs. Trace gets an account of each step."""
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = Workspace()
        values = {value: feeds[name] for name, value in self._inputs.items()}
        for stage in self.stages:
            results = stage.run(workspace, [values[value] for value in stage.inputs], trace)
            values.update(zip(stage.outputs, results, strict=True))
        self._idle_workspaces.append(workspace)
        return [
            values[value] if value.producer() else copy.deepcopy(values.get(value, constant(value)))
            for value in self._outputs
        ]


def _report(
    node: ir.Node, arguments: Sequence[Any], results: Sequence[Any], seconds: float
) -> StepReport:
    shapes = tuple(getattr(value, "shape", ()) for value in (*arguments, results[0]))
    traffic = sum(getattr(value, "nbytes", 0) for value in (*arguments, *results))
    names, operators = (node.name or "",), (node.op_type,)
    return StepReport(
        "onnx.reference",
        names,
        operators,
        shapes[:-1],
        shapes[-1],
        "plain",
        0,
        traffic,
        False,
        seconds,
    )


def _drop_weights(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        value.const_value = None


def _placeholder(shape: Any, dtype: Any) -> Any:
    return np.broadcast_to(np.zeros((), dtype.numpy()), shape.numpy())

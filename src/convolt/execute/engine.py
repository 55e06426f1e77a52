"""A model, ready to run on inputs of any size."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from convolt.codegen import Target
from convolt.errors import ModelError, ShapeError
from convolt.execute.native import NativeStage, Settings
from convolt.execute.runner import Runner
from convolt.graph import RULES, rewrite, rules_without
from convolt.graph.variation import Variation
from convolt.lower.attention import ATTENTION
from convolt.lower.fusion import FUSION
from convolt.plan import Trace
from convolt.plan.builder import FAST_FORMS
from convolt.plan.depth_first import DEPTH_FIRST
from convolt.precision import FAST, FULL
from convolt.runtime import Workspace

REWRITES = (*(rule.__name__ for rule in RULES), FUSION, ATTENTION, DEPTH_FIRST, *sorted(FAST_FORMS))
"""The names of all that can be disabled."""


class Engine:
    """Rewrites a model and runs it. Any number of threads may call it at once."""

    def __init__(
        self,
        model: ir.Model,
        target: Target,
        threads: int,
        disabled: Collection[str] = (),
        precision: str = FULL,
    ) -> None:
        """Take over a loaded model, and apply all rewrites but the disabled ones."""
        self.decisions = rewrite(model, rules_without(disabled))
        self.model = model
        # A graph is full of cycles, so its weights would otherwise wait for the garbage collector.
        weakref.finalize(self, _drop_weights, list(model.graphs())).atexit = False
        settings = Settings(
            dict(model.opset_imports),
            target,
            threads,
            frozenset(disabled),
            frozenset(model.graph.outputs),
            Variation(model.graph),
            precision == FAST,
        )
        self._runner = Runner(model.graph, settings)
        self.decisions += self._runner.decisions
        self.slow_nodes = self._runner.slow_nodes
        """Those that have no kernel and will matter, at any depth."""
        self._names = [str(value.name) for value in model.graph.inputs]
        self._borrowed = [
            (position, value.dtype == ir.DataType.FLOAT16)
            for position, value in enumerate(model.graph.outputs)
            if value not in self._runner.fresh
        ]
        self._idle_workspaces: list[Workspace] = []

    def prepare(self) -> None:
        """Plan and compile the first stage now, if the model fixes its input shapes."""
        stage = next(iter(self._runner.stages), None)
        if isinstance(stage, NativeStage) and not stage.depends_on_contents:
            specs = [(value.shape, value.dtype) for value in stage.inputs]
            if all(shape is not None and shape.is_static() for shape, _ in specs):
                try:
                    stage.plan([_placeholder(shape, dtype) for shape, dtype in specs])
                except ShapeError as error:
                    raise ModelError(str(error)) from error  # no feed could avoid it

    def only_stage(self) -> NativeStage | None:
        """Return the stage, if a run is nothing but one plan that the feeds' shapes select."""
        stage = self._runner.stages[0] if len(self._runner.stages) == 1 else None
        if type(stage) is not NativeStage or stage.depends_on_contents:
            return None
        outputs = self._runner.outputs
        is_all = set(stage.inputs) <= set(self._runner.inputs) and set(outputs) <= set(
            stage.outputs
        )
        return stage if is_all else None

    def run(
        self,
        feeds: Mapping[str, Any],
        trace: Trace | None = None,
        poll: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Return all outputs. Trace gets an account of each step.

        Poll is called between stages, iterations and slices of native work, and may raise.
        """
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = Workspace()
        workspace.poll = poll
        results = self._runner.run(workspace, [feeds[name] for name in self._names], trace)
        workspace.poll = None
        self._idle_workspaces.append(workspace)
        for position, is_half in self._borrowed:
            results[position] = _owned(results[position], is_half)
        return results


def _owned(result: Any, is_half: bool) -> Any:
    """Copy what may be a view of a feed or a weight. Half floats have been kept wide until now."""
    if isinstance(result, list):
        return [_owned(item, is_half) for item in result]
    if not isinstance(result, np.ndarray):
        return copy.deepcopy(result)
    with np.errstate(over="ignore"):
        return np.array(result, np.float16 if is_half else None, order="C")


def _drop_weights(graphs: Collection[ir.Graph]) -> None:
    for value in (value for graph in graphs for value in graph.initializers.values()):
        value.const_value = None


def _placeholder(shape: Any, dtype: Any) -> Any:
    return np.broadcast_to(np.zeros((), dtype.numpy()), shape.numpy())

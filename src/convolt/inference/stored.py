"""A prepared model from the cache. It runs the sizes that were stored without loading its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import DType, Target
from convolt.collector import collector_paused
from convolt.inference.archive import Archive
from convolt.inference.served import ServedModel, Signature
from convolt.runtime import Blueprint, Executable, Output, Shape, Workspace, dense
from convolt.runtime.workers import lent_team
from convolt.signals import interruptible

if TYPE_CHECKING:
    from convolt.inference.compiled import CompiledModel
    from convolt.plan import Trace

Sizes = tuple[tuple[Shape, DType], ...]
"""Those of the feeds that a plan reads."""


class StoredPlan(NamedTuple):
    blueprint: Blueprint
    outputs: list[Output]


class Prepared(NamedTuple):
    """What is stored of a model. The appendix holds its rewritten graph, for all other runs."""

    signature: Signature
    sources: list[str]
    """The feeds that the plans read, in the order of their ports."""
    results: list[int]
    """For each output of the model, that of the plans."""
    plans: dict[Sizes, StoredPlan]
    external: dict[str, bytes]
    """The digest of each file of external data, by its location."""

    @staticmethod
    def of(
        model: CompiledModel,
        feeds: Mapping[str, Any],
        earlier: Iterable[Sizes],
        external: dict[str, bytes],
    ) -> Prepared | None:
        """Plan for these feeds and the earlier sizes. Return None if a run needs the graph."""
        stage = model.engine.only_stage()
        if stage is None or model.signature.zipmaps:
            return None
        sources, plans = [str(value.name) for value in stage.inputs], {}
        for sizes in dict.fromkeys([*earlier, _sizes([feeds[name] for name in sources])]):
            arrays = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in sizes]
            plan = stage.plan(arrays, is_lasting=True).plan
            plans[sizes] = StoredPlan(plan.blueprint.self_contained(), plan.outputs)
        results = [stage.outputs.index(value) for value in model.engine.model.graph.outputs]
        return Prepared(model.signature, sources, results, plans, external)


class StoredModel(ServedModel):
    """Other sizes, traces, and runs that a kernel reports on go to the `whole` model."""

    def __init__(
        self, archive: Archive, threads: int, target: Target, reload: Callable[[], CompiledModel]
    ) -> None:
        """Reload gives the model from its source, should the archive be damaged."""
        self._archive, self._reload, self.threads, self.target = archive, reload, threads, target
        self._prepared: Prepared = archive.contents
        super().__init__(self._prepared.signature)
        self._plans = {
            sizes: (
                Executable(blueprint, lent_team.get()),
                outputs,
                _spare_ports(blueprint, len(sizes) + len(outputs)),
            )
            for sizes, (blueprint, outputs) in self._prepared.plans.items()
        }
        self._idle_workspaces: list[Workspace] = []
        self._whole: CompiledModel | None = None

    @property
    def sizes(self) -> list[Sizes]:
        return list(self._plans)

    def whole(self) -> CompiledModel:
        if self._whole is None:
            with interruptible(), collector_paused():
                loaded = self._load()
            self._whole = self._whole or loaded  # another thread may have been first
        return self._whole

    def compute(
        self, feeds: Mapping[str, Any], trace: Trace | None, poll: Callable[[], None] | None
    ) -> list[Any]:
        is_plain = trace is None and self._defaults.isdisjoint(feeds)
        results = (
            self._archive.using(lambda: self._by_stored_plan(feeds, poll)) if is_plain else None
        )
        return self.whole().compute(feeds, trace, poll) if results is None else results

    def _by_stored_plan(
        self, feeds: Mapping[str, Any], poll: Callable[[], None] | None
    ) -> list[Any] | None:
        arrays = [feeds[name] for name in self._prepared.sources]
        if (plan := self._plans.get(_sizes(arrays))) is None:
            return None
        executable, outputs, spare = plan
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = Workspace()
        workspace.poll, results = poll, [output.allocate() for output in outputs]
        ports = [*map(dense, arrays), *results, *(np.zeros(size, np.uint8) for size in spare)]
        status = executable.run(workspace, ports)
        workspace.poll = None
        self._idle_workspaces.append(workspace)
        return None if status else [results[position] for position in self._prepared.results]

    def _load(self) -> CompiledModel:
        from convolt.inference.compiled import CompiledModel

        if (state := self._archive.appendix()) is None:
            return self._reload()
        return CompiledModel.restored(state, self.threads, self.target.name)


def _sizes(arrays: Iterable[NDArray[Any]]) -> Sizes:
    return tuple([(x.shape, x.dtype) for x in arrays])


def _spare_ports(blueprint: Blueprint, used: int) -> list[int]:
    """Return the bytes of the ports for clocks and findings, which only the whole model reads."""
    return blueprint.port_bytes[used:]

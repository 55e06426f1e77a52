"""A model that is loaded from ONNX, and the engines that run it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from convolt.imports import SYMPY, postponing

with postponing(*SYMPY):
    import onnx_ir as ir

from convolt.codegen import current_target
from convolt.data_files import FOLDER_ENTRY
from convolt.errors import ConvoltError
from convolt.execute import Engine
from convolt.graph import RULES, Source, freeze_defaults, load
from convolt.graph.external_data import external_locations
from convolt.graph.snapshot import Snapshot
from convolt.inference.optimized import save_optimized
from convolt.inference.options import SessionOptions, config_entry, wants_ort_format
from convolt.inference.overrides import apply_overrides
from convolt.inference.served import ServedModel, Signature
from convolt.inference.signature import ModelMetadata, Port
from convolt.inference.zipmap import ZipMap, detach_zipmaps
from convolt.plan import Trace
from convolt.runtime import thread_count
from convolt.signals import interruptible


class CompiledModel(ServedModel):
    after_first_run: Callable[[CompiledModel, Mapping[str, Any]], object] | None = None
    """If set, what is called once, with the model and feeds that have run."""

    def __init__(
        self,
        source: Source,
        options: SessionOptions,
        threads: int | None,
        target: str | None,
        disabled: frozenset[str],
        precision: str,
        *,
        note_external: Callable[[list[str]], None] | None = None,
    ) -> None:
        """Note_external gets the locations of external data, before any is read."""
        self.precision = precision
        self._wanted, self._disabled = (threads, target), disabled
        zipmaps: list[ZipMap] = []

        def edit(proto: onnx.ModelProto) -> None:
            apply_overrides(proto, options)
            zipmaps.extend(detach_zipmaps(proto))
            if note_external is not None:
                note_external(external_locations(proto))

        model = load(source, config_entry(options, FOLDER_ENTRY), edit)
        if options.optimized_model_filepath and not wants_ort_format(options):
            save_optimized(model.clone(), zipmaps, options, disabled)
        inputs = {str(value.name): Port(value) for value in model.graph.inputs}
        defaults = frozenset(inputs) & frozenset(model.graph.initializers)
        outputs = [Port(value) for value in model.graph.outputs]
        super().__init__(Signature(ModelMetadata.of(model), inputs, defaults, outputs, zipmaps))
        self._start(model, disabled)
        self.decisions = self.engine.decisions
        self.slow_operators = [node.op_type for node in self.engine.slow_nodes]
        for port, value in zip(self._outputs, model.graph.outputs, strict=True):
            port.learn(value)

    def _start(self, model: ir.Model, disabled: frozenset[str]) -> None:
        """Make all that belongs to this process and this CPU."""
        self.threads, self.target = thread_count(self._wanted[0]), current_target(self._wanted[1])
        # Defaults are compiled in as constants. Feeding one needs the model as it was.
        self._original = model.clone() if self._defaults else None
        self._overriding: dict[frozenset[str], Engine] = {}
        self.engine = self._compile(model, frozenset(), disabled)
        self.engine.prepare()

    def __getstate__(self) -> tuple[dict[str, Any], Snapshot]:
        """A pickle holds the model itself, which the receiver compiles for its own CPU."""
        local = ("_original", "_overriding", "engine", "threads", "target", "after_first_run")
        state = {name: value for name, value in vars(self).items() if name not in local}
        return state, Snapshot.of(self._original or self.engine.model)

    def __setstate__(self, pickled: tuple[dict[str, Any], Snapshot]) -> None:
        vars(self).update(pickled[0])
        # Only a model with defaults travels as it was. Rewriting another twice would change bits.
        applied = set() if self._defaults else {rule.__name__ for rule in RULES}
        with interruptible():
            self._start(pickled[1].restore(), self._disabled | applied)

    @staticmethod
    def restored(
        pickled: tuple[dict[str, Any], Snapshot], threads: int, target: str
    ) -> CompiledModel:
        """Return a stored model from what `__getstate__` gave, for these threads and target."""
        model = CompiledModel.__new__(CompiledModel)
        model.__setstate__((pickled[0] | {"_wanted": (threads, target)}, pickled[1]))
        if stage := model.engine.only_stage():
            stage.has_stored_plans = True
        return model

    def whole(self) -> CompiledModel:
        return self

    def compute(
        self, feeds: Mapping[str, Any], trace: Trace | None, poll: Callable[[], None] | None
    ) -> list[Any]:
        engine = self._engine_for(feeds) if self._defaults else self.engine
        results = engine.run(feeds, trace, poll)
        if self.after_first_run and (call := vars(self).pop("after_first_run", None)):
            call(self, feeds)
        return results

    def compile_for_other_sizes(self, feeds: Mapping[str, Any]) -> None:
        """Compile most of what other sizes need, by trying a larger batch, image, and both.

        A batch of one or two has kernels of its own, and so has a session's first size.
        """
        for axes in (slice(1), slice(1, None), slice(None)):
            larger = {
                name: _enlarged(feed, self._inputs[name].describe().shape, axes)
                for name, feed in feeds.items()
            }
            if any(larger[name] is not feeds[name] for name in feeds):
                with interruptible(), contextlib.suppress(ConvoltError):  # it may not take them
                    self.engine.run(larger, Trace(is_outline=True))

    def _engine_for(self, feeds: Mapping[str, Any]) -> Engine:
        overridden = self._defaults.intersection(feeds)
        if self._original is None or not overridden:
            return self.engine
        if overridden not in self._overriding:
            with interruptible():
                engine = self._compile(self._original.clone(), overridden, self._disabled)
            self._overriding[overridden] = engine
        return self._overriding[overridden]

    def _compile(
        self, model: ir.Model, overridden: frozenset[str], disabled: frozenset[str]
    ) -> Engine:
        freeze_defaults(model, overridden)
        return Engine(model, self.target, self.threads, disabled, self.precision)


def _enlarged(feed: Any, declared: Sequence[object], axes: slice) -> Any:
    """Repeat a feed along those of some axes that the model leaves free."""
    if isinstance(feed, np.ndarray):
        for axis in range(len(declared))[axes]:
            if not isinstance(declared[axis], int):
                feed = feed.repeat(2 if axis else 3, axis)
    return feed

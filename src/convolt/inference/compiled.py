"""A model that convolt serves: its signature, and the engines that run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from convolt.codegen import current_target
from convolt.errors import InputError
from convolt.execute import Engine
from convolt.graph import RULES, Source, freeze_defaults, load
from convolt.graph.external_data import FOLDER_ENTRY
from convolt.graph.snapshot import Snapshot
from convolt.inference.optimized import save_optimized, wants_ort_format
from convolt.inference.options import SessionOptions, config_entry
from convolt.inference.overrides import apply_overrides
from convolt.inference.signature import ModelMetadata, NodeArg, Port
from convolt.inference.zipmap import ZipMap, detach_zipmaps
from convolt.plan import Trace
from convolt.runtime import thread_count
from convolt.signals import interruptible


class CompiledModel:
    """Any number of threads may run it at once."""

    def __init__(
        self,
        source: Source,
        options: SessionOptions,
        threads: int | None,
        target: str | None,
        disabled: frozenset[str],
        precision: str,
    ) -> None:
        self.precision = precision
        self._wanted, self._disabled = (threads, target), disabled
        zipmaps: list[ZipMap] = []

        def edit(proto: onnx.ModelProto) -> None:
            apply_overrides(proto, options)
            zipmaps.extend(detach_zipmaps(proto))

        model = load(source, config_entry(options, FOLDER_ENTRY), edit)
        if options.optimized_model_filepath and not wants_ort_format(options):
            save_optimized(model.clone(), zipmaps, options, disabled)
        self.metadata = ModelMetadata.of(model)
        self._inputs = {str(value.name): Port(value) for value in model.graph.inputs}
        self._defaults = frozenset(self._inputs) & frozenset(model.graph.initializers)
        self._outputs = [Port(value) for value in model.graph.outputs]
        self._positions = {port.name: index for index, port in enumerate(self._outputs)}
        self._zipmaps = {self._positions[zipmap.output]: zipmap for zipmap in zipmaps}
        self._start(model, disabled)
        self.decisions = self.engine.decisions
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
        local = ("_original", "_overriding", "engine", "threads", "target")
        state = {name: value for name, value in vars(self).items() if name not in local}
        return state, Snapshot.of(self._original or self.engine.model)

    def __setstate__(self, pickled: tuple[dict[str, Any], Snapshot]) -> None:
        vars(self).update(pickled[0])
        # Only a model with defaults travels as it was. Rewriting another twice would change bits.
        applied = set() if self._defaults else {rule.__name__ for rule in RULES}
        with interruptible():
            self._start(pickled[1].restore(), self._disabled | applied)

    def inputs(self, *, with_default: bool) -> list[NodeArg]:
        ports = self._inputs.items()
        return [port.describe() for name, port in ports if (name in self._defaults) == with_default]

    def outputs(self) -> list[NodeArg]:
        ports = enumerate(self._outputs)
        return [(self._zipmaps.get(position) or port).describe() for position, port in ports]

    def run(
        self,
        names: Sequence[str],
        input_feed: Mapping[str, Any],
        trace: Trace | None = None,
        poll: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them if there are no names."""
        for name in names:
            if name not in self._positions:
                raise InputError(f"unknown output {name!r}; the model has {list(self._positions)}")
        feeds = self.checked(input_feed)
        engine = self._engine_for(feeds) if self._defaults else self.engine
        results = engine.run(feeds, trace, poll)
        for position, zipmap in self._zipmaps.items():
            results[position] = zipmap(results[position])
        return [results[self._positions[name]] for name in names] if names else results

    def checked(self, input_feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return the feeds as the engine takes them."""
        feeds = {}
        for name, feed in input_feed.items():
            if feed is None:
                continue
            if name not in self._inputs:
                raise InputError(f"unknown input {name!r}; the model takes {list(self._inputs)}")
            feeds[name] = self._inputs[name].checked(feed)
        if len(feeds) == len(self._inputs):
            return feeds
        for name, port in self._inputs.items():
            if port.is_optional:
                feeds.setdefault(name, None)
            elif name not in feeds and name not in self._defaults:
                raise InputError(
                    f"input {name!r} is missing: expected {port.describe().type} of shape "
                    f"{port.shape}, got feeds for {list(feeds)}"
                )
        return feeds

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

"""`InferenceSession`: ONNX Runtime's way to load and run a model."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from convolt.codegen import current_target
from convolt.errors import InputError
from convolt.execute import Engine
from convolt.graph import RULES, Source, freeze_defaults, load
from convolt.graph.external_data import FOLDER_ENTRY
from convolt.graph.snapshot import Snapshot
from convolt.inference.options import CPU_PROVIDER, RunOptions, SessionOptions, shows_warnings
from convolt.inference.signature import ModelMetadata, NodeArg, Port
from convolt.plan import Trace
from convolt.runtime import thread_count
from convolt.signals import interruptible

Provider = str | tuple[str, Mapping[Any, Any]]


class SlowOperatorWarning(UserWarning):
    """Some nodes of a model have no kernel, and run in NumPy."""


class InferenceSession:
    """A model, compiled for this CPU. `run` may be called from many threads at once."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        threads: int | None = None,
        target: str | None = None,
        disabled_optimizers: Collection[str] | None = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
    ) -> None:
        """Load a model. Threads outranks the options' count, and target CONVOLT_TARGET.

        Disabled_optimizers names rewrites to skip. Unknown names are passed over. The last two
        options are ONNX Runtime's, and change nothing.
        """
        self._options = options = sess_options or SessionOptions()
        if threads is None and options.intra_op_num_threads > 0:
            threads = options.intra_op_num_threads
        self._wanted = threads, target
        if isinstance(disabled_optimizers, str):
            disabled_optimizers = [disabled_optimizers]
        self._disabled = frozenset(disabled_optimizers or ())
        self._check_requests(providers)
        with interruptible():
            model = load(path_or_bytes, _data_folder(options))
            _fix_dimensions(model, getattr(options, "free_dimensions", {}))
            self._metadata = ModelMetadata.of(model)
            self._inputs = {str(value.name): Port(value) for value in model.graph.inputs}
            self._defaults = frozenset(self._inputs) & frozenset(model.graph.initializers)
            self._outputs = [Port(value) for value in model.graph.outputs]
            self._positions = {port.name: index for index, port in enumerate(self._outputs)}
            self._start(model, self._disabled)
        self.decisions = self._engine.decisions
        for port, value in zip(self._outputs, model.graph.outputs, strict=True):
            port.learn(value)
        self._warn_of_slow_nodes()

    def _start(self, model: ir.Model, disabled: frozenset[str]) -> None:
        """Make all that belongs to this process and this CPU."""
        self.threads, self.target = thread_count(self._wanted[0]), current_target(self._wanted[1])
        # Defaults are compiled in as constants. Feeding one needs the model as it was.
        self._original = model.clone() if self._defaults else None
        self._overriding: dict[frozenset[str], Engine] = {}
        self._engine = self._compile(model, frozenset(), disabled)
        self._engine.prepare()

    def __getstate__(self) -> tuple[dict[str, Any], Snapshot]:
        """A pickle holds the model itself, which the receiver compiles for its own CPU."""
        local = ("_original", "_overriding", "_engine", "threads", "target")
        state = {name: value for name, value in vars(self).items() if name not in local}
        return state, Snapshot.of(self._original or self._engine.model)

    def __setstate__(self, pickled: tuple[dict[str, Any], Snapshot]) -> None:
        vars(self).update(pickled[0])
        # Only a model with defaults travels as it was. Rewriting another twice would change bits.
        applied = set() if self._defaults else {rule.__name__ for rule in RULES}
        with interruptible():
            self._start(pickled[1].restore(), self._disabled | applied)

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them, as new arrays."""
        if run_options is not None and run_options.terminate:
            raise InputError("the run was not started, because run_options.terminate is set")
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list or None, got the string {output_names!r}")
        names = [] if output_names is None else list(output_names)
        if unknown := [name for name in names if name not in self._positions]:
            raise InputError(
                f"unknown output {unknown[0]!r}; the model has {list(self._positions)}"
            )
        engine, feeds = self._accept(input_feed)
        results = engine.run(feeds)
        return [results[self._positions[name]] for name in names] if names else results

    def trace(self, input_feed: Mapping[str, Any]) -> Trace:
        """Run once, and return what each step did and how long it took."""
        (engine, feeds), trace = self._accept(input_feed), Trace()
        engine.run(feeds, trace)
        return trace

    def get_inputs(self) -> list[NodeArg]:
        return [
            port.describe() for name, port in self._inputs.items() if name not in self._defaults
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [port.describe() for name, port in self._inputs.items() if name in self._defaults]

    def get_outputs(self) -> list[NodeArg]:
        return [port.describe() for port in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: object = None
    ) -> None:
        self._check_requests(providers)

    def disable_fallback(self) -> None:
        """Do nothing: there is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def _accept(self, input_feed: Mapping[str, Any]) -> tuple[Engine, dict[str, Any]]:
        """Check the feeds, and return them with the engine that takes them."""
        feeds = {}
        for name, feed in input_feed.items():
            if feed is None:
                continue
            if name not in self._inputs:
                raise InputError(f"unknown input {name!r}; the model takes {list(self._inputs)}")
            feeds[name] = self._inputs[name].checked(feed)
        for name, port in self._inputs.items():
            if port.is_optional:
                feeds.setdefault(name, None)
            elif name not in feeds and name not in self._defaults:
                raise InputError(
                    f"input {name!r} is missing: expected {port.describe().type} of shape "
                    f"{port.shape}, got feeds for {list(feeds)}"
                )
        overridden = self._defaults.intersection(feeds)
        if self._original is None or not overridden:
            return self._engine, feeds
        if overridden not in self._overriding:
            with interruptible():
                engine = self._compile(self._original.clone(), overridden, self._disabled)
            self._overriding[overridden] = engine
        return self._overriding[overridden], feeds

    def _compile(
        self, model: ir.Model, overridden: frozenset[str], disabled: frozenset[str]
    ) -> Engine:
        freeze_defaults(model, overridden)
        return Engine(model, self.target, self.threads, disabled)

    def _check_requests(self, providers: Sequence[Provider] | None) -> None:
        """Warn of what is asked for but not given. ONNX Runtime also falls back to the CPU."""
        given = [providers] if isinstance(providers, str) else providers or ()
        names = [provider[0] if isinstance(provider, tuple) else provider for provider in given]
        unmet = [f"the provider {name!r}" for name in names if name != CPU_PROVIDER]
        unmet += [
            name
            for name in ("enable_profiling", "optimized_model_filepath")
            if getattr(self._options, name)
        ]
        if unmet:
            self._warn(f"convolt runs on the CPU, without {', '.join(unmet)}", UserWarning)

    def _warn_of_slow_nodes(self) -> None:
        counts = Counter(node.op_type for node in self._engine.host_nodes)
        if counts:
            listed = ", ".join(f"{op_type} ({count})" for op_type, count in counts.items())
            self._warn(
                f"these nodes have no kernel, and run more slowly, in NumPy: {listed}",
                SlowOperatorWarning,
            )

    def _warn(self, message: str, category: type[Warning]) -> None:
        if shows_warnings(self._options.log_severity_level):
            warnings.warn(message, category, stacklevel=4)


def _data_folder(options: SessionOptions) -> str | None:
    with contextlib.suppress(KeyError, RuntimeError):  # the latter from ONNX Runtime's own class
        return options.get_session_config_entry(FOLDER_ENTRY)
    return None


def _fix_dimensions(model: ir.Model, sizes: Mapping[str, int]) -> None:
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                [
                    size if isinstance(size, int) else sizes.get(str(size.value), size)
                    for size in value.shape
                ]
            )

"""`InferenceSession`: ONNX Runtime's way to load and run a model."""

from __future__ import annotations

import copy
import os
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from convolt.errors import ConvoltError, InputError, ModelError, TerminatedError
from convolt.inference import handover, installed
from convolt.inference.background import Callback, run_later
from convolt.inference.binding import IOBinding
from convolt.inference.environment import CPU_PROVIDER, shows_warnings
from convolt.inference.exceptions import catchable
from convolt.inference.handover import Provider, Request, translated
from convolt.inference.opening import Recipe, open_model
from convolt.inference.options import RunOptions, SessionOptions, wants_ort_format
from convolt.inference.profiling import Profile
from convolt.inference.signature import ModelMetadata, NodeArg
from convolt.inference.values import OrtValue
from convolt.inference.warning import warn_caller
from convolt.precision import chosen_precision
from convolt.signals import interruptible

if TYPE_CHECKING:
    from convolt.execute import Engine
    from convolt.graph import Decision, Source
    from convolt.plan import Trace

_IDLE_KEYWORDS = {"enable_fallback", "read_config_from_model"}


class SlowOperatorWarning(UserWarning):
    """Some nodes of a model have no kernel, and are large enough for NumPy to be slow on them."""


class InferenceSession:
    """A model, compiled for this CPU. `run` may be called from many threads at once.

    Applications subclass it, and read `_model_path`, `_providers` and the like.
    """

    fallback_reason: str | None = None
    """Why the session runs on ONNX Runtime, if it does."""
    _peer: Any = None  # ONNX Runtime's session, in that case
    _request: Request | None = None  # kept only if the session may be handed over
    _profile: Profile | None = None
    _profiling_start_time_ns = 0
    _model_bytes: bytes | None = None

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        threads: int | None = None,
        target: str | None = None,
        precision: str | None = None,
        disabled_optimizers: Collection[str] | None = None,
        **keywords: Any,
    ) -> None:
        """Load a model. Threads outranks the options' count, and target CONVOLT_TARGET.

        Precision is "float32" or "fast", and outranks CONVOLT_PRECISION.
        Disabled_optimizers names rewrites to skip. Unknown names are passed over. ONNX Runtime's
        enable_fallback and read_config_from_model are accepted, and change nothing.
        """
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"a model must be a path or bytes, got {type(path_or_bytes).__name__}")
        source = os.fspath(path_or_bytes)
        self._sess_options = options = sess_options or SessionOptions()
        self._model_path = None if isinstance(source, bytes) else source
        if isinstance(source, bytes) and installed.is_replaced:
            self._model_bytes = source  # otherwise not worth a second copy of the weights
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._check_keywords(keywords)
        self.precision = chosen_precision(precision)
        if threads is None and options.intra_op_num_threads > 0:
            threads = options.intra_op_num_threads
        if isinstance(disabled_optimizers, str):
            disabled_optimizers = [disabled_optimizers]
        disabled = frozenset(disabled_optimizers or ())
        if installed.fallback is not None:
            kept = copy.copy(options) if isinstance(options, SessionOptions) else options
            keywords["disabled_optimizers"] = set(disabled)
            self._request = Request(source, kept, providers, provider_options, keywords)
            if self._use_accelerator(self._request):
                return
            if options.optimized_model_filepath:
                self._adopt(self._request.open(), "its optimised file was asked for")
                return
        self._warn_of_requests(providers)
        if failure := self._load(source, threads, target, disabled):
            self._hand_over(failure)
        else:
            self._warn_of_slow_nodes()

    def _load(
        self, source: Source, threads: int | None, target: str | None, disabled: frozenset[str]
    ) -> Exception | None:
        """Return what went wrong. What a signal handler raises is no failure of the model's."""
        options = self._sess_options
        profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        with interruptible():
            try:
                recipe = Recipe(source, options, threads, target, disabled, self.precision)
                self._compiled = open_model(recipe)
            except Exception as error:
                return error
        self._describe_engine()
        if profile is not None:
            profile.add_phase("session_initialization", 0)
            self._profile, self._profiling_start_time_ns = profile, profile.start_ns
            self._save_when_dropped = weakref.finalize(self, profile.save_if_owner)
        return None

    def _describe_engine(self) -> None:
        self.threads, self.target = self._compiled.threads, self._compiled.target

    @property
    def decisions(self) -> list[Decision]:
        """The rewrites that were made or declined."""
        return self._compiled.whole().decisions

    @property
    def _engine(self) -> Engine:
        return self._compiled.whole().engine

    def __getstate__(self) -> dict[str, Any]:
        if self._peer is not None:
            raise TypeError("a session that runs on ONNX Runtime cannot be pickled")
        local = ("_request", "_model_bytes", "_profile", "_save_when_dropped", "target")
        state = {name: value for name, value in vars(self).items() if name not in local}
        return state | {"_compiled": self._compiled.whole()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._describe_engine()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """A session that was handed over has all that ONNX Runtime's have."""
            if self._peer is None:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            found = getattr(self._peer, name)
            return handover.translating(found) if callable(found) else found

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them, as new arrays."""
        names = _listed(output_names)
        if self._peer is not None:
            return list(self._peer.run(names, *map(translated, (dict(input_feed), run_options))))
        try:
            if run_options is None and self._profile is None:
                return self._compiled.run(names, input_feed)
            return self._run_watched(names, input_feed, run_options)
        except ModelError as error:
            # Where sizes are open, some refusals come only with the first feed.
            return self._run_elsewhere(error, names, input_feed, run_options)
        except ConvoltError as error:
            catchable(error)
            raise

    _run = run  # for the other ways to run, which a subclass's own `run` must not see

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        if self._peer is not None:
            run = handover.translating(self._peer.run_with_ort_values)
            return list(run(_listed(output_names), dict(input_dict_ort_values), run_options))
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Check the feeds, and run on another thread. They must not change until the callback.

        That gets the results, user_data, and a message that is empty unless the run failed.
        """
        names, feeds = _listed(output_names), dict(input_feed)
        try:
            if self._peer is None:
                self._compiled.checked(feeds)
        except ConvoltError as error:
            catchable(error)
            raise
        run_later(lambda: self._run(names, feeds, run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        try:
            iobinding._run(self, run_options)
        except ConvoltError as error:
            catchable(error)
            raise

    def trace(self, input_feed: Mapping[str, Any], *, outline: bool = False) -> Trace:
        """Run once, and return what each step did and how long it took.

        An outline has no true times: it skips the last stage's work, and slow nodes give zeros.
        """
        if self._peer is not None:
            raise InputError(f"the session runs on ONNX Runtime: {self.fallback_reason}")
        self._compiled.run((), input_feed, trace := _new_trace(is_outline=outline))
        return trace

    def end_profiling(self) -> str:
        """Write the profile and return its path, or "" if none is being taken."""
        if self._peer is not None:
            return str(self._peer.end_profiling())
        if self._profile is None:
            return ""
        path, self._profile = self._profile.save(), None
        self._save_when_dropped.detach()
        return path

    def get_profiling_start_time_ns(self) -> int:
        if self._peer is not None:
            return int(self._peer.get_profiling_start_time_ns())
        return self._profiling_start_time_ns

    def get_inputs(self) -> list[NodeArg]:
        if self._peer is not None:
            return _described(self._peer.get_inputs())
        return self._compiled.inputs(with_default=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self._peer is not None:
            return _described(self._peer.get_overridable_initializers())
        return self._compiled.inputs(with_default=True)

    def get_outputs(self) -> list[NodeArg]:
        if self._peer is not None:
            return _described(self._peer.get_outputs())
        return self._compiled.outputs()

    def get_modelmeta(self) -> ModelMetadata:
        return self._compiled.metadata if self._peer is None else self._peer.get_modelmeta()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers if self._peer is None else self._peer.get_providers())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        options = (
            self._provider_options if self._peer is None else self._peer.get_provider_options()
        )
        return copy.deepcopy(options)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        if self._peer is not None:
            self._peer.set_providers(providers, provider_options)
            self._providers, self._provider_options = (
                self.get_providers(),
                self.get_provider_options(),
            )
            return
        if self._request is not None:
            self._request.providers, self._request.provider_options = providers, provider_options
            if self._use_accelerator(self._request):
                return
        self._warn_of_requests(providers)

    def disable_fallback(self) -> None:
        """Forbid a change of providers after a failed run, which only ONNX Runtime makes."""
        if self._peer is not None:
            self._peer.disable_fallback()

    def enable_fallback(self) -> None:
        if self._peer is not None:
            self._peer.enable_fallback()

    def _run_watched(
        self, names: list[str], feeds: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        def poll() -> None:
            if options is not None and options.terminate:
                raise TerminatedError("the run was stopped, because run_options.terminate is set")

        poll()
        if (profile := self._profile) is None:
            return self._compiled.run(names, feeds, None, poll)
        trace, start = _new_trace(), profile.now()
        results = self._compiled.run(names, feeds, trace, poll)
        profile.add_run(trace, start)
        return results

    def _use_accelerator(self, request: Request) -> bool:
        if (peer := request.open_on_accelerator()) is not None:
            wanted = ", ".join(handover.accelerators(peer.get_providers()))
            self._adopt(peer, f"{wanted} was asked for, and is available")
        return peer is not None

    def _hand_over(self, failure: Exception) -> None:
        """Raise the failure, unless ONNX Runtime may have the model and does better."""
        if self._request is None or not handover.is_worth_trying(failure):
            raise _caught_as(failure, None)
        with interruptible():
            try:
                peer = self._request.open()
            except Exception as theirs:
                raise _caught_as(failure, theirs) from failure.__cause__
        self._adopt(peer, str(failure) if isinstance(failure, ConvoltError) else repr(failure))

    def _run_elsewhere(
        self,
        failure: ModelError,
        names: list[str],
        feeds: Mapping[str, Any],
        options: RunOptions | None,
    ) -> list[Any]:
        if self._request is None or not handover.is_worth_trying(failure):
            raise catchable(failure)
        with interruptible():
            try:
                peer = self._request.open()
                results = peer.run(names, translated(dict(feeds)), translated(options))
            except Exception as theirs:
                raise _caught_as(failure, theirs) from failure.__cause__
        self._adopt(peer, str(failure))
        return list(results)

    def _adopt(self, peer: Any, reason: str) -> None:
        assert self._request is not None
        if self._peer is None:  # else another thread was first
            self._peer, self.fallback_reason = peer, reason
            self._providers, self._provider_options = (
                self.get_providers(),
                self.get_provider_options(),
            )
            handover.announce(self._request, reason)

    def _check_keywords(self, keywords: Collection[str]) -> None:
        for name in sorted(set(keywords) - _IDLE_KEYWORDS):
            message = f"InferenceSession got an unexpected keyword argument {name!r}"
            if not installed.is_replaced:
                raise TypeError(message)
            self._warn(f"{message}, and ignores it as ONNX Runtime does", UserWarning)

    def _warn_of_requests(self, providers: Sequence[Provider] | None) -> None:
        """Warn of what is asked for but not given. ONNX Runtime also falls back to the CPU."""
        names, options = handover.provider_names(providers), self._sess_options
        unmet = [f"the provider {name!r}" for name in handover.accelerators(names)]
        if handover.chooses_providers(options):
            unmet.append("the providers that the options choose")
        if options.optimized_model_filepath and wants_ort_format(options):
            unmet.append("writing optimized_model_filepath in the .ort format")
        if unmet:
            self._warn(f"convolt runs on the CPU, without {', '.join(unmet)}", UserWarning)

    def _warn_of_slow_nodes(self) -> None:
        counts = Counter(self._compiled.slow_operators)
        if counts:
            listed = ", ".join(f"{op_type} ({count})" for op_type, count in counts.items())
            self._warn(
                f"these nodes have no kernel, and run more slowly, in NumPy: {listed}",
                SlowOperatorWarning,
            )

    def _warn(self, message: str, category: type[Warning]) -> None:
        if shows_warnings(self._sess_options.log_severity_level):
            warn_caller(message, category)


def _new_trace(*, is_outline: bool = False) -> Trace:
    from convolt.plan import Trace  # a stored model does without the planner

    return Trace(is_outline=is_outline)


def _listed(output_names: Iterable[str] | None) -> list[str]:
    if isinstance(output_names, str):
        raise TypeError(f"output_names must be a list or None, got the string {output_names!r}")
    return [] if output_names is None else list(output_names)


def _described(ports: Iterable[Any]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, port.shape) for port in ports]


def _caught_as(failure: Exception, theirs: Exception | None) -> Exception:
    if theirs is not None:
        failure.add_note(f"ONNX Runtime fails too: {theirs}")
    return catchable(failure, theirs) if isinstance(failure, ConvoltError) else failure

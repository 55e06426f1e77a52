"""Give the installed ONNX Runtime a session that convolt cannot serve."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from convolt.errors import InputError, LimitError
from convolt.inference import installed
from convolt.inference.environment import CPU_PROVIDER
from convolt.inference.options import RunOptions, SessionOptions
from convolt.inference.values import OrtValue
from convolt.inference.warning import warn_caller

Provider = str | tuple[str, Mapping[Any, Any]]

# Every build lists Azure's, which runs only operators of its own.
_PLAIN_PROVIDERS = {CPU_PROVIDER, "AzureExecutionProvider"}
_ADDED_TO_NUMPY = 2  # as bfloat16 is


class FallbackWarning(UserWarning):
    """A session runs on ONNX Runtime, because convolt cannot serve it."""


@dataclass
class Request:
    """The arguments of a session, as ONNX Runtime would have got them."""

    source: str | bytes
    options: SessionOptions
    providers: Sequence[Provider] | None
    provider_options: Sequence[Mapping[Any, Any]] | None
    keywords: dict[str, Any]

    def open(self) -> Any:
        """Return ONNX Runtime's session."""
        assert installed.original is not None, "a request is kept only where there is a fallback"
        options = translated(self.options)
        session = installed.original.InferenceSession(
            self.source, options, self.providers, self.provider_options, **self.keywords
        )
        session.borrowed_options = self.options  # it reads the initializers where they lie
        return session

    def open_on_accelerator(self) -> Any:
        """Return ONNX Runtime's session if it has a provider that outranks the CPU's, or None."""
        assert installed.original is not None
        names = provider_names(self.providers)
        preferred = names[: names.index(CPU_PROVIDER)] if CPU_PROVIDER in names else names
        listed = set(installed.original.get_available_providers()) - _PLAIN_PROVIDERS
        if not (listed.intersection(preferred) or chooses_providers(self.options)):
            return None
        # A GPU build lists its providers even on a machine where they cannot start.
        session = self.open()
        return session if accelerators(session.get_providers()) else None


def provider_names(providers: Sequence[Provider] | None) -> list[str]:
    given = [providers] if isinstance(providers, str) else providers or ()
    return [provider if isinstance(provider, str) else provider[0] for provider in given]


def accelerators(names: Sequence[str]) -> list[str]:
    return [name for name in names if name not in _PLAIN_PROVIDERS]


def chooses_providers(options: SessionOptions) -> bool:
    return hasattr(options, "has_providers") and options.has_providers()


def is_worth_trying(error: Exception) -> bool:
    """Return whether a failure is convolt's own, and not the caller's mistake or wish."""
    if isinstance(error, LimitError):
        return not os.environ.get("CONVOLT_MAX_MEMORY")
    return not isinstance(error, InputError)


def announce(request: Request, reason: str) -> None:
    """Warn whatever the log's severity, which many libraries raise on their users' behalf."""
    name = "a model" if isinstance(request.source, bytes) else request.source
    warn_caller(f"{name} runs on ONNX Runtime, not convolt: {reason}", FallbackWarning)


def translated(argument: Any) -> Any:
    """Return an argument with convolt's values and options as ONNX Runtime's. Memory is shared."""
    original = installed.original
    assert original is not None
    if isinstance(argument, dict):
        return {name: translated(item) for name, item in argument.items()}
    if isinstance(argument, list) and any(type(item) is OrtValue for item in argument[:1]):
        return [translated(item) for item in argument]
    if type(argument) is OrtValue:
        # It keeps bare pointers to some values, so a twin must live as long as its original.
        argument.twin = argument.twin or _value(argument, original.OrtValue)
        return argument.twin
    if isinstance(argument, SessionOptions):
        return _session_options(argument, original.SessionOptions())
    if isinstance(argument, RunOptions):
        argument.twin = argument.twin or original.RunOptions()
        _copy_fields(argument, argument.twin)
        for entry in argument.config.items():
            if not _has_run_entry(argument.twin, *entry):  # it logs each one that is set again
                argument.twin.add_run_config_entry(*entry)
        return argument.twin
    return argument


def translating(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let one of ONNX Runtime's functions take convolt's values and options."""

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*map(translated, arguments), **translated(keywords))

    return call


def _value(ours: OrtValue, their_class: Any) -> Any:
    array = ours.numpy()
    if array.dtype.isbuiltin == _ADDED_TO_NUMPY:
        bits = array.view(f"u{array.itemsize}")
        return their_class.ortvalue_from_numpy_with_onnx_type(bits, ours.element_type())
    return their_class.ortvalue_from_numpy(array)


def _session_options(ours: SessionOptions, theirs: Any) -> Any:
    _copy_fields(ours, theirs)
    for entry in ours.config.items():
        theirs.add_session_config_entry(*entry)
    for entry_by_name in ours.free_dimensions.items():
        theirs.add_free_dimension_override_by_name(*entry_by_name)
    for entry_by_denotation in ours.denoted_dimensions.items():
        theirs.add_free_dimension_override_by_denotation(*entry_by_denotation)
    for name, value in ours.initializers.items():
        theirs.add_initializer(name, translated(value))
    if values := ours.external_initializers:
        theirs.add_external_initializers(list(values), [translated(v) for v in values.values()])
    if files := ours.external_files:
        theirs.add_external_initializers_from_files_in_memory(
            list(files), list(files.values()), [len(data) for data in files.values()]
        )
    for path in ours.custom_libraries:
        theirs.register_custom_ops_library(path)
    for method, arguments in ours.provider_choices:
        getattr(theirs, method)(*arguments)
    return theirs


def _copy_fields(ours: SessionOptions | RunOptions, theirs: Any) -> None:
    """Copy those that differ: some can be set only once, and older releases lack some."""
    for name in (field.name for field in fields(ours)):
        if hasattr(theirs, name):
            value, default = getattr(ours, name), getattr(theirs, name)
            if hasattr(default, "value"):  # an enumeration
                value = type(default)(int(value))
            elif isinstance(value, os.PathLike):
                value = os.fspath(value)
            if value != default:
                setattr(theirs, name, value)


def _has_run_entry(options: Any, key: str, value: str) -> bool:
    try:
        return bool(options.get_run_config_entry(key) == value)
    except RuntimeError:
        return False

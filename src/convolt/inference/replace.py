"""Make `import onnxruntime` give convolt."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from convolt.inference import environment, exceptions, installed, options
from convolt.inference.binding import IOBinding
from convolt.inference.handover import translating
from convolt.inference.session import InferenceSession
from convolt.inference.signature import ModelMetadata, NodeArg
from convolt.inference.values import OrtDevice, OrtValue


def _by_name(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


_OPTIONS = _by_name(
    options.SessionOptions,
    options.RunOptions,
    options.GraphOptimizationLevel,
    options.ExecutionMode,
    options.ExecutionOrder,
)
_CLASSES = _by_name(InferenceSession, IOBinding, OrtValue, NodeArg, ModelMetadata)
_SETTINGS = _by_name(environment.set_default_logger_severity, environment.set_seed)
_HARDWARE = _by_name(environment.get_available_providers, environment.get_device)
# An installed package keeps its own of these, so that its telemetry can still be turned off.
_THE_REST = _by_name(
    OrtDevice,
    environment.get_all_providers,
    environment.get_build_info,
    environment.get_version_string,
    environment.set_default_logger_verbosity,
    environment.enable_telemetry_events,
    environment.disable_telemetry_events,
    environment.preload_dlls,
)


def replace_onnxruntime(*, fallback: bool = True) -> None:
    """Make `onnxruntime` name convolt in this process, whether or not the real one is installed.

    Call it before importing the application: names already taken with `from onnxruntime import`
    keep their meaning. If the real one is installed, it gets the sessions that convolt cannot
    serve, each with a `FallbackWarning`, unless fallback is false. The last call counts.
    """
    if not installed.is_replaced:
        installed.original = _find_original()
        if installed.original is None:
            from convolt.inference.stand_in import install_stand_in  # slow to import

            install_stand_in(_OPTIONS | _CLASSES | _SETTINGS | _HARDWARE | _THE_REST)
        installed.is_replaced = True
    if installed.original is not None:
        installed.fallback = installed.original if fallback else None
        _swap_names(installed.original, fallback)


def _find_original() -> SimpleNamespace | None:
    try:
        package = importlib.import_module("onnxruntime")
    except ImportError:  # also if it is installed, but cannot load here
        return None
    # A bare folder of that name imports too.
    return SimpleNamespace(**vars(package)) if hasattr(package, "InferenceSession") else None


def _swap_names(original: SimpleNamespace, fallback: bool) -> None:
    """Change the package in place, so that its tools stay importable and use convolt."""
    theirs = vars(original)
    settings = {name: _both(ours, theirs[name]) for name, ours in _SETTINGS.items()}
    # An application must still see its GPU, or it would silently lose it.
    hardware = {name: theirs[name] for name in _HARDWARE} if fallback else _HARDWARE
    takers = {n: translating(theirs[n]) for n in ("ModelCompiler", "copy_tensors") if n in theirs}
    # Its own sessions read the other names of these inner modules.
    swaps = {
        "onnxruntime": _OPTIONS | _CLASSES | settings | hardware | takers,
        "onnxruntime.capi._pybind_state": _OPTIONS | settings,
        exceptions.MODULE: _OPTIONS | settings,
        "onnxruntime.capi.onnxruntime_inference_collection": _by_name(InferenceSession),
    }
    for name, names in swaps.items():
        vars(sys.modules[name]).update(names)
    OrtValue.register(original.OrtValue)


def _both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(ours)
    def call(value: int) -> None:
        ours(value)
        theirs(value)

    return call

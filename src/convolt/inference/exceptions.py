"""Make convolt's errors instances of ONNX Runtime's exception classes too.

An application may have taken those classes before the swap, so replacing their names is not enough.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from convolt.errors import ConvoltError, ModelError, TerminatedError

MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
NAMES = (
    *("Fail", "RuntimeException", "InvalidArgument", "InvalidGraph", "InvalidProtobuf"),
    *("NoSuchFile", "NotImplemented", "NoModel", "NotFound", "EngineError", "EPFail"),
    *("ModelLoaded", "ModelLoadCanceled", "ModelRequiresCompilation", "DeviceReset"),
)

_Error = TypeVar("_Error", bound=ConvoltError)


def catchable(error: _Error, theirs: Exception | None = None) -> _Error:
    """Widen an error's class, if ONNX Runtime's are loaded. Theirs is what it raised itself."""
    if type(error).__module__ == ConvoltError.__module__:  # else it has been widened
        names = [*_names(error), *{type(theirs).__name__}.intersection(NAMES)]
        error.__class__ = _widened(type(error), names)
    return error


def _names(error: ConvoltError) -> list[str]:
    """Where ONNX Runtime's choice depends on which of its checks comes first, name them all."""
    names = ["Fail", "RuntimeException"]
    if isinstance(error.__cause__, FileNotFoundError):
        return [*names, "NoSuchFile"]
    if isinstance(error.__cause__, DecodeError):
        return [*names, "InvalidProtobuf"]
    if isinstance(error, ModelError):
        return [*names, "InvalidArgument", "InvalidGraph", "NotImplemented"]
    return names if isinstance(error, TerminatedError) else [*names, "InvalidArgument"]


def _widened(own: type, names: list[str]) -> type[Any]:
    if (module := sys.modules.get(MODULE)) is None:
        return own
    return _joined(own, *[getattr(module, name) for name in dict.fromkeys(names)])


@functools.cache
def _joined(own: type, *others: type) -> type:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return _restored, (own, [other.__name__ for other in others], error.args), vars(error)

    return type(own.__name__, (own, *others), {"__module__": "convolt", "__reduce__": reduce})


def _restored(own: type, names: list[str], arguments: tuple[Any, ...]) -> Any:
    return _widened(own, names)(*arguments)

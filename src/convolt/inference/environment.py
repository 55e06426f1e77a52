"""ONNX Runtime's module functions: what the engine is, and settings for the whole process."""

from __future__ import annotations

import convolt
from convolt.errors import InputError

CPU_PROVIDER = "CPUExecutionProvider"
FOLLOWED_VERSION = "1.32.0"
"""The release of ONNX Runtime whose behaviour is followed. Applications compare versions."""

_ERROR_SEVERITY = 3
_default_severity = 2


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return FOLLOWED_VERSION


def get_build_info() -> str:
    return f"convolt {convolt.__version__}, following ONNX Runtime {FOLLOWED_VERSION}"


def set_seed(seed: int) -> None:
    """Make random operators without a seed repeatable, in the sessions that are made from now."""
    from convolt.host.random import seed_new_nodes

    seed_new_nodes(seed)


def set_default_logger_severity(severity: int) -> None:
    """Set 0 (verbose) to 4 (fatal). From 3 on, loading a model gives no warnings."""
    global _default_severity
    if severity not in range(5):
        raise InputError(f"the severity must be 0 to 4, got {severity!r}")
    _default_severity = severity


def shows_warnings(severity: int) -> bool:
    """Return whether a session with this log_severity_level warns."""
    return (_default_severity if severity < 0 else severity) < _ERROR_SEVERITY


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing: convolt writes no log."""


def enable_telemetry_events() -> None:
    """Do nothing: convolt has no telemetry."""


def disable_telemetry_events() -> None:
    """Do nothing: convolt has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Do nothing: convolt needs none of these libraries."""

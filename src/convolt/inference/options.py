"""ONNX Runtime's option classes, as far as applications use them."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any

from convolt.errors import InputError
from convolt.inference.values import OrtValue, checked_value


class _NoEntryError(KeyError, RuntimeError):
    """ONNX Runtime raises the latter."""


class _Entries(dict[str, str]):
    def __missing__(self, key: str) -> str:
        raise _NoEntryError(f"the options have no entry {key!r}")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """Options for a session. docs/models.md says which have an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    free_dimensions: dict[str, int] = field(default_factory=dict)
    denoted_dimensions: dict[str, int] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=_Entries)
    initializers: dict[str, OrtValue] = field(default_factory=dict)
    external_initializers: dict[str, OrtValue] = field(default_factory=dict)
    external_files: dict[str, bytes] = field(default_factory=dict)
    custom_libraries: list[str] = field(default_factory=list)
    provider_choices: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    """Calls that choose providers, by method and arguments. Only ONNX Runtime can follow them."""

    def __copy__(self) -> SessionOptions:
        """Return options that later changes to these do not reach."""
        return replace(self, **{f.name: copy.copy(getattr(self, f.name)) for f in fields(self)})

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.denoted_dimensions[denotation.lower()] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self.config[key]

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Give a weight in place of the model's. Sessions copy it as they load."""
        self.initializers[name] = checked_value(f"the initializer {name!r}", value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Give weights that the model expects in other files."""
        if len(names) != len(values):
            raise InputError(f"got {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.external_initializers[name] = checked_value(f"the initializer {name!r}", value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the contents of the model's files of external data."""
        if not len(names) == len(buffers) == len(lengths):
            raise InputError(
                f"got {len(names)} names for {len(buffers)} buffers and {len(lengths)} lengths"
            )
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self.external_files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Note a library for ONNX Runtime, should a session go to it. convolt loads none."""
        self.custom_libraries.append(os.fspath(path))

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self.provider_choices.append(("add_provider", (name, options)))

    def add_provider_for_devices(self, devices: Sequence[Any], options: Mapping[str, str]) -> None:
        self.provider_choices.append(("add_provider_for_devices", (devices, options)))

    def set_provider_selection_policy(self, policy: Any) -> None:
        self.provider_choices.append(("set_provider_selection_policy", (policy,)))

    def set_provider_selection_policy_delegate(self, delegate: Any) -> None:
        self.provider_choices.append(("set_provider_selection_policy_delegate", (delegate,)))

    def has_providers(self) -> bool:
        return bool(self.provider_choices)


def config_entry(options: SessionOptions, key: str) -> str | None:
    """Return an entry if it is set. The options may be of ONNX Runtime's own class."""
    try:
        return options.get_session_config_entry(key)
    except (KeyError, RuntimeError):
        return None


def wants_ort_format(options: SessionOptions) -> bool:
    chosen = config_entry(options, "session.save_model_format")
    return chosen == "ORT" if chosen else str(options.optimized_model_filepath).endswith(".ort")


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """Options for runs. Setting `terminate`, from any thread, stops those that were given them."""

    twin: Any = field(default=None, repr=False, compare=False)
    """ONNX Runtime's options that stand for these in a session that was handed over."""
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config: dict[str, str] = field(default_factory=_Entries)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name == "terminate" and self.twin is not None:
            self.twin.terminate = value

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self.config[key]

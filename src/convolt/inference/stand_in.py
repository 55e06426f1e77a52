"""The package `onnxruntime` and its metadata, for a process in which it is not installed."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from convolt.inference import exceptions
from convolt.inference.environment import FOLLOWED_VERSION

_PACKAGE = "onnxruntime"


def install_stand_in(names: Mapping[str, Any]) -> None:
    errors = {
        name: type(name, (Exception,), {"__module__": exceptions.MODULE})
        for name in exceptions.NAMES
    }
    build = {"package_name": _PACKAGE, "__version__": FOLLOWED_VERSION}
    modules: dict[str, Mapping[str, Any]] = {
        _PACKAGE: {**names, **build, "version": FOLLOWED_VERSION, "cuda_version": ""},
        f"{_PACKAGE}.capi": {},
        exceptions.MODULE: {**names, **errors},
        f"{_PACKAGE}.capi._pybind_state": {**names, **errors},
        f"{_PACKAGE}.capi.onnxruntime_inference_collection": names,
        f"{_PACKAGE}.capi.build_and_package_info": build,
    }
    for name, contents in modules.items():
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(contents, __file__=__file__)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    sys.meta_path.append(_Finder())


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        lines = [
            "Metadata-Version: 2.1",
            f"Name: {_PACKAGE}",
            f"Version: {FOLLOWED_VERSION}",
            "Summary: convolt, standing in for ONNX Runtime",
        ]
        return "\n".join(lines) + "\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    """Some libraries run pip for a package whose metadata they cannot find."""

    def find_spec(self, *arguments: Any, **keywords: Any) -> None:
        return None

    def find_distributions(
        self, context: metadata.DistributionFinder.Context | None = None
    ) -> Iterator[metadata.Distribution]:
        if context is None or (context.name or _PACKAGE).lower() == _PACKAGE:
            yield _Distribution()

"""Keep another package from importing a slow module, which convolt never makes it use."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

SYMPY = "sympy", "onnx_ir._symbolic_shapes"
"""onnx-ir needs these only for arithmetic on its own sizes. They take 0.2 s to import."""


class _Placeholder(ModuleType):
    """Imports the module of its name when anything is asked of it, and passes the question on."""

    def __getattr__(self, attribute: str) -> Any:
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), attribute)


@contextlib.contextmanager
def postponing(*names: str) -> Iterator[None]:
    """Within the block, importing one of these modules gives a placeholder, unless it is loaded.

    No placeholder stays in `sys.modules`, so whoever imports the module later gets the real one.
    """
    placeholders = [_Placeholder(name) for name in names]
    try:
        for placeholder in placeholders:
            sys.modules.setdefault(placeholder.__name__, placeholder)
        yield
    finally:
        for placeholder in placeholders:
            _withdraw(placeholder)


def _withdraw(placeholder: _Placeholder) -> None:
    if sys.modules.get(placeholder.__name__) is placeholder:
        del sys.modules[placeholder.__name__]

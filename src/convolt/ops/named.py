"""The functions that a saved `torch.jit` trace may call. They are listed without PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register(function: Callable[..., Any]) -> str:
    name = f"{function.__module__}.{function.__name__}"
    FUNCTIONS[name] = function
    return name

"""What stands around each public function: the way into a trace, and shortcuts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from convolt.ops.named import register
from convolt.torch import tracing
from convolt.torch.shortcuts import Shortcuts, present

_Function = TypeVar("_Function", bound=Callable[..., Any])

_tracing_state = torch._C._get_tracing_state


def public(function: _Function, count: int = 1) -> _Function:
    """Wrap a function whose first count arguments are tensors.

    If a call only checks its options and passes those tensors to an operator, the next one like it
    goes straight there.
    """
    name, shortcuts = register(function), Shortcuts()

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return function(*arguments, **keywords)
        if _tracing_state() is not None:
            return tracing.record(name, arguments, keywords)
        tensors, options = (
            present(arguments[:count]),
            (*arguments[count:], *keywords.values(), [*keywords]),
        )
        if (shortcut := shortcuts.find(tensors, options)) is not None:
            return shortcut(*tensors)
        return shortcuts.learn(
            tensors, options, functools.partial(function, *arguments, **keywords)
        )

    return cast(_Function, call)

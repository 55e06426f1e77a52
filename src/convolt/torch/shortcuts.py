"""Know a call that is like an earlier one. Checking it again takes longer than a small operator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.autograd import forward_ad

from convolt.ops.launch import launch
from convolt.ops.options import exact_key, is_plain
from convolt.torch import autocast

_T = TypeVar("_T")
Shortcut = Callable[..., Tensor]
"""Does to other tensors what a call did to its own."""

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
is_interpreting = ContextVar("is_interpreting", default=False)

_MOST_SHORTCUTS = 256
# It compares classes, types, devices, sizes, strides, the need for gradients, and dispatch keys.
# Those include the thread's, and so tell of inference mode and autocast.
_Guards: Any = torch._C._dynamo.guards.TensorGuards
are_transforms_active = torch._C._are_functorch_transforms_active
_count_modes = torch._C._len_torch_dispatch_stack
_count_early_modes: Callable[[], int] = torch._ops._len_torch_dispatch_stack_pre_dispatch
_has_function_mode = torch._C._is_torch_function_mode_enabled


class Shortcuts:
    """Those of one function, which takes a tensor and perhaps more, and then options."""

    def __init__(self) -> None:
        self._known: dict[Any, list[tuple[Callable[..., bool], Shortcut]]] = {}
        self._count = 0

    def find(self, tensors: Sequence[Any], options: tuple[Any, ...]) -> Shortcut | None:
        if tensors and type(tensors[0]) in PLAIN_TENSORS:
            for are_alike, shortcut in self._known.get(_key(tensors, options), ()):
                if are_alike(*tensors):
                    return shortcut
        return None

    def add(self, tensors: Sequence[Tensor], options: tuple[Any, ...], shortcut: Shortcut) -> None:
        if not is_plain(_without_sizes(options)):
            return
        if self._count >= _MOST_SHORTCUTS:
            self._known, self._count = {}, 0
        guards = _Guards(
            *tensors,
            dynamic_dims_sizes=[list(x.shape) for x in tensors],
            dynamic_dims_strides=[list(x.stride()) for x in tensors],
        )
        self._known.setdefault(_key(tensors, options), []).append((guards.check, shortcut))
        self._count += 1

    def learn(self, tensors: Sequence[Any], options: tuple[Any, ...], call: Callable[[], _T]) -> _T:
        """Make a call. If it just passes the tensors to one operator, keep that one's shortcut."""
        outer, per_thread.notes = per_thread.notes, (notes := list[Note]())
        try:
            result = call()
        finally:
            per_thread.notes = outer
        for note in notes:
            is_whole = [*map(id, (*note.tensors, note.result))] == [*map(id, (*tensors, result))]
            if is_whole and not autocast.is_on():  # whose type no shortcut knows
                self.add(tensors, options, note.shortcut)
        return result


def _key(tensors: Sequence[Tensor], options: tuple[Any, ...]) -> tuple[Any, ...]:
    return (
        options and (exact_key(options) or exact_key(_without_sizes(options))),
        len(tensors),
        tensors[0].shape,
        get_num_threads(),
        is_grad_enabled(),
        is_watched(),
        is_interpreting.get(),
        launch.planner,
    )


def is_watched() -> bool:
    """Return whether a transform or a mode must see this thread's calls."""
    return (
        are_transforms_active()
        or forward_ad._current_level >= 0
        or _count_modes() > 0
        # A default device is a function mode too, and need not see the call.
        or (_has_function_mode() and _count_early_modes() > 0)
    )


def _without_sizes(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turn each `torch.Size`, as in `size=y.shape[2:]`, into what a key can hold."""
    return tuple([[*value] if type(value) is torch.Size else value for value in options])


def present(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Only the last tensor of a function may be optional."""
    return tensors[:-1] if tensors and tensors[-1] is None else tensors


class Note(NamedTuple):
    """An operator was called."""

    tensors: Sequence[Tensor]
    result: Tensor
    shortcut: Shortcut


class _PerThread(threading.local):
    notes: list[Note] | None = None


per_thread = _PerThread()

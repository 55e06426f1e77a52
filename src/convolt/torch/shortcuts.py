"""Repeat a plan on tensors' addresses. Going through NumPy takes longer than a small operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.ops.launch import launch, per_thread, recording
from convolt.ops.options import exact_key
from convolt.plan.linked import LinkedPlan

_MOST_SHORTCUTS = 256
_LARGEST_RESULT = (
    2**20
)  # bytes. PyTorch's larger blocks often come as fresh pages, which is slower.


class _Shortcut(NamedTuple):
    plan: LinkedPlan
    shape: Sequence[int]
    strides: Sequence[int]


class Shortcuts:
    """Calls a function that runs one plan on its tensors, or else that plan itself."""

    def __init__(self, function: Callable[..., Tensor], tensors: int) -> None:
        self._function, self._tensors = function, tensors
        self._known: dict[Any, _Shortcut] = {}

    def __call__(self, arguments: tuple[Any, ...]) -> Tensor:
        options = exact_key(arguments[self._tensors :])
        facts, addresses = [options, torch.get_num_threads(), launch.planner], []
        for x in arguments[: self._tensors]:
            if x is not None:
                facts += x.shape, x.stride(), x.dtype, x.is_neg()
                addresses.append(x.data_ptr())
        key = tuple(facts)
        shortcut = self._known.get(key)
        if shortcut is not None and all(addresses):  # a tensor of zeros may have no memory
            plan, shape, strides = shortcut
            result = arguments[0].new_empty_strided(shape, strides)
            if plan.run_at(per_thread.workspace, (*addresses, result.data_ptr())):
                return result  # type: ignore[no-any-return]
        with recording() as plans:
            result = self._function(*arguments)
        is_plain = all(x is None or _is_read_in_place(x) for x in arguments[: self._tensors])
        if options and is_plain and len(plans) == 1 and 0 < result.nbytes <= _LARGEST_RESULT:
            if len(self._known) >= _MOST_SHORTCUTS:
                self._known.clear()
            self._known[key] = _Shortcut(plans[0], tuple(result.shape), result.stride())
        return result


def _is_read_in_place(x: Tensor) -> bool:
    """Otherwise the plan was made for a copy, whose strides may differ."""
    return not x.is_neg() and x.data_ptr() > 0 and x.data_ptr() % x.element_size() == 0

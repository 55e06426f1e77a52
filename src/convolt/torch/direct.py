"""Repeat a plan on tensors' addresses. Going through NumPy takes longer than a small operator."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from convolt.ops.launch import per_thread, recording
from convolt.plan.linked import LinkedPlan

# PyTorch's larger blocks often come as fresh pages, which are slower than NumPy's.
_MOST_BYTES_FROM_PYTORCH = 2**20
# Unlike `torch.empty_strided`, this skips the dispatcher.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class Direct:
    """Calls a function that runs one plan on its tensors, and from then on that plan itself.

    The tensors of all calls must have the same types, sizes and strides.
    """

    _allocate: Callable[[], Tensor]

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._plan: LinkedPlan | None = None

    def run(self, *tensors: Tensor) -> Tensor:
        if self._plan is not None:
            result, addresses = self._allocate(), []
            for x in (*tensors, result):  # sooner done than a comprehension
                addresses.append(x.data_ptr())
            # A tensor of zeros may have no memory.
            if 0 not in addresses and self._plan.run_at(per_thread.workspace, addresses):
                return result
        with recording() as plans:
            result = self._function(*tensors)
        if len(plans) == 1 and result.nbytes and all(map(_is_read_in_place, tensors)):
            self._allocate = _allocator(plans[0], result)
            self._plan = plans[0]
        return result


def _allocator(plan: LinkedPlan, like: Tensor) -> Callable[[], Tensor]:
    if like.nbytes <= _MOST_BYTES_FROM_PYTORCH:
        return functools.partial(_empty_strided, tuple(like.shape), like.stride(), like.dtype)
    (output,) = plan.plan.outputs
    return lambda: torch.from_numpy(output.allocate())


def _is_read_in_place(x: Tensor) -> bool:
    """Otherwise the plan was made for a copy, whose type or strides may differ."""
    is_readable = x.dtype is not torch.bfloat16 and not x.is_neg()
    return is_readable and x.data_ptr() > 0 and x.data_ptr() % x.element_size() == 0

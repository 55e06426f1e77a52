"""Run an operator on a GPU: plan it once per shape and options, and then only launch it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convolt.torch.gpu import plans

_MOST_PLANS = 1024


@dataclass(frozen=True, eq=False)
class _Plan:
    passes: plans.Passes
    needs_copy: bool
    """Whether the input must first be made dense."""
    result: Tensor
    """Its shape and strides, without data."""


_captured: set[_Plan] = set()  # CUDA graphs hold the addresses of these plans' tables


def launch(
    planner: str, describe: Callable[..., Tensor], x: Tensor, options: Sequence[Any]
) -> Tensor:
    """Run the plan that a function of `plans` makes, into what describe lays out."""
    x = x.resolve_neg()  # kernels read memory, and would miss a lazy sign
    frozen = [tuple(option) if isinstance(option, list) else option for option in options]
    plan = _plan(planner, describe, x.shape, x.stride(), x.dtype, x.device, *frozen)
    if not x.is_cuda:
        return _run(plan, x)
    with torch.cuda.device(x.device):  # Triton launches on the current device, whatever x's is
        _protect_tables(plan)
        return _run(plan, x)


@functools.lru_cache(maxsize=_MOST_PLANS, typed=True)
def _plan(
    planner: str,
    describe: Callable[..., Tensor],
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *options: Any,
) -> _Plan:
    x = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    passes = getattr(plans, planner)(x, device, *options)
    return _Plan(passes, not _as_stored(x, passes).is_contiguous(), describe(x, *options))


def _protect_tables(plan: _Plan) -> None:
    """Keep the tables' memory from being reused while work that reads them can still run."""
    stream = torch.cuda.current_stream()
    for step in plan.passes.launches:
        for table in step.tables:
            table.record_stream(stream)
    if torch.cuda.is_current_stream_capturing():
        _captured.add(plan)


def _run(plan: _Plan, x: Tensor) -> Tensor:
    result = x.new_empty_strided(plan.result.shape, plan.result.stride())
    if not plan.passes.launches:
        return result.copy_(x.detach()) if result.numel() else result
    if plan.needs_copy:
        x = _as_stored(x.detach(), plan.passes).contiguous()
    *earlier, last = plan.passes.launches
    for step in earlier:
        between = x.new_empty(step.size, dtype=step.dtype)
        step(x, between)
        x = between
    last(x, result)
    return result


def _as_stored(x: Tensor, passes: plans.Passes) -> Tensor:
    return x.movedim(1, -1) if passes.reads_channels_last else x

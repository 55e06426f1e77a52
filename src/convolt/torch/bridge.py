"""Make a function on arrays, and its GPU plan, into a differentiable PyTorch operator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from convolt.errors import needing_extra
from convolt.ops.launch import Array, Team

Gradients = Callable[..., Sequence[Tensor | None]]

_is_interpreting = ContextVar("is_interpreting", default=False)


@contextmanager
def interpreting() -> Iterator[None]:
    """Send CPU tensors, and later their gradients, to the GPU's kernels in Triton's interpreter."""
    token = _is_interpreting.set(True)
    try:
        yield
    finally:
        _is_interpreting.reset(token)


class Operator:
    """One operator, registered with `torch.library` as `convolt::name`.

    A call through PyTorch's dispatcher costs more than a small operator does, so plain eager calls
    go around it. Tracing and tensor subclasses go through.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        compute: Callable[..., Array],
        describe: Callable[..., Tensor],
        gradients: Gradients,
        *,
        saves: bool = False,
        gpu_plan: str | None = None,
    ) -> None:
        """Describe returns an empty result, as compute would lay it out.

        Gradients takes which are needed, that of the result, and the arguments. In those, a tensor
        is only its shape, unless the operator saves its tensors.

        An operator on one tensor may name its planner in `gpu_plans`, which is imported on demand.
        """
        self._compute, self._gradients, self._saves = compute, gradients, saves
        self._describe, self._gpu_plan = describe, gpu_plan
        self._tensors = schema.partition("->")[0].count("Tensor")
        self.registered = torch.library.custom_op(
            f"convolt::{name}",
            self._run,
            mutates_args=(),
            device_types=("cpu", "cuda") if gpu_plan else "cpu",
            schema=schema,
        )
        self.registered.register_fake(describe)
        self.registered.register_autograd(self._backward, setup_context=self._remember)

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            self._remember(ctx, arguments, None)
            return self._run(*arguments)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        function: Any = type(f"Convolt_{name}", (torch.autograd.Function,), methods)
        self._apply = function.apply

    def __call__(self, *arguments: Any) -> Tensor:
        needs_gradient, is_traced = False, torch.compiler.is_compiling()
        for x in arguments[: self._tensors]:
            if x is not None:
                needs_gradient |= x.requires_grad
                is_traced = (
                    is_traced
                    or type(x) not in _PLAIN
                    or not (x.is_cpu or (x.is_cuda and self._gpu_plan))
                )
        result: Tensor
        if is_traced or torch._C._get_tracing_state() is not None:
            result = self.registered(*arguments)
        elif needs_gradient and torch.is_grad_enabled():
            result = self._apply(*arguments)
        else:
            result = self._run(*arguments)
        return result

    def _run(self, *arguments: Any) -> Tensor:
        if self._gpu_plan and (arguments[0].is_cuda or _is_interpreting.get()):
            return _gpu_launch()(self._gpu_plan, self._describe, arguments[0], arguments[1:])
        count, dtype = self._tensors, arguments[0].dtype
        if dtype is torch.bfloat16:  # which NumPy lacks
            return self._run(
                *(None if x is None else x.float() for x in arguments[:count]), *arguments[count:]
            ).to(dtype)
        arrays = [None if x is None else x.numpy(force=x.requires_grad) for x in arguments[:count]]
        return torch.from_numpy(
            self._compute(*arrays, *arguments[count:], threads=_team(torch.get_num_threads()))
        )

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, ctx.options = inputs[: self._tensors], inputs[self._tensors :]
        ctx.is_interpreted = _is_interpreting.get()
        if self._saves:
            ctx.save_for_backward(*tensors)
        else:
            ctx.shapes = [x.shape for x in tensors]

    def _backward(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_interpreted and not _is_interpreting.get():
            with interpreting():
                return self._backward(ctx, dy)
        known = ctx.saved_tensors if self._saves else ctx.shapes
        return *self._gradients(ctx.needs_input_grad, dy, *known, *ctx.options), *[None] * len(
            ctx.options
        )


_PLAIN = (Tensor, torch.nn.Parameter)


@functools.cache
def _gpu_launch() -> Callable[..., Tensor]:
    with needing_extra("gpu"):
        from convolt.torch.gpu_launch import launch

    return launch


@functools.cache
def _team(threads: int) -> Team:
    """Return PyTorch's own threads: they spin between operators, and would starve any others."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return Team(threads, 0 if start is None else ctypes.cast(start, ctypes.c_void_p).value or 0)

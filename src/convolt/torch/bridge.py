"""Make a function on arrays into a differentiable PyTorch operator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt.errors import InputError
from convolt.ops.launch import Array, Team

Gradients = Callable[..., Sequence[Tensor | None]]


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
    ) -> None:
        """Describe returns an empty result, as compute would lay it out.

        Gradients takes which are needed, that of the result, and the arguments. In those, a tensor
        is only its shape, unless the operator saves its tensors.
        """
        self._compute, self._gradients, self._saves = compute, gradients, saves
        self._tensors = schema.partition("->")[0].count("Tensor")
        self.registered = torch.library.custom_op(
            f"convolt::{name}", self._run, mutates_args=(), device_types="cpu", schema=schema
        )
        self.registered.register_fake(describe)
        self.registered.register_autograd(self._backward, setup_context=self._remember)

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            self._remember(ctx, arguments, None)
            return self._run(*arguments)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(f"Convolt_{name}", (torch.autograd.Function,), methods)

    def __call__(self, *arguments: Any) -> Tensor:
        tensors = [x for x in arguments[: self._tensors] if x is not None]
        if (
            torch.compiler.is_compiling()
            or torch._C._get_tracing_state() is not None
            or any([type(x) not in _PLAIN or x.is_meta for x in tensors])
        ):
            result: Tensor = self.registered(*arguments)
        elif torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):
            result = self._function.apply(*arguments)
        else:
            result = self._run(*arguments)
        return result

    def _run(self, *arguments: Any) -> Tensor:
        arrays = [None if x is None else _as_array(x) for x in arguments[: self._tensors]]
        result = torch.from_numpy(
            self._compute(
                *arrays, *arguments[self._tensors :], threads=_team(torch.get_num_threads())
            )
        )
        return result.to(torch.bfloat16) if arguments[0].dtype == torch.bfloat16 else result

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, ctx.options = inputs[: self._tensors], inputs[self._tensors :]
        if self._saves:
            ctx.save_for_backward(*tensors)
        else:
            ctx.shapes = [x.shape for x in tensors]

    def _backward(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        known = ctx.saved_tensors if self._saves else ctx.shapes
        return *self._gradients(ctx.needs_input_grad, dy, *known, *ctx.options), *[None] * len(
            ctx.options
        )


_PLAIN = (Tensor, torch.nn.Parameter)


def _as_array(x: Tensor) -> Array:
    if not x.is_cpu:
        raise InputError(f"convolt.torch takes tensors on the CPU, got one on {x.device}")
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


@functools.cache
def _team(threads: int) -> Team:
    """Return PyTorch's own threads: they spin between operators, and would starve any others."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return Team(threads, 0 if start is None else ctypes.cast(start, ctypes.c_void_p).value or 0)

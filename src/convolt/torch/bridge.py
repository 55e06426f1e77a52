"""Make a function on arrays, and its GPU plan, into a differentiable PyTorch operator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch._C._functorch import TransformType
from torch._compile import _disable_dynamo
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad

from convolt.errors import InputError, needing_extra
from convolt.ops.launch import Array, Team
from convolt.torch.shortcuts import Shortcuts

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
    go around it. Compiling, dispatch modes and tensor subclasses go through. `torch.jit.trace` sees
    only the public functions: see `tracing`.

    Every operator is linear in each of its first two tensors, and adds a third to its channels.
    Tangents follow from that.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        compute: Callable[..., Array],
        describe: Callable[..., Tensor],
        gradients: Gradients,
        *,
        check: Callable[..., object] | None = None,
        saves: bool = False,
        joins_batches: bool = True,
        gpu_plan: str | None = None,
    ) -> None:
        """Describe returns an empty result, as compute would lay it out. Check takes the same
        arguments, and raises what compute would, for tensors without data.

        Gradients takes which are needed, that of the result, and the arguments. In those, a tensor
        is only its shape, unless the operator saves its tensors. It joins batches if its first
        tensor's images are independent, and no option counts them.

        An operator on one tensor may name its planner in `gpu.plans`, which is imported on demand.
        """
        self._compute, self._gradients, self._saves = compute, gradients, saves
        self._describe, self._gpu_plan = describe, gpu_plan
        self._name, self._check, self._joins_batches = name, check, joins_batches
        self._tensors = schema.partition("->")[0].count("Tensor")
        self._run_on_cpu = Shortcuts(self._run_on_arrays, self._tensors)
        self.registered = torch.library.custom_op(
            f"convolt::{name}",
            self._run_registered,
            mutates_args=(),
            device_types=("cpu", "cuda") if gpu_plan else "cpu",
            schema=schema,
        )
        self.registered.register_fake(self._describe_checked)
        self.registered.register_vmap(self._map)
        self.registered.register_autograd(self._backward, setup_context=self._remember)

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            self._remember(ctx, arguments, None)
            return self._run(*arguments)

        self._apply = _function(name, forward=forward, backward=self._backward)
        # torch.func needs this form, whose calls cost more, and which torch.compile cannot follow.
        transformed = _function(
            name,
            forward=lambda *arguments: self.registered(*arguments),
            setup_context=self._remember_for_tangents,
            backward=self._backward,
            jvp=self._tangent,
            vmap=self._map,
        )
        self._transformed: Callable[..., Tensor] = _disable_dynamo(
            lambda *arguments: transformed(*arguments)
        )

    def __call__(self, *arguments: Any) -> Tensor:
        needs_gradient, is_watched = False, torch.compiler.is_compiling()
        is_transformed = _are_transforms_active() and not (is_watched and _is_only_mapped())
        if is_transformed or forward_ad._current_level >= 0:
            return self._transformed(*arguments)
        is_watched = (
            is_watched
            or _count_modes() > 0
            # A default device is a function mode too, and need not see the call.
            or (_has_function_mode() and _count_early_modes() > 0)
        )
        for x in arguments[: self._tensors]:
            if x is not None:
                needs_gradient |= x.requires_grad
                is_watched = (
                    is_watched
                    or type(x) not in _PLAIN
                    or not (x.is_cpu or (x.is_cuda and self._gpu_plan))
                    or _is_batched(x)
                )
        result: Tensor
        if is_watched:
            result = self.registered(*arguments)
        elif needs_gradient and torch.is_grad_enabled():
            result = self._apply(*arguments)
        else:
            result = self._run(*arguments)
        return result

    def _run_registered(self, *arguments: Any) -> Tensor:
        self._refuse_tangents()
        return self._run(*arguments)

    def _describe_checked(self, *arguments: Any) -> Tensor:
        self._refuse_tangents()
        tensors = [x for x in arguments[: self._tensors] if x is not None]
        if len({(x.device, x.dtype) for x in tensors}) > 1:
            kinds = ", ".join(f"{x.dtype} on {x.device}" for x in tensors)
            raise InputError(f"the tensors must share a device and a type, got {kinds}")
        numbers = [n for x in arguments for n in _numbers_in(x)]
        if self._check and not any(isinstance(n, torch.SymInt) for n in numbers):
            self._check(*arguments)
        return self._describe(*arguments)

    def _refuse_tangents(self) -> None:
        """A recorded graph calls the registered operator, for which PyTorch would drop them."""
        if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            raise NotImplementedError(
                f"forward-mode differentiation cannot pass through convolt::{self._name} in a "
                "recorded graph; differentiate the function that was recorded"
            )

    def _run(self, *arguments: Any) -> Tensor:
        if self._gpu_plan and (arguments[0].is_cuda or _is_interpreting.get()):
            return _gpu_launch()(self._gpu_plan, self._describe, arguments[0], arguments[1:])
        count, dtype = self._tensors, arguments[0].dtype
        if dtype is torch.bfloat16:  # which NumPy lacks
            return self._run(
                *(None if x is None else x.float() for x in arguments[:count]), *arguments[count:]
            ).to(dtype)
        return self._run_on_cpu(arguments)

    def _run_on_arrays(self, *arguments: Any) -> Tensor:
        count = self._tensors
        arrays = [
            None if x is None else x.numpy(force=x.requires_grad or x.is_neg())
            for x in arguments[:count]
        ]
        return torch.from_numpy(
            self._compute(*arrays, *arguments[count:], threads=team(torch.get_num_threads()))
        )

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, ctx.options = inputs[: self._tensors], inputs[self._tensors :]
        ctx.is_interpreted = _is_interpreting.get()
        if self._saves:
            ctx.save_for_backward(*tensors)
        else:
            ctx.shapes = [tuple(x.shape) for x in tensors]

    def _remember_for_tangents(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self._remember(ctx, inputs, output)
        if self._saves:
            ctx.save_for_forward(*inputs[: self._tensors])

    def _tangent(self, ctx: Any, *tangents: Any) -> Tensor:
        # PyTorch turns forward mode off here, which would lose the tangents of an outer jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            if self._tensors == 1:
                return self(tangents[0], *ctx.options)
            x, weights = (_unpack_dual(saved).primal for saved in ctx.saved_tensors[:2])
            dx, dweights, *dbias = tangents[: self._tensors]
            through_x = self(dx, weights, *dbias, *ctx.options)
            return through_x + self(x, dweights, *[None] * len(dbias), *ctx.options)

    def _map(self, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        """The rule for `torch.vmap`."""
        count = self._tensors
        pairs = list(zip(arguments[:count], axes, strict=False))
        if self._joins_batches and all(axis is None for _, axis in pairs[1:]):
            x = arguments[0].movedim(axes[0], 0)
            return torch.unflatten(self(x.flatten(0, 1), *arguments[1:]), 0, x.shape[:2]), 0
        results = [
            self(
                *(x if axis is None else x.select(axis, i) for x, axis in pairs), *arguments[count:]
            )
            for i in range(info.batch_size)
        ]
        return torch.stack(results), 0

    def _backward(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_interpreted and not _is_interpreting.get():
            with interpreting():
                return self._backward(ctx, dy)
        known = ctx.saved_tensors if self._saves else ctx.shapes
        gradients = self._gradients(ctx.needs_input_grad, dy, *known, *ctx.options)
        return *gradients, *[None] * len(ctx.options)


_PLAIN = (Tensor, torch.nn.Parameter)
_are_transforms_active = torch._C._are_functorch_transforms_active
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as from grad(is_grads_batched=True)
_count_modes = torch._C._len_torch_dispatch_stack
_count_early_modes: Callable[[], int] = torch._ops._len_torch_dispatch_stack_pre_dispatch
_unpack_dual: Callable[[Tensor], Any] = forward_ad.unpack_dual
_has_function_mode = torch._C._is_torch_function_mode_enabled


def _is_only_mapped() -> bool:
    """Of the transforms, the registered operator follows `vmap` alone."""
    innermost = retrieve_current_functorch_interpreter()
    return innermost.level() == 1 and innermost.key() == TransformType.Vmap


def _function(name: str, **methods: Callable[..., Any]) -> Callable[..., Tensor]:
    """Return what applies an autograd function with these methods."""
    static = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(f"Convolt_{name}", (torch.autograd.Function,), static)
    return cast(Callable[..., Tensor], function.apply)


def _numbers_in(argument: Any) -> Sequence[Any]:
    if isinstance(argument, Tensor):
        return argument.shape
    return argument if isinstance(argument, list | tuple) else [argument]


@functools.cache
def _gpu_launch() -> Callable[..., Tensor]:
    with needing_extra("gpu"):
        from convolt.torch.gpu.launch import launch

    return launch


@functools.cache
def team(threads: int) -> Team:
    """Return PyTorch's own threads: they spin between operators, and would starve any others."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return Team(threads, 0 if start is None else ctypes.cast(start, ctypes.c_void_p).value or 0)

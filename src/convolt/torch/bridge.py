"""Make a function on arrays, and its GPU plan, into a differentiable PyTorch operator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import TransformType
from torch._compile import _disable_dynamo
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from convolt.errors import InputError, needing_extra
from convolt.ops.launch import Array, Team
from convolt.runtime.driver import TEAM_FUNCTIONS
from convolt.torch.direct import Direct
from convolt.torch.shortcuts import (
    PLAIN_TENSORS,
    Note,
    Shortcut,
    Shortcuts,
    are_transforms_active,
    is_interpreting,
    is_watched,
    per_thread,
    present,
)

Gradients = Callable[..., Sequence[Tensor | None]]


@contextmanager
def interpreting() -> Iterator[None]:
    """Send CPU tensors, and later their gradients, to the GPU's kernels in Triton's interpreter."""
    token = is_interpreting.set(True)
    try:
        yield
    finally:
        is_interpreting.reset(token)


class _Call(NamedTuple):
    """What a plain call and its gradient need, besides the tensors."""

    run: Shortcut
    options: tuple[Any, ...]
    shapes: list[tuple[int, ...]]
    is_interpreted: bool
    gradients: Shortcuts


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
        self._eager_calls, self._dispatched_calls = Shortcuts(), Shortcuts()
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

        plain = _function(name, forward=self._forward_plainly, backward=self._backward_plainly)
        # The method that this skips is there for torch.func.
        self._apply = super(torch.autograd.Function, plain).apply  # type: ignore[misc]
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
            lambda *arguments: transformed.apply(*arguments)
        )

    def __call__(self, *arguments: Any) -> Tensor:
        if is_compiling():
            return self._through_pytorch(arguments)
        tensors, options = present(arguments[: self._tensors]), arguments[self._tensors :]
        shortcut = self._eager_calls.find(tensors, options)
        if shortcut is None:
            if is_watched() or not all(map(self._is_plain, tensors)):
                return self._through_pytorch(arguments)
            shortcut = self._differentiable(tensors, options)
            self._eager_calls.add(tensors, options, shortcut)
        result = shortcut(*tensors)
        if per_thread.notes is not None:
            per_thread.notes.append(Note(tensors, result, shortcut))
        return result

    def _is_plain(self, x: Tensor) -> bool:
        return (
            type(x) in PLAIN_TENSORS
            and (x.is_cpu or (x.is_cuda and self._gpu_plan is not None))
            and not (_is_batched(x) or _is_wrapped(x))
        )

    def _through_pytorch(self, arguments: tuple[Any, ...]) -> Tensor:
        is_transformed = are_transforms_active() and not (is_compiling() and _is_only_mapped())
        if is_transformed or forward_ad._current_level >= 0:
            return self._transformed(*arguments)
        result: Tensor = self.registered(*arguments)
        return result

    def _differentiable(self, tensors: Sequence[Tensor], options: tuple[Any, ...]) -> Shortcut:
        run, apply = self._computing(tensors[0], options), self._apply
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return run
        call = _Call(
            run, options, [tuple(x.shape) for x in tensors], is_interpreting.get(), Shortcuts()
        )
        return functools.partial(apply, call)

    def _forward_plainly(self, ctx: Any, call: _Call, *tensors: Tensor) -> Tensor:
        ctx.call = call
        if self._saves:
            ctx.save_for_backward(*tensors, *[None] * (self._tensors - len(tensors)))
        return call.run(*tensors)

    def _backward_plainly(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _, options, shapes, is_interpreted, shortcuts = ctx.call
        if is_interpreted and not is_interpreting.get():
            with interpreting():
                return self._backward_plainly(ctx, dy)
        if self._saves or is_compiling():
            needed, known = ctx.needs_input_grad[1:], ctx.saved_tensors if self._saves else shapes
            return None, *self._gradients((*needed, False), dy, *known, *options)
        if (shortcut := shortcuts.find((dy,), ())) is not None:
            return None, shortcut(dy)
        return None, shortcuts.learn(
            (dy,), (), lambda: self._gradients((True,), dy, *shapes, *options)[0]
        )

    def _run_registered(self, *arguments: Any) -> Tensor:
        self._refuse_tangents()
        tensors, options = present(arguments[: self._tensors]), arguments[self._tensors :]
        shortcut = self._dispatched_calls.find(tensors, options)
        if shortcut is None:
            shortcut = self._computing(tensors[0], options)
            self._dispatched_calls.add(tensors, options, shortcut)
        return shortcut(*tensors)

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

    def _computing(self, first: Tensor, options: tuple[Any, ...]) -> Shortcut:
        if self._gpu_plan and (first.is_cuda or is_interpreting.get()):
            launch = functools.partial(_gpu_launch(), self._gpu_plan, self._describe)
            return lambda x: launch(x, options)
        return Direct(functools.partial(self._run_on_arrays, options)).run

    def _run_on_arrays(self, options: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        if tensors[0].dtype is torch.bfloat16:  # which NumPy lacks
            return self._run_on_arrays(options, *[x.float() for x in tensors]).bfloat16()
        stored = [x.clone() if x._is_zerotensor() else x for x in tensors]  # those have no memory
        arrays = [x.numpy(force=x.requires_grad or x.is_neg()) for x in stored]
        absent, threads = [None] * (self._tensors - len(tensors)), team(torch.get_num_threads())
        return torch.from_numpy(self._compute(*arrays, *absent, *options, threads=threads))

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, ctx.options = inputs[: self._tensors], inputs[self._tensors :]
        ctx.is_interpreted = is_interpreting.get()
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
        if ctx.is_interpreted and not is_interpreting.get():
            with interpreting():
                return self._backward(ctx, dy)
        known = ctx.saved_tensors if self._saves else ctx.shapes
        gradients = self._gradients(ctx.needs_input_grad, dy, *known, *ctx.options)
        return *gradients, *[None] * len(ctx.options)


_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as from grad(is_grads_batched=True)
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor  # it may outlive its transform
_unpack_dual: Callable[[Tensor], Any] = forward_ad.unpack_dual


def _is_only_mapped() -> bool:
    """Of the transforms, the registered operator follows `vmap` alone."""
    innermost = retrieve_current_functorch_interpreter()
    return innermost.level() == 1 and innermost.key() == TransformType.Vmap


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    """Return an autograd function with these methods."""
    static = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"Convolt_{name}", (torch.autograd.Function,), static)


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
    functions = _openmp_functions()
    return Team(threads, ctypes.addressof(functions) if all(functions) else 0)


@functools.cache
def _openmp_functions() -> ctypes.Array[ctypes.c_void_p]:
    library = ctypes.CDLL(torch._C.__file__)
    found = [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p) for name in TEAM_FUNCTIONS]
    return (ctypes.c_void_p * len(found))(*found)

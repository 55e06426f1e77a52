"""Take a graph that Dynamo captured: to the engine or, if it needs gradients, back to PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext

from convolt.dynamo import swap
from convolt.dynamo.admission import Leftover, Report
from convolt.dynamo.partition import outline_regions
from convolt.dynamo.runner import RegionRunner
from convolt.errors import InputError

_OPTIONS = ("precision",)


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    report: Report = lambda leftover: None,
) -> Callable[..., Any]:
    """Compile one graph. Options are keywords of `InferenceSession`."""
    for name in options or {}:
        if name not in _OPTIONS:
            raise InputError(f"unknown option {name!r}; convolt takes {', '.join(_OPTIONS)}")
    swap.resizes(module)
    if _needs_gradients(module):
        swap.convolutions(module)
        report(Leftover("the graph", "all", "gradients are needed"))
        return module.forward

    def for_inference(functional: fx.GraphModule, _: Sequence[Any]) -> Any:
        runner = functools.partial(RegionRunner, options=options or {}, report=report)
        outline_regions(functional, _weights(functional), runner, report)
        return _unchanged(functional, _)

    # This spells the graph in ATen's operators, with autocast's casts and without mutation. What
    # it wraps around the result writes the mutated inputs, and restores views of the inputs.
    compile_functional = aot_autograd(fw_compiler=_unchanged, inference_compiler=for_inference)
    return compile_functional(module, examples)


def explain(model: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[Leftover]:
    """Compile a model and call it once, and return the operators that ran in PyTorch.

    It clears all that PyTorch has compiled, as `torch._dynamo.explain` does. Past a few
    compilations of one function, PyTorch would otherwise stop calling any back end.
    """
    leftovers: list[Leftover] = []
    reporting = functools.partial(backend, report=leftovers.append)
    torch.compiler.reset()
    torch.compile(model, backend=reporting, dynamic=False)(*arguments, **keywords)
    return leftovers


def _unchanged(module: fx.GraphModule, _: Sequence[Any]) -> Any:
    return make_boxed_func(module.forward)


def _needs_gradients(module: fx.GraphModule) -> bool:
    """Ask the results, since a graph may turn gradients on or off itself."""
    values = [n.meta.get("example_value") for n in module.graph.nodes if n.op != "placeholder"]
    return any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)


def _weights(module: fx.GraphModule) -> list[fx.Node]:
    """Return the inputs that are parameters or buffers, and that the graph does not write."""
    facts = TracingContext.get().fw_metadata
    assert facts is not None
    # Tokens, which keep side effects in order, come before the inputs.
    inputs = module.graph.find_nodes(op="placeholder")[len(facts.tokens) :]
    return [inputs[i] for i in facts.static_input_indices if not facts.input_info[i].mutates_data]

"""Put `convolt.torch`'s functions in place of PyTorch's, in a graph as Dynamo captured it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor, fx
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor

import convolt.torch

_CONVOLUTIONS: dict[Any, Callable[..., Tensor]] = {
    torch.conv1d: convolt.torch.conv1d,
    torch.conv2d: convolt.torch.conv2d,
    torch.conv3d: convolt.torch.conv3d,
}


def convolutions(module: fx.GraphModule) -> None:
    for theirs, ours in _CONVOLUTIONS.items():
        for node in _plain_calls(module, theirs):
            # PyTorch's result is channels-last if the weights are. Ours follows the image alone.
            layout = suggest_memory_format(_value(node))
            if not _value(node.args[0]).is_contiguous(memory_format=layout):
                with module.graph.inserting_before(node):
                    laid_out = module.graph.call_method(
                        "contiguous", node.args[:1], {"memory_format": layout}
                    )
                node.update_arg(0, laid_out)
            node.target = ours
    module.recompile()


def resizes(module: fx.GraphModule) -> None:
    """This also keeps them whole. PyTorch would spell its own as indexing and arithmetic."""
    for node in _plain_calls(module, F.interpolate):
        image, *options = map(_value, node.all_input_nodes)
        layout = suggest_memory_format(_value(node))
        if image.is_contiguous(memory_format=layout) and all(type(x) is SymInt for x in options):
            node.target = convolt.torch.interpolate
    module.recompile()


def _plain_calls(module: fx.GraphModule, function: Callable[..., Any]) -> Iterator[fx.Node]:
    """Yield the calls in float32 on the CPU. Under autocast, a convolution's result is not."""
    for node in module.graph.find_nodes(op="call_function", target=function):
        values = map(_value, (node, *node.all_input_nodes))
        if node.args and all(type(value) is SymInt or _is_plain(value) for value in values):
            yield node


def _is_plain(value: Any) -> bool:
    return type(value) is FakeTensor and (value.dtype, value.device.type, value.layout) == (
        torch.float32,
        "cpu",
        torch.strided,
    )


def _value(node: Any) -> Any:
    return node.meta.get("example_value")

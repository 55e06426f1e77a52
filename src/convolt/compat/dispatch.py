"""Send an image of [N, C, *spatial] to the array operators or, if it is a tensor, to PyTorch's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from convolt import ops
from convolt.ops.launch import as_array
from convolt.ops.named import register
from convolt.ops.resizing import conventions

_Function = TypeVar("_Function", bound=Callable[..., Any])


def traceable(function: _Function) -> _Function:
    """As `convolt.torch.public`, but without shortcuts, and without importing PyTorch."""
    name = register(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if any(map(is_tensor, (*arguments, *options.values()))) and (
            sys.modules["torch"].jit.is_tracing()
        ):
            from convolt.torch.tracing import record

            return record(name, arguments, options)
        return function(*arguments, **options)

    return cast(_Function, call)


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def moved(x: Any, source: int, destination: int) -> Any:
    if is_tensor(x):
        return x.movedim(source, destination)
    return np.moveaxis(as_array(x), source, destination)


def interpolate(
    x: Any, sizes: Sequence[int], scales: Sequence[float], mode: str, coordinates: str
) -> Any:
    function = _operators().interpolate if is_tensor(x) else conventions.interpolate
    return function(x, list(sizes), list(scales), mode, coordinates, False, False)


def conv(
    x: Any,
    weights: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Any:
    arrays = (x, weights, bias)
    if not any(map(is_tensor, arrays)):
        return ops.conv(*arrays, stride=stride, padding=padding, dilation=dilation, groups=groups)
    torch, device = sys.modules["torch"], next(filter(is_tensor, arrays)).device
    tensors = [
        array if array is None or is_tensor(array) else torch.as_tensor(array, device=device)
        for array in arrays
    ]
    return _operators().conv_on_any_device(*tensors, stride, padding, dilation, groups)


def channel_shuffle(x: Any, groups: int) -> Any:
    return (_operators() if is_tensor(x) else ops).channel_shuffle(x, groups)


def _operators() -> Any:
    from convolt.torch import operators  # PyTorch is optional

    return operators

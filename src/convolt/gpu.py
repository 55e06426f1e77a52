"""Resize, im2col and channel shuffle on Triton kernels. They need the `gpu` extra.

These are the functions of `convolt.torch`, except that they never use the CPU's kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from convolt.errors import InputError, MissingError, needing_extra

with needing_extra("gpu"):
    import torch

    from convolt.kernels.triton import IS_INTERPRETED
    from convolt.torch import bridge, functional

__all__ = ["channel_shuffle", "col2im_fractal", "fold", "im2col_fractal", "interpolate", "unfold"]

_Function = TypeVar("_Function", bound=Callable[..., torch.Tensor])


def check_available() -> None:
    """Raise MissingError, with the cause, unless PyTorch can use a GPU."""
    if not torch.cuda.is_available():
        cause = "finds no CUDA GPU" if torch.version.cuda else "was built without CUDA"
        raise MissingError(f"this needs a GPU, but PyTorch {torch.__version__} {cause}")


def _on_triton(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(input: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if not isinstance(input, torch.Tensor):
            raise TypeError(f"input must be a PyTorch tensor, got {type(input).__name__}")
        if input.is_cuda:
            return function(input, *arguments, **options)
        if IS_INTERPRETED:
            with bridge.interpreting():
                return function(input, *arguments, **options)
        check_available()
        raise InputError(
            f"input is on {input.device}; move it to a CUDA device, or use convolt.torch"
        )

    call.__module__ = __name__  # where pickle looks for it
    return cast(_Function, call)


interpolate = _on_triton(functional.interpolate)
unfold = _on_triton(functional.unfold)
fold = _on_triton(functional.fold)
channel_shuffle = _on_triton(functional.channel_shuffle)
im2col_fractal = _on_triton(functional.im2col_fractal)
col2im_fractal = _on_triton(functional.col2im_fractal)

"""Runs of one number, which stand in for padding."""

from __future__ import annotations

import functools

import numpy as np

from convolt.codegen import DType
from convolt.runtime import Tensor, aligned_empty


def filler(dtype: DType, value: float, channels: int = 0) -> Tensor:
    """Return a pixel of at least so many channels."""
    return _filler(dtype, value, max(1024, 1 << channels.bit_length()))


@functools.cache
def named_integer(dtype: DType, value: int) -> Tensor:
    """Return a scalar that counts as a weight, so that plans share what is derived from it."""
    return Tensor.wrap(np.array(value, dtype), f"integer:{dtype}:{value}")


@functools.cache
def _filler(dtype: DType, value: float, size: int) -> Tensor:
    pixel = aligned_empty((size,), dtype)
    pixel.fill(value)
    return Tensor.wrap(pixel)

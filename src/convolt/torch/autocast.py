"""Cast arguments as `torch.autocast` casts those of PyTorch's own operators."""

from __future__ import annotations

import torch
from torch import Tensor

is_on = torch._C._is_any_autocast_enabled


def lowered(x: Tensor) -> Tensor:
    """For convolutions."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if _applies_to(x) else x


def widened_on_gpu(x: Tensor) -> Tensor:
    """For interpolation, which on a CPU keeps its type."""
    return x.float() if x.is_cuda and _applies_to(x) else x


def _applies_to(x: Tensor) -> bool:
    is_narrow_float = x.is_floating_point() and x.dtype != torch.float64
    return is_narrow_float and (x.is_cpu or x.is_cuda) and torch.is_autocast_enabled(x.device.type)

"""Convolve through PyTorch itself, which on CUDA tensors calls cuDNN."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Padding has two values per axis. cuDNN takes one, so the rest is added to the input."""
    pairs = list(zip(padding[0::2], padding[1::2], strict=True))
    common = [min(pair) for pair in pairs]
    rest = [side - min(pair) for pair in reversed(pairs) for side in pair]
    padded = F.pad(x, rest) if any(rest) else x
    return _CONVOLUTIONS[len(pairs)](padded, weights, bias, stride, common, dilation, groups)

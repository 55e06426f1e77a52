"""Stand-ins for functions of `torch.nn.functional`, on the CPU. They need the `torch` extra."""

from convolt.torch.functional import (
    channel_shuffle,
    conv1d,
    conv2d,
    conv3d,
    fold,
    interpolate,
    unfold,
)

__all__ = ["channel_shuffle", "conv1d", "conv2d", "conv3d", "fold", "interpolate", "unfold"]

"""Stand-ins for `torch.nn.functional`, on a CPU or a GPU. They need the `torch` extra."""

from convolt.torch.functional import (
    channel_shuffle,
    col2im_fractal,
    conv1d,
    conv2d,
    conv3d,
    fold,
    im2col_fractal,
    interpolate,
    unfold,
)

__all__ = [
    "channel_shuffle",
    "col2im_fractal",
    "conv1d",
    "conv2d",
    "conv3d",
    "fold",
    "im2col_fractal",
    "interpolate",
    "unfold",
]

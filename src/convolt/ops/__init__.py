"""Operators on arrays, with their gradients."""

from convolt.ops.columns import (
    col2im,
    col2im_fractal,
    from_blocked,
    im2col,
    im2col_fractal,
    to_blocked,
)
from convolt.ops.convolution import (
    Conv,
    conv,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weights,
    conv_transpose,
    conv_transpose_grad_input,
    conv_transpose_grad_weights,
)
from convolt.ops.resizing import resize, resize_grad
from convolt.ops.shuffle import channel_shuffle, channel_shuffle_grad

__all__ = [
    "Conv",
    "channel_shuffle",
    "channel_shuffle_grad",
    "col2im",
    "col2im_fractal",
    "conv",
    "conv_grad_bias",
    "conv_grad_input",
    "conv_grad_weights",
    "conv_transpose",
    "conv_transpose_grad_input",
    "conv_transpose_grad_weights",
    "from_blocked",
    "im2col",
    "im2col_fractal",
    "resize",
    "resize_grad",
    "to_blocked",
]

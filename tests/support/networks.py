"""A small PyTorch network that uses every operator."""

import torch

import convolt.torch as C


def everything(x, w, module=C):
    y = module.conv2d(
        module.interpolate(x, scale_factor=1.5, mode="bilinear"), w, padding=1, groups=2
    )
    y = module.channel_shuffle(y, 2)
    return module.fold(module.unfold(y, 2, padding=1), y.shape[2:], 2, padding=1)


def leaves(dtype=torch.float32, side=4):
    return [
        torch.randn(shape, dtype=dtype, requires_grad=True)
        for shape in ((1, 4, side, 3), (4, 2, 3, 3))
    ]

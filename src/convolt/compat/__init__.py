"""The conventions of other frameworks, on NumPy arrays or, differentiably, PyTorch tensors."""

from convolt.compat import mxnet, paddle

__all__ = ["mxnet", "paddle"]

"""Kernels that slide a window: convolution and pooling."""

"""Kernels that follow indices, or find them."""

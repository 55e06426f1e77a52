"""Kernels that copy, pick or blend elements."""

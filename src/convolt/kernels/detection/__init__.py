"""Kernels for what follows a detector's network."""

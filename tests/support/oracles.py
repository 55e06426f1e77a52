"""Operators in float64 NumPy, written from their definitions. Images are channels-last."""

import numpy as np


def taps(x, kernel, strides, dilations, pads, fill=0.0):
    """Yield each tap's index, and the input that it sees at every output pixel."""
    rank = len(kernel)
    margins = [(0, 0), *zip(pads[:rank], pads[rank:], strict=True), (0, 0)]
    padded = np.pad(x.astype(np.float64), margins, constant_values=fill)
    axes = list(zip(padded.shape[1:-1], kernel, strides, dilations, strict=True))
    for tap in np.ndindex(*kernel):
        picks = [
            slice(t * d, n - (k - 1 - t) * d, s) for t, (n, k, s, d) in zip(tap, axes, strict=True)
        ]
        yield tap, padded[(slice(None), *picks)]


def conv(x, filters, strides, dilations, pads, groups=1):
    """Filters are [outputs, inputs per group, *kernel]."""
    total = 0
    for tap, seen in taps(x, filters.shape[2:], strides, dilations, pads):
        weights = filters[(..., *tap)].reshape(groups, -1, filters.shape[1])
        products = np.einsum(
            "...gc,goc->...go", seen.reshape(*seen.shape[:-1], groups, -1), weights
        )
        total = total + products.reshape(*seen.shape[:-1], -1)
    return total


def resample(x, axis, table):
    weights = table.weights.reshape(*table.weights.shape, *[1] * (x.ndim - 1 - axis))
    return sum(
        np.take(x.astype(np.float64), i, axis) * w
        for i, w in zip(table.indices, weights, strict=True)
    )

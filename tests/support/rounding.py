"""Layers that take fast forms, and inputs with loud and silent parts."""

import numpy as np
from hypothesis import strategies as st

from tests.support import oracles
from tests.support.graphs import Graph

BOUND = 1e-4  # of the sum of the products' sizes

# The shapes of input and filters, the stride, and the algorithm that the layer must take.
LAYERS = {
    "3x3": ((1, 24, 21, 30), (40, 24, 3, 3), 1, "winograd 4x4"),
    "deep 3x3": ((1, 128, 22, 19), (96, 128, 3, 3), 1, "winograd"),
    "few tiles": ((1, 150, 7, 6), (170, 150, 3, 3), 1, "winograd"),
    "5x5": ((2, 32, 21, 20), (48, 32, 5, 5), 1, "winograd 2x2"),
    "stride 2": ((1, 128, 45, 40), (128, 128, 3, 3), 2, "winograd"),
    "grouped": ((1, 144, 20, 27), (144, 16, 3, 3), 1, "winograd"),
    "3-D": ((1, 16, 4, 18, 17), (32, 16, 3, 3, 3), 1, "winograd"),
    "first 7x7": ((1, 3, 91, 100), (64, 3, 7, 7), 2, "winograd 3x3"),
    "first 5x5": ((1, 4, 120, 131), (96, 4, 5, 5), 2, "winograd 4x4"),
    "pointwise": ((1, 100, 13, 11), (200, 100, 1, 1), 1, "pointwise (paired)"),
    "wide pointwise": ((1, 199, 30, 27), (230, 199, 1, 1), 1, "pointwise (paired)"),
    "2x2": ((1, 48, 14, 12), (160, 48, 2, 2), 2, "direct (paired)"),
}


class Layer:
    def __init__(self, name, change=lambda w: w):
        self.shape, filter_shape, stride, self.algorithm = LAYERS[name]
        self.graph = g = Graph()
        self.w, rank = change(g.weight(*filter_shape)), len(self.shape) - 2
        self.groups = self.shape[1] // filter_shape[1]
        self.strides, self.pads = (stride,) * rank, ((filter_shape[2] - 1) // 2,) * 2 * rank
        options = {"strides": self.strides, "pads": self.pads, "group": self.groups}
        self.y = g.op("Conv", g.input(*self.shape), self.w, **options)
        self.x = g.feeds["x0"]

    def algorithms(self, *outputs, **options):
        steps = self.graph.session(*outputs, **options).trace(self.graph.feeds).steps
        return " ".join(step.algorithm for step in steps)

    def exact(self, x, w):
        ones, last = (1,) * len(self.strides), np.moveaxis(x, 1, -1)
        return np.moveaxis(oracles.conv(last, w, self.strides, ones, self.pads, self.groups), -1, 1)

    def assert_local(self, x, y):
        errors, sizes = abs(y - self.exact(x, self.w)), self.exact(abs(x), abs(self.w))
        assert not (errors > BOUND * sizes).any(), f"{(errors / (sizes + 1e-300)).max():.2g}"


@st.composite
def distortions(draw):
    """Return what multiplies some boxes of an array: pixels, channels, regions or parts of them."""
    span = st.sampled_from(["all", "all", "one", "few", "many"])
    factor = st.one_of(st.just(0.0), st.floats(-9, 9).map(lambda power: 10**power))
    boxes = draw(st.lists(st.tuples(span, span, factor), min_size=1, max_size=3))
    seed = draw(st.integers(0, 2**32))

    def distort(array):
        rng, result = np.random.default_rng(seed), array.astype(np.float64)

        def part(size, kind):
            length = {"all": size, "one": 1, "few": min(3, size), "many": (size + 1) // 2}[kind]
            start = rng.integers(size - length + 1)
            return slice(start, start + length)

        for channels, pixels, scale in boxes:
            box = part(array.shape[1], channels), *(part(n, pixels) for n in array.shape[2:])
            result[:, *box] *= scale
        # Far beyond these, float32 itself overflows or is flushed.
        sizes = abs(result).clip(1e-15, 1e15)
        return (np.sign(result) * sizes).astype(np.float32)

    return distort

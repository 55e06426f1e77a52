"""Build models in the QDQ form, in which every operator reads and writes quantised values."""

import numpy as np

from tests.support.graphs import Graph


class Quantized(Graph):
    def __init__(self, dtype=np.uint8, **options):
        super().__init__(**options)
        self.dtype, self._lowest = dtype, np.iinfo(dtype).min

    def grid(self, scale, zero):
        """The zero point counts from the lowest integer."""
        return np.array(scale, np.float32), np.array(zero + self._lowest, self.dtype)

    def steps(self, x, scale=0.05, zero=128):
        return self.op("QuantizeLinear", x, *self.grid(scale, zero))

    def rounded(self, x, scale=0.05, zero=128):
        return self.op("DequantizeLinear", self.steps(x, scale, zero), *self.grid(scale, zero))

    def image(self, *shape, scale=0.02, zero=120):
        """Return the floats of an input of random bytes."""
        steps = (self.rng.integers(0, 256, shape) + self._lowest).astype(self.dtype)
        return self.op("DequantizeLinear", self.feed(steps), *self.grid(scale, zero))

    def weights(self, *shape, axis=0):
        """Return quantised weights with a scale for each filter, and those scales."""
        steps = self.rng.integers(-127, 128, shape).astype(np.int8)
        scales = self.rng.uniform(0.5, 1, shape[axis]) / 70 / (steps.size / shape[axis]) ** 0.5
        scales = scales.astype(np.float32)
        return self.op("DequantizeLinear", steps, scales, axis=axis), scales

    def layer(self, kind, x, *shape, axis=0, scale=0.02, **attributes):
        """Add a product with a bias. Scale is that of x."""
        weights, scales = self.weights(*shape, axis=axis)
        scales = np.tile(scales, attributes.get("group", 1) if kind == "ConvTranspose" else 1)
        steps = self.rng.integers(-3000, 3000, len(scales)).astype(np.int32)
        bias = self.op("DequantizeLinear", steps, scales * np.float32(scale), axis=0)
        return self.op(kind, x, weights, bias, **attributes)

    def check_steps(self, *outputs):
        """Assert that integers are ONNX Runtime's, but for a few that are one step away.

        Return the steps of a run.
        """
        session = self.session(*outputs, threads=2)
        results = session.run(None, self.feeds)
        for actual, expected in zip(results, self.by_onnxruntime(*outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            distances = abs(actual.astype(int) - expected)
            assert distances.max() <= 1
            assert distances.mean() < 0.01
            assert len(np.unique(expected)) > min(8, expected.size // 4), "too few values to tell"
        steps = session.trace(self.feeds).steps
        assert all(step.native for step in steps)
        return steps


def network(dtype, side):
    g = Quantized(dtype)
    x = g.rounded(g.input(1, 3, side, side), 0.02)
    x = g.rounded(g.layer("Conv", x, 30, 3, 3, 3, pads=[1] * 4), 0.02, 60)
    y = g.rounded(g.op("HardSwish", x), 0.02, 20)
    y = g.rounded(g.layer("Conv", y, 30, 1, 3, 3, group=30, pads=[1] * 4), 0.02)
    y = g.rounded(g.layer("Conv", y, 30, 30, 1, 1), 0.02)
    skip = g.rounded(g.layer("Conv", x, 30, 30, 3, 3, pads=[1] * 4), 0.0317)
    y = g.rounded(g.op("Add", y, skip), 0.02)
    y = g.rounded(g.op("Concat", y, x, axis=1), 0.02)
    g.steps(g.layer("ConvTranspose", y, 60, 8, 2, 2, axis=1, strides=[2, 2]), 0.1)
    return g

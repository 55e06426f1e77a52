"""Small models with ONNX Runtime's own operators."""

import numpy as np
from onnx import helper

from convolt.accuracy import compare
from convolt.graph.export import optimize
from convolt.testing import on_onnxruntime
from tests.support.graphs import Graph

DOMAIN = "com.microsoft"


class MicrosoftGraph(Graph):
    def own(self, kind, *inputs, **attributes):
        return self.op(kind, *inputs, domain=DOMAIN, **attributes)

    def owns(self, kind, count, *inputs, **attributes):
        return self.ops(kind, count, *inputs, domain=DOMAIN, **attributes)

    def model(self, *outputs):
        model = super().model(*outputs)
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        return model

    def integers(self, dtype, *shape):
        """Signed weights take 7 bits, since ONNX Runtime's sums saturate on some CPUs."""
        low, high = (-64, 64) if dtype == np.int8 else (0, 256)
        return self.rng.integers(low, high, shape).astype(dtype)

    def results(self, *outputs):
        """Return convolt's, and ONNX Runtime's on the standard file that `optimize` writes."""
        standard, _ = optimize(self.model(*outputs).SerializeToString())
        assert all(node.domain != DOMAIN for node in standard.graph.node)
        return (
            self.session(*outputs, threads=1).run(None, self.feeds),
            on_onnxruntime().run(standard.SerializeToString(), self.feeds),
        )

    def agrees(self, *outputs, expected=None):
        """Assert the accuracy contract. A few bytes may be a step apart, from ties in rounding."""
        expected = expected or self.by_onnxruntime(*outputs)
        for results in self.results(*outputs):
            for actual, reference in zip(results, expected, strict=True):
                if reference.dtype.itemsize > 1:
                    assert compare(actual, reference).problem is None
                    continue
                assert (actual.dtype, actual.shape) == (reference.dtype, reference.shape)
                steps = np.abs(actual.astype(int) - reference)
                assert steps.max() <= 1
                assert steps.mean() < 0.1

"""Operators that `onnx.reference` lacks or gets wrong. A class's name says which it replaces."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import (
    op_dequantize_linear,
    op_hardmax,
    op_log_softmax,
    op_loop,
    op_scatter_elements,
    op_softmax,
)


class Loop(op_loop.Loop):
    """The original never runs without a condition, and joins scan outputs on the wrong axis."""

    body: Any

    def _run(  # type: ignore[override]
        self, count: Any, condition: Any, *carried: Any, context: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        body, values = self.body, list(carried)
        scans: list[list[Any]] = [[] for _ in body.output_names[1 + len(values) :]]
        going_on = np.array(True) if condition is None else condition
        for step in itertools.count() if count is None else range(count.item()):
            if condition is not None and not going_on:
                break
            inputs = dict(
                zip(body.input_names, [np.array(step, np.int64), going_on, *values], strict=True)
            )
            going_on, *results = body.run(None, (context or {}) | inputs)
            values = results[: len(values)]
            for scan, result in zip(scans, results[len(values) :], strict=True):
                scan.append(result)
        return (*values, *(np.stack(scan) if scan else np.empty(0) for scan in scans))


class Optional(OpRun):
    """The original wraps its value in a list, which the other operators do not expect."""

    def _run(self, x: Any = None, **options: Any) -> tuple[Any, ...]:
        return (x,)

    def _check_and_fix_outputs(self, res: tuple[Any, ...]) -> tuple[Any, ...]:
        return res


class Scatter(op_scatter_elements.ScatterElements):
    """The name of ScatterElements before opset 11."""


class DequantizeLinear(op_dequantize_linear.DequantizeLinear_21):
    """The original starts at opset 19. Its versions differ only in the types that they allow."""

    def _run(self, *inputs: Any, axis: int = 1, block_size: int = 0, **options: Any) -> Any:
        return super()._run(*inputs, axis=axis, block_size=block_size)


def _over_trailing_axes(original: Any) -> type[OpRun]:
    """Return the operator as it was before opset 13, when it flattened its input at the axis."""

    def run(self: Any, x: Any, axis: int | None = None) -> tuple[Any, ...]:
        start = next((given.i for given in self.onnx_node.attribute if given.name == "axis"), 1)
        rows = x.reshape(int(np.prod(x.shape[:start])), int(np.prod(x.shape[start:])))
        self.axis = 1
        return (original._run(self, rows)[0].reshape(x.shape),)

    return type(original.__name__, (original,), {"_run": run})


def fixes_for(opset: int) -> list[type[OpRun]]:
    fixes: list[type[OpRun]] = [Loop, Optional, Scatter]
    if opset < 19:
        fixes.append(DequantizeLinear)
    if opset < 13:
        fixes += map(
            _over_trailing_axes, (op_softmax.Softmax, op_log_softmax.LogSoftmax, op_hardmax.Hardmax)
        )
    return fixes

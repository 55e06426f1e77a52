"""Pooling over windows."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convolt.geometry import Placement, Window, place_windows, taps_inside
from convolt.graph.nodes import attributes
from convolt.kernels.mapped import Formula
from convolt.kernels.sliding import Operation, sliding
from convolt.plan.builder import PlanBuilder, Value, last_channels, split_like
from convolt.plan.registry import lowering
from convolt.runtime import Tensor


def _is_plain(node: ir.Node) -> bool:
    """Return whether a pooling has at most three axes, and no output of indices."""
    return len(node.outputs) == 1 and len(attributes(node)["kernel_shape"]) <= 3


@lowering("MaxPool", has_epilogue=True, condition=_is_plain)
def max_pool(
    b: PlanBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,  # affects only the indices
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    return _pool(b, "max", x, window, placement, Formula())


@lowering("AveragePool", has_epilogue=True, condition=_is_plain)
def average_pool(
    b: PlanBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    counts = [
        taps_inside(size, axis, window, placement, count_padding=bool(count_include_pad))
        for axis, size in enumerate(x.shape[2:])
    ]
    counts = [count[:1] if count.min() == count.max() else count for count in counts]
    shares = 1 / np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    return _pool(
        b, "sum", x, window, placement, Formula().then("Mul", b.tensor(shares.astype(np.float32)))
    )


def _pool(
    b: PlanBuilder,
    operation: Operation,
    x: Value,
    window: Window,
    placement: Placement,
    scale: Formula,
) -> Tensor:
    parts = [b.floats(piece, adjacent=1) for piece in b.pieces(x)]
    out = b.finish(b.new_image((*x.shape[:2], *placement.output)), scale)
    calls = [
        sliding(
            b.target,
            operation,
            last_channels(part),
            target.viewed(last_channels),
            window,
            placement.before,
        )
        for part, target in zip(parts, split_like(out, parts), strict=True)
    ]
    algorithm = "max pool" if operation == "max" else "average pool"
    return b.emit(algorithm, [x], out, *calls, flops=out.tensor.size * window.taps)

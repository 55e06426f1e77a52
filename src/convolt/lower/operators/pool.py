"""Pooling over windows."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convolt.errors import ShapeError
from convolt.geometry import Placement, Window, place_windows, taps_inside
from convolt.graph.nodes import FLOATS, attributes
from convolt.kernels.conv.pool_indices import max_pool_with_indices
from convolt.kernels.conv.sliding import Operation, sliding
from convolt.kernels.epilogue.mapped import Formula, Mapped, working_type
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder, split_like
from convolt.plan.values import Planned, Unwritten, Widened, last_channels
from convolt.runtime import Tensor

_ORDERED = FLOATS | {ir.DataType.INT8, ir.DataType.UINT8}
_NORMS = {
    1: (Formula().then("Abs"), Formula()),
    2: (Formula().then("Square"), Formula().then("Sqrt")),
}


def _is_plain(node: ir.Node) -> bool:
    """Return whether a pooling has at most three axes, and no output of indices."""
    return len(node.outputs) == 1 and len(attributes(node)["kernel_shape"]) <= 3


@lowering("MaxPool", dtypes=_ORDERED, condition=_is_plain)
def max_pool(
    b: PlanBuilder,
    x: Planned,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,  # affects only the indices
    strides: Sequence[int] | None = None,
) -> Unwritten | Planned:
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    if x.dtype.kind == "f":
        return _pool(b, "max", x, window, placement, Formula())
    # Bytes fill whole registers, which leaves none for an epilogue of wider types.
    return _pool(b.computing_in(x.dtype), "max", x, window, placement, Formula()).written()


@lowering("MaxPool", dtypes=_ORDERED, condition=lambda node: not _is_plain(node))
def max_pool_and_indices(
    b: PlanBuilder,
    x: Planned,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> list[Planned]:
    if storage_order not in (0, 1):
        raise ShapeError(f"storage_order must be 0 or 1, got {storage_order}")
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    image = b.arranged(x, working_type(x.dtype), adjacent=1)
    out = b.new_image((*x.shape[:2], *placement.output), image.dtype)
    indices = Tensor.empty(out.shape, np.dtype(np.int64))
    # Indices count through the whole tensor. Column-major order reverses only the spatial axes.
    order = [0, 1, *range(2, image.rank)[:: -1 if storage_order else 1]]
    steps = last_channels(Tensor.empty(x.shape, order=order)).strides
    call = max_pool_with_indices(
        b.setup,
        last_channels(image),
        last_channels(out),
        last_channels(indices),
        window,
        placement.before,
        steps,
    )
    b.emit("max pool with indices", [x], Formula().over(out), call, flops=out.size * window.taps)
    return [out, indices]


@lowering("AveragePool", condition=_is_plain)
def average_pool(
    b: PlanBuilder,
    x: Planned,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Unwritten:
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    counts = [
        taps_inside(size, axis, window, placement, count_padding=bool(count_include_pad))
        for axis, size in enumerate(x.shape[2:])
    ]
    counts = [count[:1] if count.min() == count.max() else count for count in counts]
    divisors = np.maximum(functools.reduce(np.multiply.outer, counts), 1).astype(np.float32)
    # Only a true division gives equal integers back exactly, unless the reciprocal is exact.
    is_exact = (np.frexp(divisors)[0] == 0.5).all()
    function, operand = ("Mul", 1 / divisors) if is_exact else ("Div", divisors)
    return _pool(b, "sum", x, window, placement, Formula().then(function, b.tensor(operand)))


@lowering(
    "LpPool", condition=lambda node: _is_plain(node) and attributes(node).get("p", 2) in _NORMS
)
def lp_pool(
    b: PlanBuilder,
    x: Planned,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Unwritten:
    window = Window.checked(kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad, ceil_mode=bool(ceil_mode))
    power, root = _NORMS[p]
    powers = b.map(b.pieces(x), power.over(b.new_image(x.shape)))
    return _pool(b, "sum", powers, window, placement, root)


def _pool(
    b: PlanBuilder,
    operation: Operation,
    x: Planned,
    window: Window,
    placement: Placement,
    scale: Formula,
) -> Unwritten:
    pieces = [x] if isinstance(x, Widened) else b.pieces(x)
    parts = [b.readable(piece, adjacent=1) for piece in pieces]
    algorithm = "max pool" if operation == "max" else "average pool"

    def write(out: Mapped) -> Tensor:
        pairs = zip(map(last_channels, parts), split_like(out, parts), strict=True)
        calls = [
            sliding(b.setup, operation, part, share.viewed(last_channels), window, placement.before)
            for part, share in pairs
        ]
        return b.emit(algorithm, [x], out, *calls, flops=out.tensor.size * window.taps)

    result = b.new_image((*x.shape[:2], *placement.output))
    return Unwritten(result, write, scale, is_retypable=True)

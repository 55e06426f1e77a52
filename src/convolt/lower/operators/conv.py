"""Conv and ConvTranspose."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convolt.errors import ShapeError
from convolt.geometry import (
    Window,
    check_filters,
    place_transposed,
    place_windows,
    transposed_filter_shape,
)
from convolt.graph.nodes import attributes
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.lower.registry import lowering
from convolt.plan.builder import Gated, PlanBuilder, Planned, Static
from convolt.plan.bundle import Bundle
from convolt.plan.conv.dense import Layer
from convolt.plan.conv.divided import convolve, convolve_transposed
from convolt.plan.costs import gate_folds
from convolt.runtime import Shape, Tensor

_FEWEST_WORTH_A_STEP = 4096  # elements


def has_up_to_three_axes(node: ir.Node) -> bool:
    filters = node.inputs[1]
    rank = len(filters.shape) - 2 if filters and filters.shape else 0
    return len(node.outputs) == 1 and max(rank, len(attributes(node).get("kernel_shape", ()))) <= 3


@lowering("Conv", has_epilogue=True, condition=has_up_to_three_axes)
def conv(
    b: PlanBuilder,
    x: Planned,
    filters: Static,
    bias: Static | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Planned:
    window = b.cached("window", lambda: filter_window(filters, kernel_shape, strides, dilations))
    placement = place_windows(x.shape[2:], window, pads, auto_pad)
    check_filters(x.shape[1], filters.shape, group)
    shape = (x.shape[0], len(filters), *placement.output)
    order, gate, tail = None, None, b.origin.tail or Formula()
    is_pointwise = window.taps == group == 1 and not any(placement.before + placement.after)
    if isinstance(x, Gated) and is_pointwise and gate_folds(b.setup, x.shape, len(filters)):
        gate, x = b.reshape(b.floats(x.gate, adjacent=1), x.shape[1:2]), x.image
    image = x if isinstance(x, Bundle) else b.tensor(x)
    is_blind = group == x.shape[1] == len(filters) > 1 and not any(o.rank for o in tail.operands)
    if isinstance(x, Bundle) and not x.is_in_order and is_blind:
        # Nothing here tells channels apart but the weights, so the result can stay shuffled.
        order, image = x.order, Bundle(x.parts, range(group))

    def by_group() -> Tensor:
        return b.tensor(filters if order is None else filters[np.argsort(order)]).split_axis(
            0, group
        )

    layer = Layer(b.cached(("filters", order), by_group), window, placement.before, order, gate)
    result = convolve(b, image, layer, _new_result(b, shape, bias_formula(b, bias, shape, order)))
    return result if order is None else Bundle((result,), order)


@lowering("ConvTranspose", has_epilogue=True, condition=has_up_to_three_axes)
def conv_transpose(
    b: PlanBuilder,
    x: Planned,
    filters: Static,
    bias: Static | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = filter_window(filters, kernel_shape, strides, dilations)
    rank = len(window.kernel)
    wanted = None if output_shape is None else output_shape[-rank:]
    placement = place_transposed(
        x.shape[2:], window, pads, auto_pad, output_padding=output_padding, output_shape=wanted
    )
    forward = transposed_filter_shape(filters.shape, group)
    check_filters(x.shape[1], forward, group)
    shape = (x.shape[0], forward[0], *placement.output)
    out = _new_result(b, shape, bias_formula(b, bias, shape))
    by_group = b.tensor(filters).split_axis(0, group).move_axis(1, 2)
    return convolve_transposed(
        b, x if isinstance(x, Bundle) else b.tensor(x), by_group, window, placement, out
    )


def _new_result(b: PlanBuilder, shape: Shape, bias: Formula) -> Mapped:
    """A few channels fill few lanes, so their element-wise nodes get a step of their own."""
    is_thin = 4 * shape[1] <= b.setup.lanes() and math.prod(shape) > _FEWEST_WORTH_A_STEP
    return bias.over(b.new_image(shape)) if is_thin else b.finish(b.new_image(shape), bias)


def filter_window(
    filters: Static,
    kernel_shape: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
) -> Window:
    if not 3 <= filters.ndim <= 5:
        raise ShapeError(f"filters must have rank 3 to 5, got shape {list(filters.shape)}")
    if kernel_shape is not None and tuple(kernel_shape) != filters.shape[2:]:
        raise ShapeError(
            f"kernel_shape is {list(kernel_shape)}, but the filters are {list(filters.shape)}"
        )
    return Window.checked(filters.shape[2:], strides, dilations)


def bias_formula(
    b: PlanBuilder, bias: Static | None, shape: Shape, order: Sequence[int] | None = None
) -> Formula:
    """Return the epilogue that adds a bias to an image, whose channels may be in another order."""
    if bias is None:
        return Formula()
    if bias.shape != shape[1:2]:
        raise ShapeError(f"the bias has shape {list(bias.shape)}, but there are {shape[1]} filters")

    def make() -> Formula:
        stored = bias if order is None else bias[np.argsort(order)]
        column = stored.astype(np.float32).reshape(-1, *[1] * (len(shape) - 2))
        return Formula().then("Add", Tensor.wrap(column))

    return b.cached(("bias", order), make)

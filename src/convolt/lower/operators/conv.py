"""Conv and ConvTranspose, of floats and of integers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from convolt.codegen import INT32
from convolt.errors import ShapeError
from convolt.geometry import (
    Window,
    check_filters,
    filter_window,
    place_transposed,
    place_windows,
    transposed_filter_shape,
)
from convolt.graph.nodes import attributes
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.lower.integers import BYTES, factors
from convolt.lower.registry import Constant, lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.bundle import Bundle
from convolt.plan.conv import Layer, convolve, convolve_transposed
from convolt.plan.conv.columns import by_columns, suits_columns
from convolt.plan.conv.costs import gate_folds
from convolt.plan.conv.layer import reordered
from convolt.plan.conv.planar import in_planes
from convolt.plan.values import Gated, Planned, Unwritten
from convolt.runtime import Shape, Tensor

_MOST_COLUMN_TAPS = 49
_FEWEST_WORTH_A_STEP = 4096  # elements


def has_up_to_three_axes(node: ir.Node) -> bool:
    filters = node.inputs[1]
    rank = len(filters.shape) - 2 if filters and filters.shape else 0
    return len(node.outputs) == 1 and max(rank, len(attributes(node).get("kernel_shape", ()))) <= 3


def _convolved(
    b: PlanBuilder,
    x: Planned,
    filters: Tensor,
    bias: Tensor | None,
    zero: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Unwritten | Planned:
    window = _window(filters.shape, kernel_shape, strides, dilations)
    placement = place_windows(x.shape[2:], window, pads, auto_pad)
    check_filters(x.shape[1], filters.shape, group)
    shape = (x.shape[0], filters.shape[0], *placement.output)
    is_pointwise = window.taps == group == 1 and not any(placement.before + placement.after)
    order, gate = None, None
    if isinstance(x, Gated) and is_pointwise and gate_folds(b.setup, x.shape, shape[1], b.disabled):
        gate, x = b.reshape(b.floats(x.gate, adjacent=1), x.shape[1:2]), x.image
    image, formula = x if isinstance(x, Bundle) else b.tensor(x), _bias_formula(bias, shape)
    if (
        isinstance(x, Bundle)
        and not (x.is_in_order or zero)
        and group == x.shape[1] == shape[1] > 1
    ):
        # Nothing here tells channels apart but the weights, so the result can stay shuffled.
        order, image = x.order, Bundle(x.parts, range(group))
        filters = b.packed(reordered, filters, 0, order)
        formula = _bias_formula(bias and b.packed(reordered, bias, 0, order), shape)
    by_group = filters.split_axis(0, group)

    def write(out: Mapped) -> Planned:
        layer = Layer(image, by_group, window, placement.before, out, gate, zero=zero)
        result = in_planes(b, layer) or convolve(b, layer)
        return result if order is None else Bundle((result,), order)

    return _unless_thin(
        b, Unwritten(b.new_image(shape), write, formula, order is not None, is_retypable=True)
    )


def _transposed(
    b: PlanBuilder,
    x: Planned,
    filters: Tensor,
    bias: Tensor | None,
    zero: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Unwritten | Planned:
    window = _window(filters.shape, kernel_shape, strides, dilations)
    rank = len(window.kernel)
    wanted = None if output_shape is None else output_shape[-rank:]
    placement = place_transposed(
        x.shape[2:], window, pads, auto_pad, output_padding=output_padding, output_shape=wanted
    )
    forward = transposed_filter_shape(filters.shape, group)
    check_filters(x.shape[1], forward, group)
    shape = (x.shape[0], forward[0], *placement.output)
    image = x if isinstance(x, Bundle) else b.tensor(x)
    by_group = filters.split_axis(0, group).move_axis(1, 2)
    # Without a stride there are no phases, and the columns would be many times the result.
    is_strided = max(window.strides) > 1 and window.taps <= _MOST_COLUMN_TAPS
    if (
        is_strided
        and b.setup.dtype.kind == "f"
        and suits_columns(b, x.shape, by_group, placement.before)
    ):
        source = b.tensor(x)
        source = b.floats(source, adjacent=-1 if source.is_contiguous else 1)
        columns = functools.partial(by_columns, b, source, by_group, window, placement.before)
        return Unwritten(Tensor.empty(shape), columns, _bias_formula(bias, shape))
    write = functools.partial(convolve_transposed, b, image, by_group, window, placement, zero=zero)
    return _unless_thin(
        b, Unwritten(b.new_image(shape), write, _bias_formula(bias, shape), is_retypable=True)
    )


@lowering("Conv", condition=has_up_to_three_axes, forwards_to=_convolved)
def conv(
    b: PlanBuilder, x: Planned, filters: Constant, bias: Constant | None = None, **options: Any
) -> Unwritten | Planned:
    return _convolved(b, x, filters, bias, None, **options)


@lowering("ConvInteger", dtypes=BYTES, condition=has_up_to_three_axes, forwards_to=_convolved)
def integer_conv(
    b: PlanBuilder,
    x: Planned,
    filters: Planned,
    x_zero: Planned | None = None,
    filter_zero: Planned | None = None,
    **options: Any,
) -> Unwritten | Planned:
    b = b.computing_in(INT32)
    image, weights, zero = factors(b, (x, filters), (x_zero, filter_zero), (1, 0))
    return _convolved(b, image, weights, None, zero, **options)


@lowering("ConvTranspose", condition=has_up_to_three_axes, forwards_to=_transposed)
def conv_transpose(
    b: PlanBuilder, x: Planned, filters: Constant, bias: Constant | None = None, **options: Any
) -> Unwritten | Planned:
    return _transposed(b, x, filters, bias, None, **options)


@lowering(
    "ConvTransposeInteger", dtypes=BYTES, condition=has_up_to_three_axes, forwards_to=_transposed
)
def integer_conv_transpose(
    b: PlanBuilder,
    x: Planned,
    filters: Planned,
    x_zero: Planned,
    filter_zero: Planned,
    **options: Any,
) -> Unwritten | Planned:
    b = b.computing_in(INT32)
    image, weights, zero = factors(b, (x, filters), (x_zero, filter_zero), (1, 1))
    return _transposed(b, image, weights, None, zero, **options)


def _window(filter_shape: Shape, *attributes: Sequence[int] | None) -> Window:
    if len(filter_shape) > 5:
        raise ShapeError(f"filters must have rank 3 to 5, got shape {list(filter_shape)}")
    return filter_window(filter_shape, *attributes)


def _unless_thin(b: PlanBuilder, image: Unwritten) -> Unwritten | Planned:
    """A few channels fill few lanes, so their element-wise nodes get a step of their own."""
    is_thin = image.result.shape[1] <= b.setup.lanes() // 4
    return image.written() if is_thin and image.result.size > _FEWEST_WORTH_A_STEP else image


def _bias_formula(bias: Tensor | None, shape: Shape) -> Formula:
    if bias is None:
        return Formula()
    if bias.shape != shape[1:2]:
        raise ShapeError(f"the bias has shape {list(bias.shape)}, but there are {shape[1]} filters")
    return Formula().then(
        "Add", bias.view((shape[1], *[1] * (len(shape) - 2)), (1,) * (len(shape) - 1))
    )

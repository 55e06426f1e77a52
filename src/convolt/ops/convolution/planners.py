"""Check each convolution operator's arguments, lay out its result, and ask for its steps."""

from __future__ import annotations

from typing import Any

from convolt.errors import ShapeError
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.ops.convolution import steps
from convolt.ops.convolution.gradients import weight_gradient
from convolt.ops.convolution.options import ConvOptions
from convolt.ops.launch import check_types
from convolt.ops.layout import as_given, as_image, new_image_like
from convolt.plan.builder import PlanBuilder
from convolt.plan.reduction import reduced
from convolt.runtime import Shape, Tensor


def conv(b: PlanBuilder, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    *bias, given = rest
    options = ConvOptions(*given)
    check_types(x=x, weights=weights, bias=next(iter(bias), None))
    window, placement = options.place(x.shape, weights.shape)
    image = as_image(x, options.channels_last)
    shape = (x.shape[0], weights.shape[0], *placement.output)
    result = new_image_like(image, shape, options.channels_last)
    filters = weights.split_axis(0, options.groups)
    steps.forward(b, image, filters, window, placement, _with_bias(b, result, *bias))
    return as_given(result, options.channels_last)


def conv_transpose(b: PlanBuilder, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    *bias, given, extra = rest
    options = ConvOptions(*given)
    check_types(x=x, weights=weights, bias=next(iter(bias), None))
    image = as_image(x, options.channels_last)
    window, placement, channels = options.place_transposed(image.shape, weights.shape, extra)
    result = new_image_like(image, (x.shape[0], channels, *placement.output), options.channels_last)
    filters = weights.split_axis(0, options.groups).move_axis(1, 2)
    steps.transposed(b, image, filters, window, placement, _with_bias(b, result, *bias))
    return as_given(result, options.channels_last)


def grad_input(b: PlanBuilder, dy: Tensor, weights: Tensor, shape: Shape, given: Any) -> Tensor:
    options = ConvOptions(*given)
    check_types(dy=dy, weights=weights)
    window, placement = options.place(shape, weights.shape, dy.shape)
    grads = as_image(dy, options.channels_last)
    result = new_image_like(grads, _image_shape(shape, options), options.channels_last)
    filters = weights.split_axis(0, options.groups).move_axis(1, 2)
    steps.transposed(b, grads, filters, window, placement, Formula().over(result))
    return as_given(result, options.channels_last)


def transpose_grad_input(
    b: PlanBuilder, dy: Tensor, weights: Tensor, shape: Shape, given: Any
) -> Tensor:
    options = ConvOptions(*given)
    check_types(dy=dy, weights=weights)
    grads, shape = as_image(dy, options.channels_last), _image_shape(shape, options)
    window, placement = options.place_adjoint(shape, grads.shape, weights.shape)
    result = new_image_like(grads, shape, options.channels_last)
    filters = weights.split_axis(0, options.groups)
    steps.forward(b, grads, filters, window, placement, Formula().over(result))
    return as_given(result, options.channels_last)


def grad_weights(b: PlanBuilder, dy: Tensor, x: Tensor, shape: Shape, given: Any) -> Tensor:
    options = ConvOptions(*given)
    check_types(dy=dy, x=x)
    window, placement = options.place(x.shape, shape, dy.shape)
    grads, image = as_image(dy, options.channels_last), as_image(x, options.channels_last)
    result = Tensor.empty(tuple(shape), x.dtype)
    weight_gradient(b, image, grads, window, placement, result.split_axis(0, options.groups))
    return result


def transpose_grad_weights(
    b: PlanBuilder, dy: Tensor, x: Tensor, shape: Shape, given: Any
) -> Tensor:
    """As for the convolution that it is the adjoint of, where x and dy trade places."""
    options = ConvOptions(*given)
    check_types(x=x, dy=dy)
    grads, image = as_image(x, options.channels_last), as_image(dy, options.channels_last)
    window, placement = options.place_adjoint(grads.shape, image.shape, shape)
    result = Tensor.empty(tuple(shape), x.dtype)
    weight_gradient(b, image, grads, window, placement, result.split_axis(0, options.groups))
    return result


def grad_bias(b: PlanBuilder, dy: Tensor, channels_last: bool) -> Tensor:
    check_types(dy=dy)
    if dy.rank < 2:
        raise ShapeError(f"dy must have a batch and channels, got shape {list(dy.shape)}")
    grads = as_image(dy, channels_last)
    sums = reduced(b, "sum", Formula().over(grads), [0, *range(2, dy.rank)], Formula())
    return b.copy(b.reshape(sums, grads.shape[1:2]), Tensor.empty(grads.shape[1:2], dy.dtype))


def _image_shape(shape: Shape, options: ConvOptions) -> Shape:
    return as_image(Tensor.empty(tuple(shape)), options.channels_last).shape


def _with_bias(b: PlanBuilder, result: Tensor, bias: Tensor | None = None) -> Mapped:
    if bias is None:
        return Formula().over(result)
    if bias.shape != result.shape[1:2]:
        raise ShapeError(f"the bias must have shape [{result.shape[1]}], got {list(bias.shape)}")
    per_channel = b.reshape(bias, (result.shape[1], *[1] * (result.rank - 2)))
    return Formula().then("Add", per_channel).over(result)

"""Normalisations and softmax, composed of reductions and one element-wise step."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convolt.errors import ShapeError
from convolt.geometry import resolve_axis
from convolt.geometry.statistics import (
    check_per_channel,
    check_per_element,
    group_size,
    neighbouring_channels,
    reduced_axes,
    trailing_axes,
)
from convolt.graph.nodes import attributes
from convolt.graph.passes.fold_batch_norm import scale_and_shift
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.normalization import normalise_rows
from convolt.kernels.softmax import softmax_rows, suits_rows
from convolt.lower.operators.reduce import arg_max, mean_formula
from convolt.lower.registry import Constant, lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.padding import padded_with
from convolt.plan.reduction import kept_shape, reduced
from convolt.plan.values import Planned, Unwritten
from convolt.runtime import Setup, Shape, Tensor


def _is_inference(node: ir.Node) -> bool:
    options = attributes(node)
    return (
        len(node.outputs) == 1
        and not options.get("training_mode")
        and options.get("spatial", 1) == 1
        and len(node.outputs[0].shape or ()) != 1
    )


@lowering("BatchNormalization", condition=_is_inference)
def batch_norm(
    b: PlanBuilder,
    x: Planned,
    gain: Constant,
    offset: Constant,
    mean: Constant,
    variance: Constant,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # affects only training
    spatial: int = 1,
    training_mode: int = 0,
) -> Unwritten:
    check_per_channel(x.shape, gain.shape, offset.shape, mean.shape, variance.shape)
    factors = b.packed(_scale_and_shift, epsilon, gain, offset, mean, variance)
    formula = Formula().then("MulAdd", *[_column(b, factor, x.shape) for factor in factors])
    pieces = b.pieces(x)
    return Unwritten(b.new_like(pieces[0], x.shape), functools.partial(b.map, pieces), formula)


def _scale_and_shift(setup: Setup, epsilon: float, *statistics: Tensor) -> tuple[Tensor, ...]:
    factors = scale_and_shift(*(x.contents() for x in statistics), epsilon=epsilon)
    return tuple(Tensor.wrap(factor.astype(setup.dtype)) for factor in factors)


@lowering("InstanceNormalization")
def instance_norm(
    b: PlanBuilder, x: Planned, gain: Planned, offset: Planned, *, epsilon: float = 1e-5
) -> Unwritten:
    check_per_channel(x.shape, gain.shape, offset.shape)
    image = b.tensor(x)
    formula = _standardising(b, image, range(2, image.rank), epsilon)
    formula = formula.then("MulAdd", _column(b, gain, x.shape), _column(b, offset, x.shape))
    return _mapped(b, image, formula)


@lowering("GroupNormalization", since=21)
def group_norm(
    b: PlanBuilder,
    x: Planned,
    gain: Planned,
    offset: Planned,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Unwritten:
    check_per_channel(x.shape, gain.shape, offset.shape)
    group_size(x.shape, num_groups)
    image = b.tensor(x)
    groups = image.split_axis(1, num_groups)
    formula = _standardising(b, groups, range(2, groups.rank), epsilon)
    # Give each channel its group's statistics, so that vectors can run along the channels.
    spread = (*groups.shape[:3], *[1] * (image.rank - 2))
    merged = (*x.shape[:2], *spread[3:])
    operands = tuple(
        b.reshape(operand.broadcast_to(spread), merged) for operand in formula.operands
    )
    formula = Formula(formula.expression, operands)
    formula = formula.then("MulAdd", _column(b, gain, x.shape), _column(b, offset, x.shape))
    return _mapped(b, image, formula)


@lowering("GroupNormalization", before=21)
def group_norm_scaled_by_group(
    b: PlanBuilder,
    x: Planned,
    gain: Planned,
    offset: Planned,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
) -> Unwritten:
    members = group_size(x.shape, num_groups, gain.shape, offset.shape)
    gain, offset = (
        b.reshape(b.tensor(factor).with_axis(1).broadcast_to((num_groups, members)), x.shape[1:2])
        for factor in (gain, offset)
    )
    return group_norm(b, x, gain, offset, num_groups=num_groups, epsilon=epsilon)


@lowering("LayerNormalization")
def layer_norm(
    b: PlanBuilder,
    x: Planned,
    gain: Planned,
    offset: Planned | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Unwritten:
    rows, factors = b.tensor(x), [b.tensor(value) for value in (gain, offset) if value is not None]
    check_per_element(rows.shape, *(factor.shape for factor in factors))
    axes = trailing_axes(axis, rows.rank)
    scaling = Formula().then("Mul" if offset is None else "MulAdd", *factors)
    if len(axes) == 1:
        return _normalised_rows(b, rows, b.scalar(epsilon), scaling, is_centred=True)
    return _mapped(b, rows, _standardising(b, rows, axes, epsilon) + scaling)


@lowering("Standardize")
def standardize(b: PlanBuilder, x: Planned, epsilon: Constant) -> Unwritten:
    return _normalised_rows(b, b.tensor(x), epsilon, Formula(), is_centred=True)


@lowering("DivideByRms")
def divide_by_rms(b: PlanBuilder, x: Planned, epsilon: Constant) -> Unwritten:
    return _normalised_rows(b, b.tensor(x), epsilon, Formula(), is_centred=False)


def _normalised_rows(
    b: PlanBuilder, x: Tensor, epsilon: Tensor, own: Formula, *, is_centred: bool
) -> Unwritten:
    last = resolve_axis(-1, x.rank)
    rows = b.floats(x, adjacent=last)
    order = [*(axis for axis in rows.order if axis != last), last]

    def write(out: Mapped) -> Tensor:
        call = normalise_rows(b.setup, rows, epsilon, out, is_centred=is_centred)
        return b.emit("normalise", [rows], out, call, flops=6 * x.size)

    return Unwritten(Tensor.empty(x.shape, order=order), write, own)


@lowering("MeanVarianceNormalization")
def mean_variance_norm(
    b: PlanBuilder, x: Planned, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Unwritten:
    image, chosen = b.tensor(x), reduced_axes(len(x.shape), axes, empty_is_none=False)
    divisor = Formula().then("Sqrt").then("Add", b.scalar(epsilon))
    return _mapped(b, image, _centred_over(b, image, chosen, divisor))


@lowering("LpNormalization")
def lp_norm(b: PlanBuilder, x: Planned, *, axis: int = -1, p: int = 2) -> Unwritten:
    if p not in (1, 2):
        raise ShapeError(f"p must be 1 or 2, got {p}")
    rows = b.tensor(x)
    sizes = Formula().then("Abs" if p == 1 else "Square").over(rows)
    norm = reduced(
        b,
        "sum",
        sizes,
        [resolve_axis(axis, rows.rank)],
        Formula() if p == 1 else Formula().then("Sqrt"),
    )
    return _mapped(b, rows, Formula().then("DivOrZero", norm))


@lowering("LRN")
def local_response_norm(
    b: PlanBuilder,
    x: Planned,
    *,
    size: int,
    alpha: float = 0.0001,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Unwritten:
    before, after = neighbouring_channels(x.shape, size)
    image, channels = b.tensor(x), x.shape[1]
    squares = b.map([image], Formula().then("Square").over(b.new_like(image, x.shape)))
    padded = padded_with(b, squares, {1: (before, after)}, b.scalar(0))
    first, *others = (padded.slice(1, start, channels) for start in range(before + after + 1))
    formula = Formula().then("Sum", *others).then("MulAdd", b.scalar(alpha / size), b.scalar(bias))
    formula = formula.then("QuickPow", b.scalar(-beta)).then("Mul", image)
    return Unwritten(
        b.new_like(image, x.shape),
        functools.partial(b.map, [first], algorithm="normalise"),
        formula,
    )


def _register_softmax(op_type: str) -> None:
    @lowering(op_type, since=13)
    def over_one_axis(b: PlanBuilder, x: Planned, *, axis: int = -1) -> Unwritten:
        return _softmax(b, b.tensor(x), [resolve_axis(axis, len(x.shape))], op_type)

    @lowering(op_type, before=13)
    def over_trailing_axes(b: PlanBuilder, x: Planned, *, axis: int = 1) -> Unwritten:
        return _softmax(b, b.tensor(x), trailing_axes(axis, len(x.shape)), op_type)


_register_softmax("Softmax")
_register_softmax("LogSoftmax")
_register_softmax("Hardmax")


def _hardmax(b: PlanBuilder, x: Tensor, axes: Sequence[int]) -> Unwritten:
    """The axes are neighbours, and count as one."""
    before, sizes = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1]
    if not x.size:
        return _mapped(b, x, Formula())
    rows = b.reshape(x, (*before, math.prod(sizes), *x.shape[axes[-1] + 1 :]))
    best = b.reshape(arg_max(b, rows, axis=axes[0]), kept_shape(x.shape, axes))
    positions = np.arange(math.prod(sizes)).reshape(*sizes, *[1] * (x.rank - 1 - axes[-1]))
    formula = Formula().then("Equal", b.tensor(positions)).then("Cast", to="float32")
    return Unwritten(b.new_like(x, x.shape), functools.partial(b.map, [best]), formula)


def _softmax(b: PlanBuilder, x: Tensor, axes: Sequence[int], op_type: str) -> Unwritten:
    if op_type == "Hardmax":
        return _hardmax(b, x, axes)
    is_row = list(axes) == [x.rank - 1] and x.strides[-1] == 1 and x.dtype == b.setup.dtype
    if op_type == "Softmax" and is_row and suits_rows(x.shape[-1]):

        def write(out: Mapped) -> Tensor:
            return b.emit("softmax", [x], out, softmax_rows(b.setup, x, out), flops=5 * x.size)

        return Unwritten(Tensor.empty(x.shape), write)
    shifted = Formula().then("Sub", reduced(b, "max", Formula().over(x), axes, Formula()))
    powers = shifted.then("Exp")
    if op_type == "Softmax":
        formula = powers.then(
            "Mul", reduced(b, "sum", powers.over(x), axes, Formula().then("Reciprocal"))
        )
    else:
        # The best class adds exactly 1. Kept apart, it does not swallow tiny probabilities.
        ties = reduced(
            b,
            "sum",
            shifted.then("Equal", b.scalar(0)).over(x),
            axes,
            Formula().then("Sub", b.scalar(1)),
        )
        others = shifted.then("ExpUnlessZero").over(x)
        formula = shifted.then(
            "Sub", reduced(b, "sum", others, axes, Formula().then("Add", ties).then("Log1p"))
        )
    return _mapped(b, x, formula, "softmax")


def _standardising(b: PlanBuilder, x: Tensor, axes: Sequence[int], epsilon: float) -> Formula:
    """Return the formula that gives x mean 0 and variance 1."""
    return _centred_over(b, x, axes, Formula().then("Add", b.scalar(epsilon)).then("Sqrt"))


def _centred_over(b: PlanBuilder, x: Tensor, axes: Sequence[int], divisor: Formula) -> Formula:
    """Subtract the mean, and divide by a function of the variance. Two passes keep it accurate."""
    averaging = mean_formula(b, x.shape, axes)
    centred = Formula().then("Sub", reduced(b, "sum", Formula().over(x), axes, averaging))
    inverse = (averaging + divisor).then("Reciprocal")
    return centred.then("Mul", reduced(b, "sum", centred.then("Square").over(x), axes, inverse))


def _mapped(b: PlanBuilder, x: Tensor, formula: Formula, algorithm: str = "normalise") -> Unwritten:
    write = functools.partial(b.map, [x], algorithm=algorithm)
    return Unwritten(b.new_like(x, x.shape), write, formula)


def _column(b: PlanBuilder, per_channel: Planned, shape: Shape) -> Tensor:
    return b.reshape(per_channel, (shape[1], *[1] * (len(shape) - 2)))

"""Normalisations and softmax, composed of reductions and one element-wise step."""

from __future__ import annotations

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
    trailing_axes,
)
from convolt.graph.nodes import attributes
from convolt.graph.passes.fold_batch_norm import scale_and_shift
from convolt.kernels.epilogue.mapped import Formula
from convolt.lower.operators.reduce import mean_formula, reduced
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder, Planned, Static
from convolt.plan.padding import padded_with
from convolt.runtime import Shape, Tensor


def _is_inference(node: ir.Node) -> bool:
    options = attributes(node)
    return (
        len(node.outputs) == 1
        and not options.get("training_mode")
        and options.get("spatial", 1) == 1
        and len(node.outputs[0].shape or ()) != 1
    )


@lowering("BatchNormalization", has_epilogue=True, condition=_is_inference)
def batch_norm(
    b: PlanBuilder,
    x: Planned,
    gain: Static,
    offset: Static,
    mean: Static,
    variance: Static,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # affects only training
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    check_per_channel(x.shape, gain.shape, offset.shape, mean.shape, variance.shape)

    def make() -> Formula:
        factors = scale_and_shift(gain, offset, mean, variance, epsilon=epsilon)
        columns = [_column(b, factor.astype(np.float32), x.shape) for factor in factors]
        return Formula().then("MulAdd", *columns)

    pieces = b.pieces(x)
    return b.map(pieces, b.finish(b.new_like(pieces[0], x.shape), b.cached(len(x.shape), make)))


@lowering("InstanceNormalization", has_epilogue=True)
def instance_norm(
    b: PlanBuilder, x: Planned, gain: Planned, offset: Planned, *, epsilon: float = 1e-5
) -> Tensor:
    check_per_channel(x.shape, gain.shape, offset.shape)
    image = b.tensor(x)
    formula = _standardising(b, image, range(2, image.rank), epsilon)
    formula = formula.then("MulAdd", _column(b, gain, x.shape), _column(b, offset, x.shape))
    return b.map([image], b.finish(b.new_like(image, x.shape), formula), "normalise")


@lowering("GroupNormalization", since=21, has_epilogue=True)
def group_norm(
    b: PlanBuilder,
    x: Planned,
    gain: Planned,
    offset: Planned,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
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
    return b.map([image], b.finish(b.new_like(image, x.shape), formula), "normalise")


@lowering("GroupNormalization", before=21, has_epilogue=True)
def group_norm_scaled_by_group(
    b: PlanBuilder,
    x: Planned,
    gain: Planned,
    offset: Planned,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
) -> Tensor:
    members = group_size(x.shape, num_groups, gain.shape, offset.shape)
    gain, offset = (
        b.reshape(b.tensor(factor).with_axis(1).broadcast_to((num_groups, members)), x.shape[1:2])
        for factor in (gain, offset)
    )
    return group_norm(b, x, gain, offset, num_groups=num_groups, epsilon=epsilon)


@lowering("LayerNormalization", has_epilogue=True)
def layer_norm(
    b: PlanBuilder,
    x: Planned,
    gain: Planned,
    offset: Planned | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    rows, factors = b.tensor(x), [b.tensor(value) for value in (gain, offset) if value is not None]
    check_per_element(rows.shape, *(factor.shape for factor in factors))
    formula = _standardising(b, rows, trailing_axes(axis, rows.rank), epsilon)
    formula = formula.then("Mul" if offset is None else "MulAdd", *factors)
    return b.map([rows], b.finish(b.new_like(rows, rows.shape), formula), "normalise")


@lowering("LpNormalization", has_epilogue=True)
def lp_norm(b: PlanBuilder, x: Planned, *, axis: int = -1, p: int = 2) -> Tensor:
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
    return b.map(
        [rows],
        b.finish(b.new_like(rows, rows.shape), Formula().then("DivOrZero", norm)),
        "normalise",
    )


@lowering("LRN", has_epilogue=True)
def local_response_norm(
    b: PlanBuilder,
    x: Planned,
    *,
    size: int,
    alpha: float = 0.0001,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    before, after = neighbouring_channels(x.shape, size)
    image, channels = b.tensor(x), x.shape[1]
    squares = b.map([image], Formula().then("Square").over(b.new_like(image, x.shape)))
    padded = padded_with(b, squares, {1: (before, after)}, b.scalar(0))
    first, *others = (padded.slice(1, start, channels) for start in range(before + after + 1))
    formula = Formula().then("Sum", *others).then("MulAdd", b.scalar(alpha / size), b.scalar(bias))
    formula = formula.then("QuickPow", b.scalar(-beta)).then("Mul", image)
    return b.map([first], b.finish(b.new_like(image, x.shape), formula), "normalise")


def _register_softmax(op_type: str) -> None:
    @lowering(op_type, since=13, has_epilogue=True)
    def over_one_axis(b: PlanBuilder, x: Planned, *, axis: int = -1) -> Tensor:
        return _softmax(b, b.tensor(x), [resolve_axis(axis, len(x.shape))], op_type)

    @lowering(op_type, before=13, has_epilogue=True)
    def over_trailing_axes(b: PlanBuilder, x: Planned, *, axis: int = 1) -> Tensor:
        return _softmax(b, b.tensor(x), trailing_axes(axis, len(x.shape)), op_type)


_register_softmax("Softmax")
_register_softmax("LogSoftmax")


def _softmax(b: PlanBuilder, x: Tensor, axes: Sequence[int], op_type: str) -> Tensor:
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
    return b.map([x], b.finish(b.new_like(x, x.shape), formula), "softmax")


def _standardising(b: PlanBuilder, x: Tensor, axes: Sequence[int], epsilon: float) -> Formula:
    """Return the formula that gives x mean 0 and variance 1. Two passes keep it accurate."""
    averaging = mean_formula(b, x.shape, axes)
    centred = Formula().then("Sub", reduced(b, "sum", Formula().over(x), axes, averaging))
    inverse_deviation = averaging.then("Add", b.scalar(epsilon)).then("Sqrt").then("Reciprocal")
    return centred.then(
        "Mul", reduced(b, "sum", centred.then("Square").over(x), axes, inverse_deviation)
    )


def _column(b: PlanBuilder, per_channel: Planned, shape: Shape) -> Tensor:
    return b.reshape(per_channel, (shape[1], *[1] * (len(shape) - 2)))

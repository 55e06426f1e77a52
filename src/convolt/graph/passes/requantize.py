"""Fold the scales on both sides of arithmetic on quantised values into as few factors as can be."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, is_op, single_number, why_needed_elsewhere
from convolt.graph.rules import Verdict
from convolt.graph.steps import Dequantized, Grid, floats
from convolt.graph.writer import Value, Writer

_Numbers = NDArray[np.float64]
_LARGEST_SHIFT = 2.0**16  # in steps. Float32 then keeps its rounding far below one.
_DEEPEST = 4  # nodes


class _Sum(NamedTuple):
    """Floats, each with its factor, and a constant. A term is written only if it is wanted."""

    terms: list[tuple[Callable[[Writer], Value], _Numbers]]
    shift: _Numbers

    def scaled(self, factor: _Numbers) -> _Sum:
        return _Sum([(term, own * factor) for term, own in self.terms], self.shift * factor)


def requantize(node: ir.Node, facts: Facts) -> Verdict:
    """Quantise sums, products, averages and joins of quantised values without a division.

    The result may differ by one step where it was near a tie. Relu and Clip go if saturating does
    their work. What is computed from floats, or has a scale per axis, is left alone.
    """
    grid, x = Grid.of(node, "Quantize"), node.inputs[0] if node.inputs else None
    if grid is None or not grid.is_single or x is None:
        return None
    w, source = Writer(node, facts.opsets[""]), x.producer()
    if (same := Dequantized.activation(x)) and same.grid.equals(grid):
        return w.replacement([w.op("Identity", same.steps)])
    if source and is_op(source, "Concat") and all(map(Dequantized.activation, source.inputs)):
        parts = [grid.write(w, "Quantize", part) for part in source.inputs if part]
        return w.replacement([w.op("Concat", *parts, **attributes(source))])
    total = _as_sum(_unclamped(x, grid), _DEEPEST)
    if total is None or not total.terms:
        return None
    terms, shift = total.scaled(1 / grid.scale)
    sizes = [abs(numbers).max(initial=0) for numbers in (shift, *(factor for _, factor in terms))]
    if not all(size < _LARGEST_SHIFT for size in sizes):
        return None
    (first, factor), *others = terms
    if not (others or shift.ndim or shift):
        return w.replacement([Grid(factor, grid.zero).write(w, "Requantize", first(w))])
    steps = floats(shift)
    for term, factor in reversed(terms):
        steps = w.own("MulAdd", term(w), floats(factor), steps)
    return w.replacement([w.own("Requantize", steps, 1.0, floats(grid.zero))])


def _unclamped(x: Value, grid: Grid) -> Value:
    """Return the input of a Relu or Clip whose limits lie outside the range of bytes."""
    node = x.producer()
    if node is None or not is_op(node, "Relu", "Clip") or node.inputs[0] is None:
        return x
    options = {"min": 0.0} if node.op_type == "Relu" else attributes(node)
    limits = [options.get("min", -np.inf), options.get("max", np.inf)]
    for position, value in enumerate(node.inputs[1:]):
        limits[position] = single_number(value, node) if value else limits[position]
    if None in limits:
        return x
    low, high = np.rint(np.array(limits) / grid.scale) + grid.zero
    return node.inputs[0] if low <= 0 and high >= 255 else x


def _as_sum(x: Value | None, depth: int) -> _Sum | None:
    if (array := constant(x)) is not None:
        return _Sum([], array.astype(np.float64))
    if found := Dequantized.of(x):
        return _steps_of(found, lambda w, steps: steps)
    node = x.producer() if x else None
    if x is None or node is None or not depth or why_needed_elsewhere(x):
        return None
    if _is_average(node) and (found := Dequantized.activation(node.inputs[0])):
        return _steps_of(found, functools.partial(_averaged, node))
    if not is_op(node, "Add", "Sub", "Mul"):
        return None
    left, right = (_as_sum(value, depth - 1) for value in node.inputs)
    if left is None or right is None:
        return None
    if node.op_type != "Mul":
        right = right.scaled(np.array(1.0 if node.op_type == "Add" else -1.0))
        return _Sum(left.terms + right.terms, left.shift + right.shift)
    if left.terms and right.terms:
        return _Sum([(lambda w: x, np.array(1.0))], np.array(0.0))
    return left.scaled(right.shift) if left.terms else right.scaled(left.shift)


def _steps_of(x: Dequantized, then: Callable[[Writer, Value], Value]) -> _Sum:
    def term(w: Writer) -> Value:
        return then(w, w.op("Cast", x.steps, to=ir.DataType.FLOAT))

    scale, zero = x.grid
    return _Sum([(term, scale)], -scale * zero if zero.any() else np.array(0.0))


def _is_average(node: ir.Node) -> bool:
    """Return whether each output is a blend of inputs whose weights add up to 1."""
    options = attributes(node)
    if is_op(node, "AveragePool"):
        return not options.get("count_include_pad") and max(options.get("dilations", [1])) == 1
    if is_op(node, "Resize"):
        return options.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    return is_op(node, "GlobalAveragePool", "ReduceMean", "Upsample")


def _averaged(node: ir.Node, w: Writer, steps: Value) -> Value:
    return w.op(node.op_type, steps, *node.inputs[1:], **attributes(node))

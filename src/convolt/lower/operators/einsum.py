"""Einsum as views, sums and products, an operand at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from convolt.geometry.einsum import Equation
from convolt.kernels.epilogue.mapped import Formula
from convolt.limits import check_memory
from convolt.lower.operators.matmul import multiply
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.reduction import reduced
from convolt.plan.values import Planned
from convolt.runtime import Shape, Tensor


class _Operand(NamedTuple):
    """A tensor with a distinct label for each axis. None has size 1."""

    tensor: Tensor
    labels: list[str]

    @staticmethod
    def of(x: Tensor, term: Sequence[str]) -> _Operand:
        """A repeated label is a diagonal, which takes a step on each of its axes at once."""
        sizes = {label: size for label, size in zip(term, x.shape, strict=True) if size != 1}
        pairs = list(zip(term, x.strides, strict=True))
        strides = [sum(stride for own, stride in pairs if own == label) for label in sizes]
        return _Operand(x.view(sizes.values(), strides), list(sizes))

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """Return a view with these axes. Those that it lacks have size 1."""
        axes = dict(
            zip(self.labels, zip(self.tensor.shape, self.tensor.strides, strict=True), strict=True)
        )
        found = [axes.get(label, (1, 1)) for label in labels]
        return self.tensor.view([size for size, _ in found], [stride for _, stride in found])


@lowering("Einsum")
def einsum(b: PlanBuilder, *values: Planned, equation: str) -> Tensor:
    parsed = Equation.of(equation, [x.shape for x in values])
    total, *pending = [
        _Operand.of(b.tensor(x), t) for x, t in zip(values, parsed.terms, strict=True)
    ]
    while pending:
        # The partner that leaves the fewest elements goes first.
        options = [(_needed(parsed, pending, n), n) for n in range(len(pending))]
        needed, number = min(
            options,
            key=lambda o: math.prod(parsed.shape([*o[0] & {*total.labels, *pending[o[1]].labels}])),
        )
        total = _product(b, parsed, total, pending.pop(number), needed)
    return _summed(b, total, parsed.output).arranged(parsed.output)


def _needed(parsed: Equation, pending: Sequence[_Operand], taken: int) -> set[str]:
    """Return the labels that must outlast the product with one of the pending operands."""
    return set(parsed.output).union(*(x.labels for n, x in enumerate(pending) if n != taken))


def _summed(b: PlanBuilder, x: _Operand, kept: Collection[str]) -> _Operand:
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    if not axes:
        return x
    return _Operand.of(reduced(b, "sum", Formula().over(x.tensor), axes, Formula()), x.labels)


def _product(
    b: PlanBuilder, parsed: Equation, x: _Operand, y: _Operand, needed: set[str]
) -> _Operand:
    x, y = _summed(b, x, {*needed, *y.labels}), _summed(b, y, {*needed, *x.labels})
    # In the result's order where there is a choice, so that it needs no transposing.
    labels = sorted(dict.fromkeys(x.labels + y.labels), key=parsed.output.find)
    depth = [label for label in x.labels if label not in needed]
    if not depth:
        out = _new(parsed.shape(labels))
        b.map([x.arranged(labels)], Formula().then("Mul", y.arranged(labels)).over(out))
        return _Operand(out, labels)
    if labels[-1] in needed and labels[-1] not in y.labels:
        x, y = y, x
    stack = [
        label for label in labels if label in needed and label in x.labels and label in y.labels
    ]
    rows, columns = ([c for c in own.labels if c not in stack + depth] for own in (x, y))

    def sizes(*groups: list[str]) -> Shape:
        return tuple(math.prod(parsed.shape(group)) for group in groups)

    left = b.reshape(x.arranged(stack + rows + depth), sizes(stack, rows, depth))
    right = b.reshape(y.arranged(stack + depth + columns), sizes(stack, depth, columns))
    out = multiply(b, left, right, Formula().over(_new(sizes(stack, rows, columns))))
    labels = stack + rows + columns
    return _Operand(b.reshape(out, parsed.shape(labels)), labels)


def _new(shape: Shape) -> Tensor:
    out = Tensor.empty(shape)
    check_memory(lambda: f"a tensor of shape {list(shape)}", out.buffer.nbytes)
    return out

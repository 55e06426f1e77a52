"""Element-wise work fused into a kernel's loads or stores: the one epilogue mechanism.

Bias, activation, residual and scale are all an expression over the kernel's own value and some
operand tensors. Kernels read and write through a `MappedArray` and know nothing more about it.

Each value of an expression keeps its own type, but half floats become float32. The result is
cast to the type of the tensor that stores it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, cast

import numpy as np

from convolt.codegen import (
    FLOAT16,
    FLOAT32,
    Array,
    Bool,
    Builder,
    DType,
    Index,
    Int,
    Mask,
    Pointer,
    Vec,
    ceil_div,
)
from convolt.kernels.epilogue.functions import FUNCTIONS
from convolt.runtime import Buffer, Composite, Tensor, coalesce

TABLE = np.dtype("V256")
"""The type of an operand that is one table, which a function gets as a pointer."""

_INTERLEAVED = 5  # epilogues; more would run out of registers


class Apply(NamedTuple):
    """One function of an expression.

    Argument 0 is the kernel's own value, i > 0 the result of the i-th function, -i the i-th
    operand, and None an omitted optional argument.
    """

    function: str
    arguments: tuple[int | None, ...]
    attributes: tuple[tuple[str, float | str], ...] = ()


Expression = tuple[Apply, ...]


class Formula(NamedTuple):
    """An expression and its operands. The result is that of the last function."""

    expression: Expression = ()
    operands: tuple[Tensor, ...] = ()

    def then(self, function: str, *operands: Tensor, **attributes: float | str) -> Formula:
        """Return this formula followed by `function(result, *operands)`."""
        call = Apply(function, tuple(range(0, -len(operands) - 1, -1)), tuple(attributes.items()))
        return self + Formula((call,), operands)

    def __add__(self, following: Formula) -> Formula:  # type: ignore[override]
        """Return the formula that applies this one and then the other."""
        expression = _chained(self.expression, len(self.operands), following.expression)
        return Formula(expression, self.operands + following.operands)

    @property
    def starts_with_bias(self) -> bool:
        """Whether all the rest depends only on the sum of the value and the first operand."""
        return _starts_with_bias(self.expression)

    def over(self, tensor: Tensor) -> Mapped:
        """Attach to a tensor, to whose shape the operands must broadcast."""
        operands = [
            operand.view((), ()) if operand.size == 1 else operand.broadcast_to(tensor.shape)
            for operand in self.operands
        ]
        return Mapped(self.expression, (tensor, *operands))


class Mapped(NamedTuple):
    """A tensor, followed by operands of its shape, and what to compute from them.

    An operand that is one number has no axes, and views pass it by: that keeps planning quick.
    """

    expression: Expression
    tensors: tuple[Tensor, ...]

    @property
    def tensor(self) -> Tensor:
        return self.tensors[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[0].shape

    @property
    def formula(self) -> Formula:
        return Formula(self.expression, self.tensors[1:])

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Mapped:
        """Take the same view of the tensor and of each operand."""
        first, *operands = self.tensors
        return Mapped(
            self.expression, (view(first), *[view(x) if x.shape else x for x in operands])
        )

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> Mapped:
        return self.viewed(lambda tensor: tensor.slice(axis, start, count, step))

    def overwritable(self) -> tuple[Buffer, ...]:
        """Return the buffers of the tensor and of an operand that lies just as it does, or none."""
        own, *operands = self.tensors
        for x in operands:
            if not x.is_constant and x[1:] == own[1:] and x.buffer.nbytes == own.buffer.nbytes:
                return own.buffer, x.buffer
        return ()

    def argument(self, fixed_axes: int = 0) -> Composite:
        """Return this as a kernel's argument.

        The kernel promises that the leading fixed_axes do not change within a `Column`.
        """
        accesses = tuple([_access(tensor, fixed_axes) for tensor in self.tensors])
        return Composite(MappedArray, (self.expression, accesses), self.tensors)


def coalesce_mapped(
    items: Sequence[Mapped], start: int = 0, stop: int | None = None
) -> list[Mapped]:
    """Merge the axes in [start, stop) that all tensors and operands allow."""
    merged = iter(
        coalesce(
            [
                tensor
                for item in items
                for index, tensor in enumerate(item.tensors)
                if tensor.shape or not index
            ],
            start,
            stop,
        )
    )
    return [item.viewed(lambda _: next(merged)) for item in items]


class _Lanes(IntEnum):
    """How the elements of one vector lie in memory."""

    ADJACENT, SAME, STRIDED = range(3)


class _Access(NamedTuple):
    lanes: _Lanes
    is_fixed: bool
    """Whether it is the same all along a column, like a bias."""


_SCALAR = _Access(_Lanes.SAME, is_fixed=True)

Place = list[Pointer]
"""The addresses of one pixel in a tensor and its operands."""


class MappedArray:
    """A `Mapped` inside a kernel. Vectors run along the last axis."""

    def __init__(self, expression: Expression, accesses: Sequence[_Access], *arrays: Array) -> None:
        self.expression, self.accesses, self.arrays = expression, accesses, arrays
        self.shape = arrays[0].shape

    def at(self, *coordinates: Index) -> Place:
        return [array.at(*coordinates) if array.shape else array.pointer for array in self.arrays]

    def moved(self, place: Place, axis: int, count: Index) -> Place:
        """Return the place count steps further along an axis."""
        pairs = zip(place, self.arrays, strict=True)
        return [p + array.strides[axis] * count if array.shape else p for p, array in pairs]

    def stepped(self, place: Place, axis: int, is_moving: Bool | None = None) -> Place:
        """Return the next place along an axis, or the same one unless is_moving."""

        def step(pointer: Pointer, stride: Int) -> Pointer:
            moved = pointer + stride
            return (moved if is_moving is None else is_moving.select(moved, pointer)).opaque()

        triples = zip(place, self.arrays, self.accesses, strict=True)
        return [p if a.is_fixed else step(p, array.strides[axis]) for p, array, a in triples]

    @property
    def is_biased(self) -> bool:
        """Whether the expression begins by adding a bias, from which a sum can start instead."""
        return _starts_with_bias(self.expression) and self.accesses[1].is_fixed

    @property
    def has_varying_operand(self) -> bool:
        return not all(access.is_fixed for access in self.accesses[1:])

    def bias(self, origin: Place, offset: Int, mask: Mask | None) -> Vec:
        return self.column(origin, offset, mask).fixed[1]

    def biases(self, origin: Place, start: Int, masks: Sequence[Mask | None]) -> list[Vec]:
        """Return the `bias` of some vectors in a row, or none if there is none."""
        numbered = enumerate(masks if self.is_biased else ())
        return [self.bias(origin, start + i * start.emitter.lanes, mask) for i, mask in numbered]

    def prefetch(self, place: Place, offset: Index, level: int = 1) -> None:
        """Ask for the lines that a vector at this place will read or write."""
        for index, (pointer, access) in enumerate(zip(place, self.accesses, strict=True)):
            if access.lanes == _Lanes.ADJACENT and not access.is_fixed:
                (pointer + offset).prefetch(level, to_write=index == 0)

    def column(self, origin: Place, offset: Int, mask: Mask | None) -> Column:
        """Return the vector at offset on the last axis, of origin and the pixels around it."""
        return Column(self, origin, offset, mask)


class Column:
    """One vector's worth of channels, over any number of pixels."""

    def __init__(self, owner: MappedArray, origin: Place, offset: Int, mask: Mask | None) -> None:
        self._owner, self._offset, self._mask = owner, offset, mask
        self.fixed = {
            index: self._read(origin, index)
            for index, access in enumerate(owner.accesses)
            if index and access.is_fixed
        }

    def load(self, place: Place) -> Vec:
        """Return the expression of the tensor's own elements."""
        return self._evaluate(self._read(place, 0), place)

    def applied(self, place: Place, value: Vec) -> Vec:
        """Return the expression of value, for a tensor that is never stored."""
        return self._evaluate(value, place)

    def store(self, place: Place, value: Vec) -> None:
        """Write the expression of value. The tensor's last axis must have stride 1."""
        self._write(place, self._evaluate(value, place))

    def store_tile(
        self,
        k: Builder,
        places: Sequence[Place],
        values: Sequence[Vec],
        *,
        scale: Vec | None = None,
        has_bias: bool = False,
    ) -> None:
        """Store many values, the last first: a surplus one shares the place of an earlier one.

        The values are yet to be multiplied by scale, or they include the `bias`.
        """

        def result(place: Place, value: Vec) -> Vec:
            if scale is None:
                return self._evaluate(value, place, has_bias=has_bias)
            if self._owner.is_biased:
                return self._evaluate(value.fma(scale, self.fixed[1]), place, has_bias=True)
            return self._evaluate(value * scale, place)

        pairs = list(zip(places, values, strict=True))[::-1]
        size = ceil_div(len(pairs), ceil_div(len(pairs), _INTERLEAVED))
        for group in (pairs[start : start + size] for start in range(0, len(pairs), size)):
            results = k.interleaved([functools.partial(result, *pair) for pair in group])
            for (place, _), finished in zip(group, results, strict=True):
                self._write(place, finished)

    def _evaluate(self, value: Vec, place: Place, *, has_bias: bool = False) -> Vec:
        values: dict[int | None, Vec | None] = {0: value, None: None}
        for index in range(1, len(place)):
            values[-index] = self.fixed[index] if index in self.fixed else self._read(place, index)
        for number, (name, arguments, attributes) in enumerate(self._owner.expression, 1):
            if not (has_bias and number == 1):
                value = FUNCTIONS[name].emit(*map(values.get, arguments), **dict(attributes))
            values[number] = value
        return value

    def _write(self, place: Place, value: Vec) -> None:
        (place[0] + self._offset).store(value.cast(place[0].dtype), self._mask)

    def _read(self, place: Place, index: int) -> Vec:
        if place[index].dtype == TABLE:
            return cast("Vec", place[index])
        stored = self._stored(place, index)
        return stored.cast(working_type(stored.dtype))

    def _stored(self, place: Place, index: int) -> Vec:
        pointer, array = place[index], self._owner.arrays[index]
        match self._owner.accesses[index].lanes:
            case _Lanes.ADJACENT:
                return (pointer + self._offset).load(self._mask)
            case _Lanes.SAME:
                return pointer.broadcast()
            case _Lanes.STRIDED:
                lanes = [self._offset + lane for lane in range(pointer.emitter.lanes)]
                if self._mask is not None:
                    lanes = [lane.at_most(array.shape[-1] - 1) for lane in lanes]
                return pointer.collect([lane * array.strides[-1] for lane in lanes])


def roughened(expression: Expression) -> Expression:
    """Use the shorter forms of activations, whose error is like that of rounding to int16."""
    return tuple(
        call._replace(function=rough) if (rough := f"Rough{call.function}") in FUNCTIONS else call
        for call in expression
    )


def working_type(stored: DType) -> DType:
    return FLOAT32 if stored == FLOAT16 else stored


def _starts_with_bias(expression: Expression) -> bool:
    later = {argument for call in expression[1:] for argument in call.arguments}
    return expression[:1] == (Apply("Add", (0, -1)),) and later.isdisjoint((0, -1))


def _access(tensor: Tensor, fixed_axes: int) -> _Access:
    if not any(tensor.strides):
        return _SCALAR
    step = tensor.strides[-1]
    if step == 0 or tensor.shape[-1] == 1:
        lanes = _Lanes.SAME
    else:
        lanes = _Lanes.ADJACENT if step == 1 else _Lanes.STRIDED
    axes = zip(tensor.shape[fixed_axes:-1], tensor.strides[fixed_axes:-1], strict=True)
    return _Access(lanes, not any([stride and size > 1 for size, stride in axes]))


@functools.lru_cache(maxsize=1024)
def _chained(first: Expression, operands: int, second: Expression) -> Expression:
    def renumbered(argument: int | None) -> int | None:
        if argument is None:
            return None
        return argument + len(first) if argument >= 0 else argument - operands

    return first + tuple(
        call._replace(arguments=tuple(map(renumbered, call.arguments))) for call in second
    )

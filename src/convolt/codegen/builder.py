"""Control flow and variables: the object that kernels call `k`.

Python's own `for` over a list unrolls. A `for` over a method of the builder is a loop in the
generated code: the Python body runs once, to emit it, and must not `break` or `continue`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import numpy as np
from llvmlite import ir

from convolt import system
from convolt.codegen.emitter import Emitter
from convolt.codegen.memory import Pointer, Table
from convolt.codegen.scalars import Bool, Emitted, Index, Int, word
from convolt.codegen.types import BIT, BOOL, I32, I64, POINTER, DType, element_type, lane_numbers
from convolt.codegen.vectors import Mask, Vec

_V = TypeVar("_V", bound=Emitted)
_Row = TypeVar("_Row")


class Variable(Generic[_V]):
    """A value that loops and branches may change."""

    def __init__(self, initial: _V) -> None:
        self._initial = initial
        self._slot = initial.emitter.slot(initial.value.type)
        self.set(initial)

    def get(self) -> _V:
        initial = self._initial
        return initial.rebound(initial.emitter.ir.load(self._slot, typ=initial.value.type))

    def set(self, value: _V) -> None:
        value.emitter.ir.store(value.value, self._slot)


class Builder(Emitter):
    """Builds one function in the vector language."""

    @property
    def parameters(self) -> list[Int]:
        return [Int(self, argument) for argument in self.function.args]

    def integer(self, number: Index) -> Int:
        return Int(self, word(number))

    def constant(self, number: float, dtype: DType | None = None) -> Vec:
        dtype = self.dtype if dtype is None else dtype
        return Vec(self, self.uniform(dtype, number), dtype)

    def to_float(self, number: Int) -> Vec:
        """Return an integer's value in every lane."""
        scalar = self.ir.sitofp(number.value, element_type(self.dtype))
        return Vec(self, self.splat(scalar), self.dtype)

    def repeated(self, number: Int) -> Vec:
        """Return an integer in every lane of the vectors' type, which must be an integer too."""
        return Vec(
            self, self.splat(self.ir.trunc(number.value, element_type(self.dtype))), self.dtype
        )

    def pointer(self, address: Int, dtype: DType | str = "int64") -> Pointer:
        return Pointer(self, self.ir.inttoptr(address.value, POINTER), np.dtype(dtype))

    def local(self, count: int, dtype: DType | str | None = None) -> Pointer:
        """Reserve a small array on the stack."""
        kind = self.dtype if dtype is None else np.dtype(dtype)
        slot = self.slot(element_type(kind), count)
        slot.align = self.target.vector_bytes
        return Pointer(self, slot, kind)

    def lanes_below(self, count: Index) -> Mask:
        """Return the mask of the first count lanes. Count may be any integer."""
        clamped = self.integer(count).at_least(0).at_most(self.lanes)
        return self._compare_lanes("<", clamped)

    def lanes_from(self, start: Index) -> Mask:
        """Return the mask of all but the first start lanes. Start may be any integer."""
        clamped = self.integer(start).at_least(0).at_most(self.lanes)
        return self._compare_lanes(">=", clamped)

    @contextmanager
    def when(self, condition: Bool) -> Iterator[None]:
        with self.ir.if_then(condition.value):
            yield

    def either(self, condition: Bool) -> Iterator[bool]:
        """Emit the body twice: with True for when the condition holds, then with False."""
        with self.ir.if_else(condition.value) as (then, otherwise):
            with then:
                yield True
            with otherwise:
                yield False

    @contextmanager
    def while_(self, condition: Callable[[], Bool]) -> Iterator[None]:
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().value, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Int]:
        """Loop as over Python's range, with a positive step."""
        if stop is None:
            start, stop = 0, start
        counter = Variable(self.integer(start))
        body, after = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.cbranch((counter.get() < stop).value, body, after)
        self.ir.position_at_end(body)
        index = counter.get()
        yield index
        following = index + step
        counter.set(following)
        self.ir.cbranch((following < stop).value, body, after)
        self.ir.position_at_end(after)

    def grid(self, shape: Sequence[Index]) -> Iterator[list[Int]]:
        """Loop over all coordinates of a shape, in row-major order."""
        if not shape:
            yield []
            return
        is_single = isinstance(shape[0], int) and shape[0] == 1
        for first in [self.integer(0)] if is_single else self.range(shape[0]):
            for rest in self.grid(shape[1:]):
                yield [first, *rest]

    def rows(self, table: Table[_Row]) -> Iterator[_Row]:
        for index in self.range(table.count):
            yield table.row(index)

    def set_bits(self, bits: Int) -> Iterator[Int]:
        """Loop over the positions of a word's ones, from the lowest."""
        left = Variable(bits)
        with self.while_(lambda: ~left.get().equals(0)):
            now = left.get()
            left.set(now & (now - 1))
            yield Int(self, self.ir.cttz(now.value, BIT(1)))

    def vectors(self, count: Int, *, ragged: bool = True) -> Iterator[tuple[Int, Mask | None]]:
        """Loop over count elements a vector at a time, giving the offset and a mask.

        The body is emitted once more for a last, partial vector, unless ragged is false.
        """
        whole = count - count % self.lanes
        for offset in self.range(0, whole, self.lanes):
            yield offset, None
        if ragged:
            with self.when(whole < count):
                yield whole, self.lanes_below(count - whole)

    def interleaved(self, emitters: Sequence[Callable[[], _V]]) -> list[_V]:
        """Emit independent computations, without branches or stores, a step of each in turn.

        One after the other, long chains would fill the CPU's queues with steps that must wait.
        """
        block = self.ir.block
        start, values, chains = len(block.instructions), [], []
        for emit in emitters:
            first = len(block.instructions)
            values.append(emit())
            chains.append(block.instructions[first:])
        turns = itertools.chain.from_iterable(itertools.zip_longest(*chains))
        block.instructions[start:] = [step for step in turns if step is not None]
        return values

    def finish(self, result: Index) -> None:
        """Return from the function."""
        self.ir.ret(word(result))

    def call_address(self, address: Int, arguments: Sequence[Index]) -> Int:
        """Call another generated function."""
        signature = ir.FunctionType(I64, [I64] * len(arguments))
        function = self.ir.inttoptr(address.value, signature.as_pointer())
        return Int(self, self.ir.call(function, [word(argument) for argument in arguments]))

    def yield_thread(self) -> None:
        """Let the operating system run another thread on this core."""
        self.call(system.YIELD_FUNCTION, I32, [])

    def clock(self) -> Int:
        """Read the monotonic clock, in ticks of `system.TICK_SECONDS`."""
        name, arguments, ticks_per_word = system.CLOCK_CALL
        words = self.local(len(ticks_per_word), "int64")
        self.call(name, I32, [*map(I32, arguments), words.value])
        parts = ((words + index).read() * ticks for index, ticks in enumerate(ticks_per_word))
        return sum(parts, self.integer(0))

    def _compare_lanes(self, relation: str, limit: Int) -> Mask:
        lanes = lane_numbers(tuple(range(self.lanes)), np.dtype(f"i{self.dtype.itemsize}"))
        limits = self.splat(self.ir.trunc(limit.value, lanes.type.element))
        return Mask(self, self.ir.icmp_signed(relation, lanes, limits), BOOL)

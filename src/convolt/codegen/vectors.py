"""Vectors. Each knows its element type, and all of one kernel have the same number of lanes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from llvmlite import ir

from convolt.codegen.emitter import Emitter
from convolt.codegen.scalars import Bool, Emitted, Int
from convolt.codegen.types import (
    BIT,
    BOOL,
    FLOAT16,
    FLOAT32,
    I32,
    I64,
    INT32,
    INT64,
    DType,
    lane_numbers,
    type_suffix,
)

_BLOCK_BYTES = 16  # shuffles that stay inside such a part of a register are the quickest


class Vec(Emitted):
    """One number per lane. Only a cast changes its type, and operands must share theirs.

    Floats follow IEEE: nothing is fused or reordered unasked. Integers wrap around. Half floats
    can only be moved and cast.
    """

    def __init__(self, emitter: Emitter, value: ir.Value, dtype: DType) -> None:
        super().__init__(emitter, value)
        self.dtype = dtype

    def rebound(self, value: ir.Value) -> Self:
        return type(self)(self.emitter, value, self.dtype)

    def retyped(self, value: ir.Value, dtype: DType) -> Vec:
        """Return a vector of another type that wraps other LLVM code."""
        return (Mask if dtype == BOOL else Vec)(self.emitter, value, dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_one_register_of_singles(self) -> bool:
        return self.dtype == FLOAT32 and self.emitter.dtype.itemsize == FLOAT32.itemsize

    def like(self, other: Vec | float) -> Vec:
        """Return other as a vector of this type."""
        if not isinstance(other, Vec):
            return self.rebound(self.emitter.uniform(self.dtype, other))
        if other.dtype != self.dtype:
            raise TypeError(f"expected a vector of {self.dtype}, got {other.dtype}; cast it")
        return other

    def cast(self, dtype: DType, *, is_in_range: bool = False) -> Vec:
        """Convert each number. A float is truncated to 32 or 64 bits, and then wraps around.

        One that those bits cannot hold gives their lowest integer, unless it is known in range.
        """
        code, isa, source = self.emitter.ir, self.emitter.target.isa, self.dtype
        if dtype == source:
            return self
        if source == FLOAT16:
            return isa.widen_half(self).cast(dtype)
        if dtype == FLOAT16:
            return isa.narrow_to_half(self.cast(FLOAT32))
        if dtype == BOOL:
            return ~self.equals(0)
        if self.is_float and dtype.kind != "f":
            wide = INT32 if np.can_cast(dtype, INT32) else INT64
            whole = self.retyped(code.fptosi(self.value, self.emitter.vector_type(wide)), wide)
            lowest = np.iinfo(wide).min
            return (whole if is_in_range else (abs(self) < -lowest).select(whole, lowest)).cast(
                dtype
            )
        is_signed, grows = source.kind == "i", dtype.itemsize > source.itemsize or source == BOOL
        if self.is_float:
            convert = code.fpext if grows else code.fptrunc
        elif dtype.kind == "f":
            convert = code.sitofp if is_signed else code.uitofp
        else:
            convert = (code.sext if is_signed else code.zext) if grows else code.trunc
        return self.retyped(convert(self.value, self.emitter.vector_type(dtype)), dtype)

    def reinterpreted(self, dtype: DType) -> Vec:
        """Return the same bits as another type of the same size."""
        kind = self.emitter.vector_type(dtype)
        return self.retyped(self.emitter.ir.bitcast(self.value, kind), dtype)

    def parts(self, bits: int) -> ir.Value:
        """Return the same bits as an LLVM vector of narrower integers."""
        count = self.emitter.lanes * 8 * self.dtype.itemsize // bits
        return self.emitter.ir.bitcast(self.value, ir.VectorType(ir.IntType(bits), count))

    def __add__(self, other: Vec | float) -> Self:
        return self._combine("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Vec | float) -> Self:
        return self._combine("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __mul__(self, other: Vec | float) -> Self:
        return self._combine("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        """Divide. Integers are truncated towards zero, and a divisor of 0 counts as 1."""
        if self.is_float:
            return self._combine("fdiv", other)
        # The CPU would trap on 0, also in an unused lane, and on the lowest integer over -1.
        divisor = self.like(other)
        safe = divisor.equals(0).select(1, divisor)
        if self.dtype.kind == "u":
            return self._combine("udiv", safe)
        negates = safe.equals(-1)
        return negates.select(-self, self._combine("sdiv", negates.select(1, safe)))

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __and__(self, other: Vec | int) -> Self:
        return self._combine("and_", other)

    def __or__(self, other: Vec | int) -> Self:
        return self._combine("or_", other)

    def __xor__(self, other: Vec | int) -> Self:
        return self._combine("xor", other)

    def __invert__(self) -> Self:
        return self ^ -1

    def __lshift__(self, bits: int) -> Self:
        return self._combine("shl", bits)

    def __rshift__(self, bits: int) -> Self:
        return self._combine("ashr" if self.dtype.kind == "i" else "lshr", bits)

    def __neg__(self) -> Vec:
        return self.rebound(self.emitter.ir.fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __lt__(self, other: Vec | float) -> Mask:
        return self._compare("<", other)

    def __le__(self, other: Vec | float) -> Mask:
        return self._compare("<=", other)

    def __gt__(self, other: Vec | float) -> Mask:
        return self._compare(">", other)

    def __ge__(self, other: Vec | float) -> Mask:
        return self._compare(">=", other)

    def equals(self, other: Vec | float) -> Mask:
        return self._compare("==", other)

    def is_nan(self) -> Mask:
        return ~self.equals(self)

    def fma(self, factor: Vec | float, addend: Vec | float) -> Vec:
        """Return self * factor + addend, rounded once where the CPU can."""
        return (
            self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend
        )

    def at_least(self, limit: Vec | float) -> Vec:
        """Clamp from below in one instruction. A NaN in self stays."""
        return (self < limit).select(limit, self)

    def at_most(self, limit: Vec | float) -> Vec:
        """Clamp from above in one instruction. A NaN in self stays."""
        return (self > limit).select(limit, self)

    def maximum(self, other: Vec) -> Vec:
        """Return the larger value, or NaN if either is NaN."""
        return other.is_nan().select(other, self.at_least(other))

    def minimum(self, other: Vec) -> Vec:
        """Return the smaller value, or NaN if either is NaN."""
        return other.is_nan().select(other, self.at_most(other))

    def intrinsic(self, name: str, *others: Vec | float) -> Vec:
        """Apply a lane-wise LLVM intrinsic, such as sqrt or floor."""
        arguments = [self.like(other).value for other in others]
        return self.called(f"llvm.{name}.{type_suffix(self.value.type)}", *arguments)

    def called(self, name: str, *arguments: ir.Value) -> Vec:
        """Return what a function makes of this vector, and more arguments, in the same type."""
        return self.rebound(self.emitter.call(name, self.value.type, [self.value, *arguments]))

    def from_library(self, name: str) -> Vec:
        """Apply a function of the C maths library, one lane at a time."""
        emitter, result = self.emitter, self.value
        symbol = f"{name}f" if self.dtype == FLOAT32 else name
        for lane in map(I32, range(emitter.lanes)):
            number = emitter.ir.extract_element(self.value, lane)
            result = emitter.ir.insert_element(
                result, emitter.call(symbol, number.type, [number]), lane
            )
        return self.rebound(result)

    def pinned(self) -> Vec:
        """Return self, computed here: the compiler must not move loads across this point."""
        kind, register = self.value.type, self.emitter.target.isa.register_class
        signature = ir.FunctionType(kind, [kind])
        return self.rebound(
            self.emitter.ir.asm(signature, "", f"={register},0,~{{memory}}", [self.value], True)
        )

    def power_of_two(self) -> Vec:
        """Return 2 ** self for whole numbers. One below the normal range gives zero."""
        return (self + self.exponent_bias).as_exponent()

    @property
    def exponent_bias(self) -> float:
        """Adding this rounds a small number, and leaves it in the lowest bits as an exponent."""
        facts = np.finfo(self.dtype)
        return float(3 * 2 ** (facts.nmant - 1) + facts.maxexp - 1)

    def as_exponent(self) -> Vec:
        """Return 2 ** n, where self is n + `exponent_bias`."""
        return (self._bits() << np.finfo(self.dtype).nmant).reinterpreted(self.dtype)

    def exponent(self) -> Vec:
        """Return floor(log2(self)) for positive normal numbers."""
        facts = np.finfo(self.dtype)
        return (self._bits() >> facts.nmant).cast(self.dtype) - (facts.maxexp - 1)

    def exp2(self, of_fraction: Callable[[Vec], Vec]) -> Vec:
        """Return 2 ** self in float32, given what computes that from 0 to 1."""
        return self.emitter.target.isa.exp2(self, of_fraction)

    def shuffle(self, lanes: Sequence[int], other: Vec | None = None) -> Vec:
        """Pick lanes by constant index. Those of other follow those of self."""
        second = self if other is None else self.like(other)
        picks = lane_numbers(tuple(lanes))
        return self.rebound(self.emitter.ir.shuffle_vector(self.value, second.value, picks))

    def permute(self, lanes: Vec) -> Vec:
        """Pick lanes by 32-bit indices, each below the lane count."""
        return self.emitter.target.isa.permute(self, lanes)

    def across_lanes(self, combine: Callable[[Vec, Vec], Vec], run: int | None = None) -> Vec:
        """Combine all lanes, or each run of them, in a fixed tree. Each lane gets the result."""
        lanes, total = self.emitter.lanes, self
        for level in range((run or lanes).bit_length() - 1):
            total = combine(total, total.shuffle([lane ^ (1 << level) for lane in range(lanes)]))
        return total

    def _bits(self) -> Vec:
        return self.reinterpreted(np.dtype(f"i{self.dtype.itemsize}"))

    def _combine(self, instruction: str, other: Vec | float) -> Self:
        emit = getattr(self.emitter.ir, instruction)
        return self.rebound(emit(self.value, self._operand(other)))

    def _compare(self, relation: str, other: Vec | float) -> Mask:
        code = self.emitter.ir
        whole = code.icmp_signed if self.dtype.kind == "i" else code.icmp_unsigned
        compare = code.fcmp_ordered if self.is_float else whole
        return Mask(self.emitter, compare(relation, self.value, self._operand(other)), BOOL)

    def _operand(self, other: Vec | float) -> ir.Value:
        if self.dtype == FLOAT16:
            raise TypeError("half floats must be cast before arithmetic")
        return self.like(other).value


class Mask(Vec):
    """One truth value per lane."""

    def select(self, chosen: Vec | float, otherwise: Vec | float) -> Vec:
        """Return chosen in the true lanes, and else otherwise. Numbers alone are floats."""
        emitter, vectors = self.emitter, [x for x in (chosen, otherwise) if isinstance(x, Vec)]
        floats = emitter.dtype if emitter.dtype.kind == "f" else FLOAT32
        model = vectors[0] if vectors else Vec(emitter, None, floats)
        values = model.like(chosen).value, model.like(otherwise).value
        return model.rebound(emitter.ir.select(self.value, *values))

    def bits(self) -> Int:
        """Return a word with one bit per lane. The first is the lowest."""
        code = self.emitter.ir
        return Int(
            self.emitter, code.zext(code.bitcast(self.value, ir.IntType(self.emitter.lanes)), I64)
        )

    def any(self) -> Bool:
        name = f"llvm.vector.reduce.or.{type_suffix(self.value.type)}"
        return Bool(self.emitter, self.emitter.call(name, BIT, [self.value]))


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """Transpose a square of as many vectors as there are lanes."""
    lanes, square = len(rows), list(rows)
    # Shuffles inside blocks of 16 bytes, and of whole blocks, are quicker than any others.
    block = min(lanes, 16 // rows[0].dtype.itemsize)
    both = np.arange(2 * lanes).reshape(2, -1, block)
    zips = [half.transpose(1, 2, 0).ravel().tolist() for half in np.array_split(both, 2, -1)]
    for _ in range(block.bit_length() - 1):
        square = [
            square[first].shuffle(picks, square[first + block // 2])
            for first in range(lanes)
            if first % block < block // 2
            for picks in zips
        ]
    for _ in range((lanes // block).bit_length() - 1):
        square = [
            square[first].shuffle(both[:, half::2].ravel().tolist(), square[first + block])
            for half in range(2)
            for first in range(lanes)
            if first // block % 2 == 0
        ]
    return square


def run_sums(
    vectors: Sequence[Vec], length: int, add: Callable[[Vec, Vec], Vec] = operator.add
) -> list[Vec]:
    """Add up each run of adjacent lanes, whose length is a power of two, keeping their order."""
    sums, emitter = list(vectors), vectors[0].emitter
    lanes, block = emitter.lanes, _BLOCK_BYTES // vectors[0].dtype.itemsize
    for level in range(length.bit_length() - 1):
        if length < lanes or not 1 < block < lanes or len(vectors) > lanes:
            picks: list[Sequence[int]] = [range(half, 2 * lanes, 2) for half in (0, 1)]
        else:
            # The same sums, by the quicker shuffles: first inside blocks, then of whole blocks.
            picks = [_alternate(lanes, block, half, is_inside=2**level < block) for half in (0, 1)]
        pairs = zip(sums[0::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [add(*(first.shuffle(pick, second) for pick in picks)) for first, second in pairs]
    return sums


def _alternate(lanes: int, block: int, half: int, *, is_inside: bool) -> Sequence[int]:
    """Pick from two vectors every other lane of each block, or else every other block."""
    both = np.arange(2 * lanes).reshape(2, -1, block)
    picks = both[..., half::2].swapaxes(0, 1) if is_inside else both[:, half::2]
    return [int(lane) for lane in picks.flat]

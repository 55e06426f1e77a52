"""Vectors of the kernel's element type, and masks over their lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from convolt.codegen.emitter import BIT, I32, type_suffix
from convolt.codegen.scalars import Bool, Value

_MANTISSA_BITS = {4: 23, 8: 52}
_EXPONENT_BIAS = {4: 127, 8: 1023}
_FLOAT32_PERMUTES = {"avx512": "llvm.x86.avx512.permvar.sf.512", "avx2": "llvm.x86.avx2.permps"}
_AVX512 = "llvm.x86.avx512.mask.{}.ps.512"
_ROUND_DOWN, _CURRENT_ROUNDING = 9, 4


class Mask(Value):
    """One truth value per lane."""

    def __and__(self, other: Mask) -> Mask:
        return self.rebound(self.emitter.ir.and_(self.value, other.value))

    def __or__(self, other: Mask) -> Mask:
        return self.rebound(self.emitter.ir.or_(self.value, other.value))

    def select(self, chosen: Vec | float, otherwise: Vec | float) -> Vec:
        """Return chosen in the true lanes and otherwise in the rest."""
        zero = Vec(self.emitter, self.emitter.vector_type(None))
        values = zero.like(chosen).value, zero.like(otherwise).value
        return zero.rebound(self.emitter.ir.select(self.value, *values))

    def any(self) -> Bool:
        name = f"llvm.vector.reduce.or.{type_suffix(self.value.type)}"
        return Bool(self.emitter, self.emitter.call(name, BIT, [self.value]))


class Indices(Value):
    """One 32-bit integer per lane."""


class Vec(Value):
    """One number per lane. Arithmetic is IEEE: nothing is fused or reordered unasked."""

    def like(self, other: Vec | float) -> Vec:
        """Return other as a vector."""
        if isinstance(other, Vec):
            return other
        return self.rebound(self.emitter.uniform(self.value.type, other))

    def __add__(self, other: Vec | float) -> Vec:
        return self._combine("fadd", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self._combine("fsub", other)

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __mul__(self, other: Vec | float) -> Vec:
        return self._combine("fmul", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self._combine("fdiv", other)

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Vec:
        return self.rebound(self.emitter.ir.fneg(self.value))

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs")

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
        return Mask(self.emitter, self.emitter.ir.fcmp_unordered("uno", self.value, self.value))

    def fma(self, factor: Vec | float, addend: Vec | float) -> Vec:
        """Return self * factor + addend, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", factor, addend)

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
        kind = self.value.type
        arguments = [self.value, *(self.like(other).value for other in others)]
        return self.rebound(self.emitter.call(f"llvm.{name}.{type_suffix(kind)}", kind, arguments))

    def from_library(self, name: str) -> Vec:
        """Apply a function of the C maths library, one lane at a time."""
        emitter, result = self.emitter, self.value
        symbol = f"{name}f" if emitter.dtype == "float32" else name
        for lane in map(I32, range(emitter.lanes)):
            number = emitter.ir.extract_element(self.value, lane)
            result = emitter.ir.insert_element(
                result, emitter.call(symbol, number.type, [number]), lane
            )
        return self.rebound(result)

    def pinned(self) -> Vec:
        """Return self, computed here: the compiler must not move loads across this point."""
        kind, register = self.value.type, "v" if self.emitter.target.is_x86 else "w"
        signature = ir.FunctionType(kind, [kind])
        return self.rebound(
            self.emitter.ir.asm(signature, "", f"={register},0,~{{memory}}", [self.value], True)
        )

    def widened(self) -> Vec:
        """Return the same lanes in float64. Only arithmetic applies, until they are `narrowed`."""
        wide = ir.VectorType(ir.DoubleType(), self.emitter.lanes)
        return self.rebound(self.emitter.ir.fpext(self.value, wide))

    def narrowed(self) -> Vec:
        """Round a `widened` vector to the kernel's type."""
        return self.rebound(self.emitter.ir.fptrunc(self.value, self.emitter.vector_type))

    def power_of_two(self) -> Vec:
        """Return 2 ** self for whole numbers. One below the normal range gives zero."""
        return (self + self.exponent_bias).as_exponent()

    @property
    def exponent_bias(self) -> float:
        """Adding this rounds a small number, and leaves it in the lowest bits as an exponent."""
        size = self.emitter.dtype.itemsize
        return float(3 * 2 ** (_MANTISSA_BITS[size] - 1) + _EXPONENT_BIAS[size])

    def as_exponent(self) -> Vec:
        """Return 2 ** n, where self is n + `exponent_bias`."""
        emitter, size = self.emitter, self.emitter.dtype.itemsize
        bits = emitter.ir.bitcast(self.value, emitter.bits_type)
        shifted = emitter.ir.shl(bits, emitter.uniform(emitter.bits_type, _MANTISSA_BITS[size]))
        return self.rebound(emitter.ir.bitcast(shifted, emitter.vector_type))

    def exp2(self, of_fraction: Callable[[Vec], Vec]) -> Vec:
        """Return 2 ** self, given what computes that from 0 to 1."""
        emitter, kind = self.emitter, self.value.type
        if emitter.dtype != "float32" or emitter.target.name != "avx512":
            limit = _EXPONENT_BIAS[emitter.dtype.itemsize]
            clamped = self.at_least(-limit).at_most(limit + 1)
            whole = clamped.intrinsic("floor")
            return of_fraction(clamped - whole) * whole.power_of_two()
        # These two take infinities as they come, so nothing needs clamping.
        unmasked = [kind(None), ir.IntType(16)(-1), I32(_CURRENT_ROUNDING)]
        fraction = emitter.call(
            _AVX512.format("reduce"), kind, [self.value, I32(_ROUND_DOWN), *unmasked]
        )
        power = of_fraction(self.rebound(fraction))
        return self.rebound(
            emitter.call(_AVX512.format("scalef"), kind, [power.value, self.value, *unmasked])
        )

    def exponent(self) -> Vec:
        """Return floor(log2(self)) for positive normal numbers."""
        emitter, size = self.emitter, self.emitter.dtype.itemsize
        bits = emitter.ir.bitcast(self.value, emitter.bits_type)
        biased = emitter.ir.lshr(bits, emitter.uniform(emitter.bits_type, _MANTISSA_BITS[size]))
        return self.rebound(emitter.ir.sitofp(biased, emitter.vector_type)) - _EXPONENT_BIAS[size]

    def shuffle(self, lanes: Sequence[int], other: Vec | None = None) -> Vec:
        """Pick lanes by constant index. Those of other follow those of self."""
        second = self if other is None else other
        picks = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.rebound(self.emitter.ir.shuffle_vector(self.value, second.value, picks))

    def permute(self, lanes: Indices) -> Vec:
        """Pick lanes by run-time index, each below the lane count."""
        emitter = self.emitter
        if emitter.dtype == "float32" and emitter.target.name in _FLOAT32_PERMUTES:
            name = _FLOAT32_PERMUTES[emitter.target.name]
            return self.rebound(emitter.call(name, self.value.type, [self.value, lanes.value]))
        result = self.value
        for lane in map(I32, range(emitter.lanes)):
            source = emitter.ir.extract_element(lanes.value, lane)
            picked = emitter.ir.extract_element(self.value, source)
            result = emitter.ir.insert_element(result, picked, lane)
        return self.rebound(result)

    def across_lanes(self, combine: Callable[[Vec, Vec], Vec], run: int | None = None) -> Vec:
        """Combine all lanes, or each run of them, in a fixed tree. Each lane gets the result."""
        lanes, total = self.emitter.lanes, self
        for level in range((run or lanes).bit_length() - 1):
            total = combine(total, total.shuffle([lane ^ (1 << level) for lane in range(lanes)]))
        return total

    def _combine(self, instruction: str, other: Vec | float) -> Vec:
        emit = getattr(self.emitter.ir, instruction)
        return self.rebound(emit(self.value, self.like(other).value))

    def _compare(self, relation: str, other: Vec | float) -> Mask:
        result = self.emitter.ir.fcmp_ordered(relation, self.value, self.like(other).value)
        return Mask(self.emitter, result)


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """Transpose a square of as many vectors as there are lanes."""
    half = len(rows) // 2
    low = [lane + offset for lane in range(half) for offset in (0, len(rows))]
    high = [lane + half for lane in low]
    square = list(rows)
    for _ in range(len(rows).bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [first.shuffle(picks, second) for first, second in pairs for picks in (low, high)]
    return square


def run_sums(vectors: Sequence[Vec], length: int) -> list[Vec]:
    """Add up each run of adjacent lanes, whose length is a power of two, keeping their order."""
    sums, evens = list(vectors), range(0, 2 * vectors[0].emitter.lanes, 2)
    odds = [lane + 1 for lane in evens]
    for _ in range(length.bit_length() - 1):
        pairs = zip(sums[0::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [
            first.shuffle(evens, second) + first.shuffle(odds, second) for first, second in pairs
        ]
    return sums

"""Vectors whose 32-bit lanes each hold several small integers, as dot products take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from llvmlite import ir

from convolt.codegen.types import I16, I32, INT32
from convolt.codegen.vectors import Vec

ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to even, and leaves the integer in the lowest bits."""


class Halves(Vec):
    """Two int16 in each lane. Arithmetic treats them separately, and wraps around."""

    @staticmethod
    def of(words: Vec) -> Halves:
        """Take 32-bit lanes as they are, or widen the two unsigned bytes of 16-bit lanes."""
        if words.dtype == INT32:
            return Halves(words.emitter, words.value, INT32)
        emitter = words.emitter
        wide = emitter.ir.zext(words.parts(8), ir.VectorType(I16, 2 * emitter.lanes))
        return Halves(emitter, emitter.ir.bitcast(wide, emitter.vector_type(INT32)), INT32)

    @staticmethod
    def rounded(first: Vec, second: Vec, factor: Vec) -> Halves:
        """Round the lanes of two vectors of floats, times a factor, to int16 in order."""
        emitter = first.emitter
        parts = (x.fma(factor, ROUNDER).parts(16) for x in (first, second))
        picks = ir.VectorType(I32, 2 * emitter.lanes)(list(range(0, 4 * emitter.lanes, 2)))
        lows = emitter.ir.shuffle_vector(*parts, picks)
        return Halves(emitter, emitter.ir.bitcast(lows, emitter.vector_type(INT32)), INT32)

    def _combine(self, instruction: str, other: Vec | float) -> Self:
        code, own = self.emitter.ir, self.parts(16)
        operand = other.parts(16) if isinstance(other, Vec) else own.type(int(other))
        return self.rebound(code.bitcast(getattr(code, instruction)(own, operand), self.value.type))


def stacked(vectors: Sequence[Vec]) -> Vec:
    """Put lane i of two or four vectors of unsigned bytes side by side, into lane i of words."""
    emitter, lanes, count = vectors[0].emitter, vectors[0].emitter.lanes, len(vectors)
    code, halves = emitter.ir, [vector.value for vector in vectors]
    if count == 4:
        whole = ir.VectorType(I32, 2 * lanes)(list(range(2 * lanes)))
        halves = [code.shuffle_vector(*pair, whole) for pair in (halves[:2], halves[2:])]
    picks = [part * lanes + lane for lane in range(lanes) for part in range(count)]
    mixed = code.shuffle_vector(*halves, ir.VectorType(I32, len(picks))(picks))
    if count == 2:
        mixed = code.zext(mixed, ir.VectorType(I16, 2 * lanes))
    return Vec(emitter, code.bitcast(mixed, emitter.vector_type(INT32)), INT32)
